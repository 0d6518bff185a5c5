"""`response_format`, in Python."""

import json
import re
from typing import Literal

import pydantic
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

import compile_engine
from compile_engine import RequestError
from tests.inside import is_idle
from tests.models import SMOL, tiny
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


def chain(length, link=lambda ref: {"type": "object", "properties": {"a": ref}}, end=None):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": end or {"type": "null"}}, "$ref": "#/$defs/d0"}


def anchored(length):
    links = {f"d{i}": {"$anchor": f"a{i}", "items": {"$ref": f"#a{i + 1}"}} for i in range(length)}
    return {"$defs": links, "$ref": "#a0"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (chain(100), "nested more than 64"),
        (chain(9000), "nested more than 1024"),
        (chain(9000, lambda ref: ref), "nested more than 1024"),
        (chain(9000, end={"$ref": "#/$defs/d0"}), "nested more than 1024"),
        (chain(20, lambda ref: {"allOf": [ref, ref, ref]}), "characters"),
        (anchored(9000), "nested more than 1024"),
    ],
    ids=["a few objects", "objects", "aliases", "a cycle", "exponential", "anchors"],
)
def test_limits_hold_behind_references_however_the_schema_comes(smol, given, cause):
    tools = [{"function": {"name": "f", "parameters": given}}]
    for options in (
        {"response_format": schema(given)},
        {"response_format": {"type": "json_object", "schema": given}},
        {"tools": tools, "tool_choice": "required"},
    ):
        with pytest.raises(RequestError, match=cause):
            smol.chat([{"role": "user", "content": "a"}], **options)


class Tree(pydantic.BaseModel, extra="forbid"):
    children: list["Tree"] = pydantic.Field(max_length=1)


def test_a_recursive_schema(smol):
    for each in smol.generate("A tree:", response_format=Tree, n=4, seed=0):
        Tree.model_validate_json(each.text)


LABELS = [f"label {i}" for i in range(20_000)]


@pytest.mark.parametrize(
    ("response_format", "parse"),
    [
        ({"type": "choice", "choice": LABELS}, str),
        ({"type": "regex", "regex": "|".join(LABELS)}, str),
        (schema({"enum": LABELS}), json.loads),
        (schema({"enum": [[each] for each in LABELS[:3000]]}), lambda text: json.loads(text)[0]),
        (schema({"anyOf": [{"const": {"a": each}} for each in LABELS[:3000]]}), lambda text: json.loads(text)["a"]),
    ],
    ids=["choice", "regex", "enum", "enum of lists", "anyOf"],
)
def test_thousands_of_alternatives_with_a_common_start(smol, response_format, parse):
    for each in smol.generate("Hi", response_format=response_format, n=3, seed=0):
        assert parse(each.text) in LABELS and each.finish_reason == "stop"


@pytest.mark.parametrize("text", ["a<|im_end|>b", "<|im_start|>", "<|endoftext|><|im_end|>", ""])
def test_fixed_text_is_text_even_where_it_spells_a_special_token(smol, text):
    formats = [{"type": "choice", "choice": [text]}, {"type": "regex", "regex": re.escape(text)}]
    assert [smol.generate("Hi", response_format=each)[0].text for each in formats] == [text] * 2
    assert json.loads(smol.generate("Hi", response_format=schema({"const": text}))[0].text) == text


def test_an_end_token_that_is_text_ends_a_format_only_where_that_may_end():
    model, end = (
        tiny("llama", vocab_size=49152, num_hidden_layers=1),
        AutoTokenizer.from_pretrained(SMOL).convert_tokens_to_ids(";"),
    )
    model.generation_config.eos_token_id = [end]
    with compile_engine.load(model, tokenizer=SMOL, compile=False) as engine:
        (each,) = engine.generate("Hi", response_format={"type": "regex", "regex": "[a;]{3,}"}, logit_bias={end: 100})
    assert (each.text, each.finish_reason, each.token_ids) == (";;;", "stop", [end] * 4)


def test_fixed_text_that_the_tokenizer_would_normalize():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with compile_engine.load(
        tiny("llama", vocab_size=49152, num_hidden_layers=1), tokenizer=tokenizer, compile=False
    ) as engine:
        assert engine.generate("a", response_format={"type": "choice", "choice": ["Yes É, NO"]})[0].text == "Yes É, NO"
