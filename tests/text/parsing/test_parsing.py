"""Reasoning and tool calls come out the same however the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_engine.text.parsing.known_formats import GENERIC, HARMONY, KNOWN
from compile_engine.text.parsing.reply_format import HARMONY_REPLY, ReasoningMarks, ReplyFormat
from compile_engine.text.parsing.reply_parser import Parsed, ParseOptions, ReplyParser

UNION = {"properties": {"text": {"type": "string"}, "some": {"type": ["string", "null"]}, "n": {"type": "integer"}}}
UNION["properties"]["level"] = {"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}
UNION["properties"]["many"] = {"type": ["string", "array"], "items": {"type": "string"}}
SCHEMAS = {"weather": {}, "time": {}, "edit": UNION}
TRICKY = {"city": 'Os}lo "\\ 🙂', "days": [1, {"a": "]"}]}
WEATHER, TIME = ("weather", TRICKY), ("time", {})
THINKS = ReplyFormat(ReasoningMarks("<think>", "</think>"))
HERMES, LLAMA, MISTRAL, XML = (
    ParseOptions(ReplyFormat(), formats, SCHEMAS)
    for formats in (GENERIC, KNOWN["<|python_tag|>"], KNOWN["[TOOL_CALLS]"], KNOWN["<parameter="])
)
CHANNELS = ParseOptions(HARMONY_REPLY, HARMONY, SCHEMAS)
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


def call(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def edit(**values):
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return tagged(f"<function=edit>\n{members}</function>")


# The options, the source, and its text, reasoning and calls. A text of None means the source, unchanged.
CASES = [
    (HERMES, f"Let me see.\n{tagged(call(*WEATHER))}\n{tagged(call(*TIME))}\n", "Let me see.", "", [WEATHER, TIME]),
    (HERMES, f"<tool_call>{call(*TIME)}", "", "", [TIME]),
    (HERMES, f"<tool_call>[{call(*TIME)}, {call(*WEATHER)}]</tool_call> Done.", "Done.", "", [TIME, WEATHER]),
    (HERMES, "a < b, <tool and <tool_call \n", None, "", []),
    (HERMES, "Use " + tagged('{"name": "weather", "arguments": {') + " like so.", None, "", []),
    (HERMES, f"The <tool_call> tag:\n{tagged(call(*TIME))}", "The <tool_call> tag:", "", [TIME]),
    (HERMES, tagged(call("unknown", {})), None, "", []),
    (HERMES, "Hm.\n" + tagged(call(*WEATHER))[:50], None, "", []),
    (ParseOptions(ReplyFormat(), GENERIC, SCHEMAS, parallel=False), tagged(call(*TIME)) * 2, "", "", [TIME]),
    (LLAMA, f" {call(*WEATHER, 'parameters')}; {call(*TIME, 'parameters')}", "", "", [WEATHER, TIME]),
    (LLAMA, f"<|python_tag|>{call(*WEATHER, 'parameters')}", "", "", [WEATHER]),
    (
        LLAMA,
        "[weather(a='it\\'s', b=[None, True]), time()]",
        "",
        "",
        [("weather", {"a": "it's", "b": [None, True]}), TIME],
    ),
    (LLAMA, '{"name": "Ada", "born": 1815}', None, "", []),
    (LLAMA, "[time(s) change] as they say", None, "", []),
    (LLAMA, f"It looks like {call(*TIME)}", None, "", []),
    (MISTRAL, f"Sure.[TOOL_CALLS] [{call(*WEATHER)}, {call(*TIME)}]", "Sure.", "", [WEATHER, TIME]),
    (
        MISTRAL,
        f"[TOOL_CALLS]weather[ARGS]{json.dumps(TRICKY)}[TOOL_CALLS]time[CALL_ID]a1[ARGS]{{}}",
        "",
        "",
        [WEATHER, TIME],
    ),
    (MISTRAL, "[TOOL_CALLS]weather", None, "", []),
    (XML, edit(text="  7\n", some="None", n=" 7"), "", "", [("edit", {"text": "  7\n", "some": None, "n": 7})]),
    (XML, edit(text="", some="7", other="[1]"), "", "", [("edit", {"text": "", "some": "7", "other": [1]})]),
    (
        ParseOptions(THINKS, GENERIC, SCHEMAS),
        f"\n<think>\nHm, <b>.\n</think>\n\n{tagged(call(*TIME))}",
        "",
        "Hm, <b>.",
        [TIME],
    ),
    (ParseOptions(THINKS, in_reasoning=True), "Hm.\n\nSo.\n</think>\n\nIt is 4.\n", "It is 4.\n", "Hm.\n\nSo.", []),
    (ParseOptions(THINKS, in_reasoning=True), "Never done </thi", "", "Never done </thi", []),
    (HERMES, f"One.\n{tagged(call(*TIME))}\nTwo.", "One.\n\nTwo.", "", [TIME]),
    (XML, edit(level="None", many="[1]"), "", "", [("edit", {"level": "None", "many": "[1]"})]),
    (XML, edit(many="['a']"), "", "", [("edit", {"many": ["a"]})]),
    (ParseOptions(THINKS), " <thin air> and <think>", None, "", []),
    (CHANNELS, f"{ANALYSIS}Hm.{NEXT}<|channel|>final <|constrain|>json<|message|>Yes.", "Yes.", "Hm.", []),
    (CHANNELS, "<|channel|>final<|message|>Yes.<|end|>", "Yes.", "", []),
    (CHANNELS, f"{ANALYSIS}Hm.<|end|>", "", "Hm.", []),
    (
        CHANNELS,
        f"<|channel|>commentary<|message|>Wait.{NEXT} to=functions.time<|channel|>commentary json<|message|>{{}}",
        "Wait.",
        "",
        [TIME],
    ),
]

XML_TIME = "<function=time>\n</function>"
UNCLOSED = ParseOptions(THINKS, GENERIC, SCHEMAS, in_reasoning=True)
GLM, LFM = (ParseOptions(ReplyFormat(), KNOWN[tag], SCHEMAS) for tag in ("<arg_key>", "<|tool_call_start|>"))
CASES += [
    # The opening tag is missing.
    (XML, f"Wait.\n{XML_TIME}\n</tool_call>\nDone.", "Wait.\n\nDone.", "", [TIME]),
    (XML, f"Wait {XML_TIME}\n{XML_TIME}\n{edit(n=1)}", "Wait", "", [TIME, TIME, ("edit", {"n": 1})]),
    (HERMES, f"So {call(*WEATHER)}\n</tool_call> Done.", "So\n\nDone.", "", [WEATHER]),
    (HERMES, f"Wait.\n{call(*WEATHER)}\n{call(*TIME)}\n", "Wait.", "", [WEATHER, TIME]),
    (MISTRAL, "Sure.time[ARGS]{}", "Sure.", "", [TIME]),
    (GLM, "Wait.\nedit\n<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>", "Wait.", "", [("edit", {"n": 1})]),
    (LFM, "Wait: [time()]<|tool_call_end|>", "Wait:", "", [TIME]),
    (LLAMA, f"Let me see.\n\n{call(*WEATHER, 'parameters')}; {call(*TIME)}", "Let me see.", "", [WEATHER, TIME]),
    # Its JSON is not laid out as the template's.
    (LLAMA, '{"parameters": {"a": 1}, "name": "time"}', "", "", [("time", {"a": 1})]),
    (LLAMA, '<|python_tag|>{"name": "time"}', "", "", [TIME]),
    (HERMES, "So " + tagged(call("weather", json.dumps(TRICKY))), "So", "", [WEATHER]),
    # It only looks like a call.
    (XML, "<function=unknown>\n</function>\n</tool_call>", None, "", []),
    (XML, "Begin with <function=time> and go on. ", None, "", []),
    (XML, f"Like this:\n```\n{XML_TIME}\n```\nor `{XML_TIME}`.", None, "", []),
    (XML, "<function=edit>\n<parameter=text>\nIt never ends.", None, "", []),
    (HERMES, f"For example:\n{call(*TIME)}\nThat would call it.", None, "", []),
    (HERMES, f"For example:\n{call(*TIME)}\n{call(*WEATHER)}\nThose would call them.", None, "", []),
    (HERMES, f'Rows:\n{call(*TIME)}\n{{"name": "time", "x": 1}}', None, "", []),
    (HERMES, 'The columns:\n[{"name": "time", "type": "timestamp"}, {"name": "weather"}]', None, "", []),
    (LLAMA, '{"id": "7", "name": "weather"}', None, "", []),
    (HERMES, '{"name": "time", "description": "It.", "parameters": {}}', None, "", []),
    (HERMES, '{"arguments": {"a": 1e999}, "name": "time"}', None, "", []),
    (MISTRAL, "The time, sometime[ARGS]{} and\ntime{}", None, "", []),
    (GLM, "It is time <b>now</b>, time", None, "", []),
    # In reasoning.
    (UNCLOSED, f"Hm.\n{tagged(call(*WEATHER))}\n{tagged(call(*TIME))}\n", "", "Hm.", [WEATHER, TIME]),
    (UNCLOSED, f"A <tool_call> it is: {tagged(call(*TIME))} Done.", "Done.", "A <tool_call> it is:", [TIME]),
    (UNCLOSED, f"Hm.\n{tagged(call(*TIME))} or not.</think>No.", "No.", f"Hm.\n{tagged(call(*TIME))} or not.", []),
    (UNCLOSED, f"{tagged(call(*TIME))}\n</think>{tagged(call(*WEATHER))}", "", tagged(call(*TIME)), [WEATHER]),
    (UNCLOSED, f"Hm.\n{tagged(call('unknown', {}))}", "", f"Hm.\n{tagged(call('unknown', {}))}", []),
    (CHANNELS, f"{ANALYSIS}Hm.<|channel|>commentary to=functions.time<|message|>{{}}", "", "Hm.", [TIME]),
    (CHANNELS, f"{ANALYSIS}Hm.<|end|><|channel|>commentary to=functions.time<|message|>{{}}", "", "Hm.", [TIME]),
]


@pytest.mark.parametrize(("options", "source", "text", "reasoning", "calls"), CASES, ids=range(len(CASES)))
@settings(max_examples=20)
@given(cuts=st.none() | st.sets(st.integers(0, 120)))
def test_parsing(options, source, text, reasoning, calls, cuts):
    parser, out = ReplyParser(options), Parsed()
    for start, end in pairwise(sorted({0, *(range(len(source)) if cuts is None else cuts), 999})):
        parser.push(source[start:end], out, last=False)
    parser.push("", out, last=True)
    assert (out.text, out.reasoning) == (source if text is None else text, reasoning)
    assert [(each.name, json.loads(each.arguments)) for each in out.calls] == calls
    assert [each.index for each in out.calls] == [*range(len({each.id for each in out.calls}))]


@pytest.mark.parametrize(("rest", "is_call"), [("\n", True), (" Or should I", False)])
def test_a_call_in_reasoning_that_a_limit_ended_counts_only_if_nothing_follows(rest, is_call):
    source, out = f"Hm. {tagged(call(*TIME))}{rest}", Parsed()
    ReplyParser(UNCLOSED).push(source, out, last=True, is_cut_short=True)
    assert (out.reasoning, out.text, len(out.calls)) == ("Hm." if is_call else source, "", is_call)


def test_text_that_can_be_no_call_does_not_wait():
    parser, out = ReplyParser(UNCLOSED), Parsed()
    parser.push(f"Say\n{call(*TIME)}\nor so", out, last=False)
    assert out.reasoning.endswith("or so")
    parser.push('</think>{"name": "Ada", "born"', out, last=False)
    assert out.text == '{"name": "Ada", "born"'
