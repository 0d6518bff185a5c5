"""Each family's stand-in: its replies are read, held to their schemas, and taken back as history."""

import functools
import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.speaking import ASK, TOOLS, Speaker, Tide, as_history, calls_of, tokenizer_of, tool
from tests.text.templates import CALLS, FAMILIES, REASONING, TEXT

pytestmark = pytest.mark.parametrize("name", FAMILIES)


@functools.cache
def speaker(name):
    return Speaker(tokenizer_of(FAMILIES[name]), FAMILIES[name].ends.split())


def script(name, body):
    return FAMILIES[name].reasoning.format(reasoning=REASONING) + body


def reasoning(name):
    return REASONING if FAMILIES[name].reasoning else ""


def expected(name):
    return CALLS[:1] if name == "harmony" else CALLS


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_in_its_own_format_whole_and_streamed(name, tool_choice):
    family = FAMILIES[name]
    request = {"options": family.options, "tool_choice": tool_choice}
    whole, streamed = (speaker(name).say(script(name, family.calls), stream=how, **request) for how in (False, True))
    for out in (whole, streamed):
        assert (out.reasoning, out.text, calls_of(out)) == (reasoning(name), "", expected(name))
        assert out.finish_reason == "tool_calls"
    assert whole.calls[0].arguments == streamed.calls[0].arguments == json.dumps(CALLS[0][1], ensure_ascii=False)
    assert sum(len(delta.tool_calls) for delta in whole.deltas) == len(expected(name))
    assert sum(len(delta.tool_calls) for delta in streamed.deltas) > 30


@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "no tools"])
def test_an_answer_and_one_under_a_format(name, tools):
    family = FAMILIES[name]
    out = speaker(name).say(script(name, family.answer.format(text=TEXT)), tools=tools, options=family.options)
    assert (out.reasoning, out.text, out.calls, out.finish_reason) == (reasoning(name), TEXT, [], "stop")
    request = {"tools": tools, "options": family.options, "response_format": {"type": "json_object"}}
    out = speaker(name).say(script(name, family.answer.format(text='{"a": "</b>"}')), **request)
    assert (out.reasoning, out.text, out.calls) == (reasoning(name), '{"a": "</b>"}', [])
    with pytest.raises(AssertionError, match="The mask forbids 'I'"):
        speaker(name).say(script(name, family.answer.format(text=TEXT)), **request)


def test_an_open_call_is_held_to_its_schema(name):
    family = FAMILIES[name]
    for right, wrong in (("Cork", "Kork"), ("days", "daze"), ("0.5", "1.5")):
        with pytest.raises(AssertionError, match="The mask forbids"):
            speaker(name).say(script(name, family.calls.replace(right, wrong)), options=family.options)


def test_any_forced_call_fits_its_schema_and_is_taken_back(name):
    chance, finished = random.Random(name), 0
    for _ in range(6):
        out = speaker(name).babble(chance, tools=TOOLS[:1], tool_choice="required", parallel=False, budget=0)
        if out.finish_reason == "tool_calls":
            (call,) = out.calls
            finished += (
                Tide.model_validate_json(call.arguments).port
                in speaker(name).prompt([*ASK, *as_history(out)]).rpartition("tide?")[2]
            )
    assert finished >= 4


def test_whatever_was_answered_is_taken_back(name):
    """Also where max_tokens cut it short, anywhere."""
    family = FAMILIES[name]
    prepared = speaker(name).prepare(options=family.options)
    answers = {}  # Many limits give the same answer, but for the random ids of its calls.
    for body in (family.calls, family.answer.format(text="One </think> two.")):
        for stream in (False, True):
            for limit in range(1, len(script(name, body)) + 7, 7):
                out = speaker(name).say(script(name, body), prepared=prepared, max_tokens=limit, stream=stream)
                answers[out.reasoning, out.text, *((call.name, call.arguments) for call in out.calls)] = out
                if out.finish_reason != "length":  # It has ended by itself, so no higher limit changes it.
                    break
    for out in answers.values():
        text = speaker(name).prompt([*ASK, *as_history(out), {"role": "user", "content": "Go on."}])
        assert all(f"Result {call.index}." in text for call in out.calls) and "Go on." in text
        assert out.text.strip() in text


def test_a_budget_ends_the_reasoning(name):
    if not (family := FAMILIES[name]).reasoning:
        return pytest.skip("It does not reason.")
    opener = iter(speaker(name).tokenizer.encode(family.reasoning.partition("{")[0].strip()))
    (x,) = speaker(name).tokenizer.encode("x")

    def pick(allowed, said):
        return next(opener, x if allowed is None or x in allowed else allowed[0])

    choice = {"type": "choice", "choice": ["yes"]}
    out = speaker(name).run(pick, tools=None, options=family.options, budget=5, response_format=choice)
    assert (out.reasoning, out.text, sum(delta.num_reasoning_tokens for delta in out.deltas)) == ("xxxxx", "yes", 5)


def test_tools_that_no_grammar_could_hold_are_still_served(name):
    odd = [
        {"properties": {"a": {"type": "string", "pattern": "(?<=a)b"}, "b": {"type": "array", "uniqueItems": True}}},
        {"properties": {"a": {"$ref": "#/nowhere"}, "b": {"type": "integer", "minimum": 2, "maximum": 1}}},
        {"properties": {"a": {"$ref": "#"}, "b": False}, "required": 5, "patternProperties": {"^x": {}}},
        {"anyOf": [{"$ref": "#"}, {"properties": {"a": {"type": ["string", "null", 7], "enum": []}}}]},
        {"properties": {f"p{i}": {"type": "integer"} for i in range(70)}},
        {"properties": {"a": {"type": "object", "additionalProperties": {"type": "integer"}}}},
    ]
    tools, family = [*TOOLS, *(tool(f"odd{i}", schema, strict=True) for i, schema in enumerate(odd))], FAMILIES[name]
    assert calls_of(speaker(name).say(script(name, family.calls), tools=tools, options=family.options)) == expected(
        name
    )
    with pytest.raises(AssertionError, match="The mask forbids"):  # and the others are held as before
        speaker(name).say(script(name, family.calls.replace("Cork", "Kork")), tools=tools, options=family.options)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool", 1, 2, 3]), min_size=1, max_size=7),
    st.booleans(),
)
def test_no_text_of_any_conversation_is_lost(name, kinds, with_tools):
    texts = (f"Text{i}." for i in itertools.count())
    messages, wanted = [], []

    def text():
        wanted.append(next(texts))
        return wanted[-1]

    for kind in kinds:
        if isinstance(kind, str):
            messages.append({"role": kind, "content": [{"type": "text", "text": text()}]})
            continue
        ids = [f"call_{len(messages)}_{i}" for i in range(kind)]
        calls = [{"id": id, "function": {"name": "tide", "arguments": json.dumps({"note": text()})}} for id in ids]
        messages.append({"role": "assistant", "content": text() if kind != 3 else None, "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": id, "content": text()} for id in reversed(ids)]
    prompt = speaker(name).prompt(messages, TOOLS if with_tools else None)
    assert [prompt.count(each) for each in wanted] == [1] * len(wanted)
    assert ("Brest" in prompt) == with_tools
