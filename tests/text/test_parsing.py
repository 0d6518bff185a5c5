"""Reasoning and tool calls come out the same however the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compile_engine.text.parsing import Parsed, ParseOptions, ReplyParser
from compile_engine.text.reply_format import HARMONY_REPLY, ReasoningMarks, ReplyFormat
from compile_engine.text.tool_formats import GENERIC, HARMONY, KNOWN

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
