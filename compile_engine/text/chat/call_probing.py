"""This module derives a tool call format from what a template writes for probe calls."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from compile_engine.text.chat.adaptation import marker
from compile_engine.text.chat.template_probing import FUNCTIONS, IDS, KEYS, PARAMETERS
from compile_engine.text.parsing.marks import (
    ID,
    INDEX,
    NAME,
    TAG,
    common_prefix,
    common_suffix,
    optional,
)
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.parsing.reply_parser import Parsed, ParseOptions, ReplyParser
from compile_engine.text.parsing.tool_formats import Members, Notation, ToolCallFormat

# A RenderSection takes the arguments of one or two calls, and returns the text of their section.
# The text is empty if the template does not take them.
RenderSection = Callable[..., str]

_VALUE = marker("a")
_SIMPLE_ARGUMENTS = {KEYS[0]: _VALUE}
_HARD_ARGUMENTS = {KEYS[0]: "a <b>\n c", KEYS[1]: -75, KEYS[2]: ["d", "e"]}
_VALUE_OF_TYPE = {"integer": 7, "number": 0.5, "boolean": True, "null": None, "array": [1], "object": {"a": 1}}
_ANY_ID = re.compile("|".join([*IDS, *(call_id[-9:] for call_id in IDS), r"\b[0-9a-f]{9}\b"]))
# This matches the simple arguments as an object: in JSON, or with a bare key and the format's own
# quote.
_SIMPLE_OBJECT = re.compile(
    rf'\{{\s*(?:"{KEYS[0]}"\s*:\s*"{_VALUE}(?P<json_end>"\s*\}})'
    rf"|{KEYS[0]}:\s*(?P<quote>.+?){_VALUE}(?P<quoted_end>(?P=quote)\s*\}}))"
)


class _ArgumentLayout(NamedTuple):
    call_format: ToolCallFormat  # It still lacks `first`, `between`, `glue` and `trigger`.
    after_value: str  # This is the text from the probe's value to the end of its arguments.


def derive_call_format(render_section: RenderSection, other_marks: list[str]) -> ToolCallFormat | None:
    """Returns the format that describes what the template writes, or None if there is none.

    The format's trigger is one that none of the `other_marks` begins with.
    """
    one_call = _generalized(render_section(_SIMPLE_ARGUMENTS))
    two_calls = _generalized(render_section(_SIMPLE_ARGUMENTS, {KEYS[0]: marker("b")}))
    first, _, after_name = one_call.partition(FUNCTIONS[0])
    layout = _object_layout(after_name) or _member_layout(after_name, render_section)
    if not layout or _VALUE in first:
        return None

    between = None
    if FUNCTIONS[1] in two_calls:
        after_first_value = two_calls.partition(_VALUE)[2]
        between = after_first_value.partition(FUNCTIONS[1])[0].removeprefix(layout.after_value)
    after_name = layout.call_format.after_name.replace(FUNCTIONS[0], NAME)
    after_name = re.sub(f"(?:{TAG.pattern}){ID}", _make_optional, after_name)
    call_format = replace(
        layout.call_format,
        first=first,
        after_name=after_name,
        trigger=_trigger(first, other_marks),
    )
    call_format = _with_repetition(call_format, between)

    # A template may write Python's calls carelessly, with every value in quotes, where its model
    # does not.
    is_python = call_format.members and not call_format.notation.raw
    samples: list[Any] = [_SIMPLE_ARGUMENTS if is_python else _HARD_ARGUMENTS]
    if between is not None:
        samples.append({})
    if _parsed_arguments(call_format, render_section(*samples)) != samples:
        return None
    return call_format


def _make_optional(match: re.Match[str]) -> str:
    return optional(match[0])


def _generalized(text: str) -> str:
    """Returns the text with placeholders for the calls' ids and indices."""
    text = _ANY_ID.sub(ID, text)
    text = re.sub(r'(?<=[":])[0-2](?=["<\s])', INDEX, text)
    return re.sub(rf',\s*"id":\s*"{ID}"', _make_optional, text)


def _object_layout(after_name: str) -> _ArgumentLayout | None:
    """Returns the layout of a call whose arguments are one object, or None if they are not."""
    match = _SIMPLE_OBJECT.search(after_name)
    if not match:
        return None
    call_format = ToolCallFormat(
        first="",
        after_name=after_name[: match.start()],
        end=after_name[match.end() :],
        notation=Notation(quote=match["quote"] or ""),
    )
    return _ArgumentLayout(call_format, match["json_end"] or match["quoted_end"])


def _member_layout(after_name: str, render_section: RenderSection) -> _ArgumentLayout | None:
    """Returns the layout of a call whose arguments are listed one by one, or None if they are not."""
    one_member = re.fullmatch(f"(.*?){KEYS[0]}(.*?){_VALUE}(.*)", after_name, re.DOTALL)
    section = render_section(_SIMPLE_ARGUMENTS | {KEYS[1]: 7})
    two_members = re.search(f"{_VALUE}(.*?){KEYS[1]}", section, re.DOTALL)
    if not one_member or not two_members:
        return None
    opening, after_key, closing = one_member.groups()
    after_value = common_prefix(two_members[1], closing)
    between_members = two_members[1].removeprefix(after_value)
    before_key = common_suffix(between_members, opening)
    separator = between_members.removesuffix(before_key)
    if after_value in ("'", '"') and after_key.endswith(after_value):
        members = Members(before_key=before_key, after_key=after_key[:-1], separator=separator)
        notation = Notation(python=True)
    else:
        members = Members(
            before_key=before_key.lstrip(),
            after_key=after_key,
            after_value=after_value,
            separator=separator,
            typed=_typed_marks(after_key, render_section),
        )
        notation = Notation(python=True, raw=True)
    call_format = ToolCallFormat(
        first="",
        after_name=opening.removesuffix(members.before_key),
        end=closing.removeprefix(after_value),
        members=members,
        notation=notation,
    )
    return _ArgumentLayout(call_format, after_value)


def _typed_marks(after_key: str, render_section: RenderSection) -> dict[str, str]:
    """Returns `after_key` for each type that changes a word of it, as in a format that states types."""
    any_words = re.sub("[a-z]+", "[a-z]+", re.escape(after_key))
    marks = {}
    for kind, value in _VALUE_OF_TYPE.items():
        match = re.search(f"{KEYS[1]}({any_words})", render_section({KEYS[1]: value}))
        if match and match[1] != after_key:
            marks[kind] = match[1]
    return marks


def _with_repetition(call_format: ToolCallFormat, between: str | None) -> ToolCallFormat:
    """Adds how one call follows another.

    `between` is what the template writes there, if it takes two.
    """
    first = call_format.first.strip()
    end = call_format.end.rstrip()
    if between is None:
        return replace(call_format, end=end, glue="; " if first.startswith("{") else "")
    if not between.rstrip().endswith(first):
        return replace(call_format, end=end, between=between)
    # Each call stands by itself. What follows only the last one is the end of the turn.
    gap = between.rstrip().removesuffix(first)
    end = common_prefix(gap, end).rstrip()
    return replace(call_format, end=end, glue=gap.removeprefix(end))


def _trigger(first: str, other_marks: list[str]) -> str:
    """Returns the shortest start of `first` that ends with a tag and begins no other mark."""
    fixed_start = re.split(f"[{ID}{INDEX}]", first.strip())[0]
    candidates = [fixed_start[: tag.end()] for tag in TAG.finditer(fixed_start)]
    if not candidates and fixed_start.startswith("<"):
        candidates = [fixed_start]
    for candidate in candidates:
        if not any(mark.strip().startswith(candidate) for mark in other_marks):
            return candidate
    return ""


def _parsed_arguments(call_format: ToolCallFormat, text: str) -> list[Any]:
    options = ParseOptions(ReplyFormat(), formats=[call_format], schemas=dict.fromkeys(FUNCTIONS, PARAMETERS))
    parsed = Parsed()
    ReplyParser(options).push(text, parsed, last=True)
    return [json.loads(call.arguments) for call in parsed.calls]
