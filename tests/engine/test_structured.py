"""`response_format`, in Python."""

import json
import re
from typing import Literal

import pydantic
import pytest

from compile_engine import RequestError
from tests.inside import is_idle
from tests.models import SMOL
from tests.reference import SCORED, assert_matches, pretrained


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=8)
    kind: Literal["cat", "dog"]


class Person(pydantic.BaseModel, extra="forbid"):
    age: int = pydantic.Field(ge=18, le=99)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def schema(given):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": given}}


@pytest.mark.parametrize("response_format", [Person, schema(Person.model_json_schema())], ids=["a class", "a schema"])
def test_even_wild_sampling_keeps_to_a_schema(smol, response_format):
    completions = smol.generate("Anyone:", response_format=response_format, n=6, seed=0, temperature=2, max_tokens=150)
    assert {each.finish_reason for each in completions} == {"stop"}
    assert len({Person.model_validate_json(each.text).model_dump_json() for each in completions}) == 6


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-f]{2}", "(é|🙂){2}", r'a"b\\c', "[0-9]{1,3}", "x\ny"])
def test_a_regex(smol, pattern):
    for each in smol.generate("Code:", response_format={"type": "regex", "regex": pattern}, n=3, seed=0):
        assert re.fullmatch(pattern, each.text) and each.finish_reason == "stop"


def test_a_choice_follows_the_model_and_reports_raw_values(smol):
    choices = {"type": "choice", "choice": [" Rome", " Paris", ' "a|b" 🙂']}
    prompts = ["The capital of France is", "The capital of Italy is"]
    completions = smol.generate(prompts, response_format=choices, **SCORED)
    assert [each.text for each in completions] == [" Paris", " Rome"]
    assert_matches(pretrained(SMOL), *completions)


def test_json_object_streams_and_may_run_out_of_room(smol):
    options = {"response_format": {"type": "json_object"}, "temperature": 0}
    question = 'Italy\n{"capital": "Rome"}\nSpain\n{"capital": "Madrid"}\nFrance\n'
    text = "".join(each.text for each in smol.stream(question, max_tokens=200, **options))
    assert json.loads(text) == {"capital": "Paris"}
    (short,) = smol.generate(question, max_tokens=3, **options)
    assert short.finish_reason == "length" and text.startswith(short.text)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ("json", "must have a type"),
        ({"type": "json_schema", "json_schema": {"name": "it"}}, "with a schema"),
        ({"type": "choice", "choice": []}, "list of strings"),
        ({"type": "regex", "regex": "(a"}, "cannot be enforced"),
        ({"type": "regex", "regex": "\ud800"}, "surrogate"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "integer", "minimum": 5, "maximum": 4}), "cannot be enforced"),
        (schema({"$ref": "file:///elsewhere.json"}), "cannot be enforced"),
        (schema({"const": {1, 2}}), "not JSON"),
        (schema(nested(100)), "nested more than 64"),
        (schema({"enum": ["a" * 2**20]}), "characters"),
    ],
    ids=lambda each: str(each)[-30:],
)
def test_a_format_that_cannot_be_enforced(smol, response_format, cause):
    with pytest.raises(RequestError, match=cause):
        smol.generate("a", response_format=response_format)
    assert is_idle(smol)


def test_it_needs_a_tokenizer(llama):
    with pytest.raises(RequestError, match="no tokenizer"):
        llama.generate([1], response_format={"type": "json_object"})
