"""No grammar crashes, stalls or exhausts the process that serves it, and large ones that are sound keep working."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import compile_engine
from compile_engine import RequestError
from compile_engine.text.chat.conversation import Conversation
from compile_engine.text.grammar.matcher import Vocabulary
from compile_engine.text.grammar.response_format import Grammar, grammar_for
from compile_engine.text.matching import isolated
from compile_engine.text.matching.isolated import IsolatedMatcher
from compile_engine.text.matching.plain import are_plain_schemas, is_plain_schema
from compile_engine.text.output_format import OutputFormats
from compile_engine.text.parsing.schemas import argument_branches, fits
from compile_engine.text.tokenizer import Tokenizer
from tests.inside import wait_until
from tests.models import tiny
from tests.text.gbnf.grammars import accepts, token, vocabulary
from tests.text.grammar import fuzz
from tests.text.speaking import ASK, byte_tokenizer, tool


def fuzzed(*arguments):
    """Returns the counts of the outcomes. The fuzzer's last line before an error names the case."""
    command = [sys.executable, "-m", "tests.text.grammar.fuzz", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], check=False)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_hostile_grammars():
    assert fuzzed("quick") == {"followed": 7, "refused": 10, "failed": 2}


def test_random_grammars():
    outcomes = fuzzed(0, 120)
    assert outcomes["followed"] > 30 and outcomes["refused"] > 30


@pytest.mark.slow
def test_grammars_that_spend_a_whole_budget():
    assert fuzzed("long") == {"failed": 1, "refused": 3, "followed": 1}


@pytest.mark.slow
def test_many_random_grammars():
    assert fuzzed(120, 4000)["followed"] > 1000


def compiled(response_format, within=None):
    return (within or vocabulary()).compile(grammar_for(response_format), "The grammar", [token("</s>")])


@pytest.mark.parametrize(
    "response_format",
    [
        fuzz.grammar("root ::= " + " " * 2**17),
        {"type": "regex", "regex": "a" * 2**21},
        {"type": "choice", "choice": ["a"] * 2**20},
    ],
    ids=["grammar", "regex", "choice"],
)
def test_text_past_a_limit_is_refused_before_it_is_translated(response_format):
    with pytest.raises(RequestError, match="characters"):
        grammar_for(response_format)


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_request_that_exhausts_the_lexer_leaves_the_grammar_to_the_next(is_plain):
    """llguidance's copies of a matcher share one lexer, and its error."""
    grammar = Grammar("start: /ac{1000000000}|b+/", is_plain)
    with pytest.raises(RequestError, match="lexer error"):
        accepts(vocabulary().compile(grammar, "The grammar", []), "a" + "c" * 100_000)
    assert accepts(vocabulary().compile(grammar, "The grammar", []), "bbb")


def test_a_request_past_its_budget_fails_alone():
    first, second = (compiled(fuzz.grammar('root ::= "a" more | "b"+\nmore ::= "é" more "x"')) for _ in range(2))
    second.accept(token("b"))
    with pytest.raises(RequestError, match="past its budget"):
        first.accept(token("a"))
    second.accept(token("b"))
    assert second.may_end


def test_waiting_requests_hold_few_processes_and_none_is_left():
    before = set(psutil.Process().children(recursive=True))

    def started():
        return set(psutil.Process().children(recursive=True)) - before

    fresh = Vocabulary(vocabulary().source, vocabulary().table)
    waiting = [compiled({"type": "regex", "regex": f"[ab]{number}"}, fresh) for number in range(60)]
    wait_until(lambda: len(started()) < 30)
    assert all(accepts(matcher, f"a{number}") for number, matcher in enumerate(waiting))
    del waiting, fresh
    gc.collect()
    wait_until(lambda: not started())


def test_the_grammars_of_waiting_requests_share_a_limit_on_memory(monkeypatch):
    monkeypatch.setattr(isolated, "MAX_HELD_BYTES", 32 << 20)
    fresh = Vocabulary(vocabulary().source, vocabulary().table)
    waiting = []
    with pytest.raises(RequestError, match="take more than 32 MiB"):
        for number in range(40):
            waiting.append(compiled({"type": "regex", "regex": r"\p{L}" * 200 + str(number)}, fresh))
    assert waiting


def test_closing_an_engine_ends_the_processes_of_its_grammars():
    before = set(psutil.Process().children(recursive=True))
    model = tiny("llama", num_hidden_layers=1, vocab_size=264)
    with compile_engine.load(model, tokenizer=byte_tokenizer(None), compile=False) as engine:
        engine.generate("Hi", max_tokens=4, response_format={"type": "regex", "regex": "[ab]{8}"})
        assert set(psutil.Process().children(recursive=True)) - before
    wait_until(lambda: set(psutil.Process().children(recursive=True)) <= before)


@pytest.mark.parametrize(("count", "is_isolated"), [(2, False), (12, True)])
def test_many_plain_tools_are_isolated_together(count, is_isolated):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(200)}}
    tools = [tool(f"f{number}", schema) for number in range(count)]
    inner = byte_tokenizer("{{ messages[0].content }}")
    formats = OutputFormats(None, Tokenizer(inner), len(inner), frozenset([inner.eos_token_id]))
    _, output = formats.for_chat(Conversation(ASK, tools, {}, "auto"))
    assert isinstance(output.grammars.calls, IsolatedMatcher) == is_isolated


def test_processes_that_were_killed_are_replaced():
    before = set(psutil.Process().children(recursive=True))
    fresh = Vocabulary(vocabulary().source, vocabulary().table)
    regex = {"type": "regex", "regex": "[ab]+"}
    assert accepts(compiled(regex, fresh), "ab")
    started = set(psutil.Process().children(recursive=True)) - before
    for process in started:
        process.kill()
    psutil.wait_procs(started, timeout=1)
    assert accepts(compiled(regex, fresh), "ab")


def test_only_schemas_whose_size_bounds_their_cost_are_plain():
    pet = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 80}, "age": {"minimum": 0}}}
    optional = {"anyOf": [{"$ref": "#/$defs/pet"}, {"type": "null"}], "default": None}
    assert is_plain_schema({"properties": {"pet": optional, "on": {"format": "date"}}, "$defs": {"pet": pet}})
    others = [
        fuzz.product(2),
        fuzz.ENDLESS_OBJECT,
        fuzz.nested(4, lambda item: {"items": item, "minItems": 16}, {"const": "a"}),
        {"properties": {"a": {"pattern": "a"}}},
        {"anyOf": [{"anyOf": [{"type": "string"}] * 3}] * 3},
        {"anyOf": [{}], "properties": {}},
        {"enum": [[1]]},
    ]
    assert not any(map(is_plain_schema, others))
    assert are_plain_schemas([pet] * 100) and not are_plain_schemas([pet] * 500)


def test_the_parser_of_calls_gives_up_on_unions_that_multiply():
    """Each of these has more than a billion ways through it."""
    root = fuzz.product(30) | {"type": "object"}
    assert len(argument_branches("a0", root)) == 6  # any type
    root = {"anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 2}
    assert fits(fuzz.nested(40, lambda item: [item], 1), [{"type": "array", "items": root}], root)
    assert not fits([[1]], [{"type": "array", "items": root}], root)


def test_a_tool_is_held_to_a_union_with_thousands_of_branches():
    union = {"anyOf": [{"const": f"label {number}"} for number in range(5000)]}
    grammar = fuzz.grammar_of({"parameters": {"properties": {"a": union}}, "strict": True})
    start = vocabulary().compile(grammar, "tools", [])
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "%s"}}\n</tool_call>'
    assert start.after(call % "label 4999").may_end
    assert start.after(call % "label 5000") is None
