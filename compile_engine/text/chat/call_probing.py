"""Derives a tool call format from what a template writes for probe calls."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compile_engine.text.chat.template_probing import FUNCTIONS, IDS, KEYS, PARAMETERS, marker
from compile_engine.text.parsing.marks import ID, INDEX, NAME, TAG, common_prefix, common_suffix, optional
from compile_engine.text.parsing.reply_format import ReplyFormat
from compile_engine.text.parsing.reply_parser import Parsed, ParseOptions, ReplyParser
from compile_engine.text.parsing.tool_formats import Members, Notation, ToolCallFormat

# The arguments of one or two calls, to the text of their section. It is empty if the template does not take them.
Section = Callable[..., str]

_VALUE = marker("a")
_OTHER = marker("b")
_ONE = {KEYS[0]: _VALUE}
_SAMPLES = {"integer": 7, "number": 0.5, "boolean": True, "null": None, "array": [1], "object": {"a": 1}}
_HARD = {KEYS[0]: "a <b>\n c", KEYS[1]: -75, KEYS[2]: ["d", "e"]}


def derive_call_format(section: Section, other_marks: list[str]) -> ToolCallFormat | None:
    """None if no format describes what the template writes. `other_marks` must not be taken for a call's start."""
    first, _, rest = _generalized(section(_ONE)).partition(FUNCTIONS[0])
    again = _generalized(section(_ONE, {KEYS[0]: _OTHER}))
    found = _as_object(rest) or _as_members(rest, section)
    if not found or _VALUE in first:
        return None
    call_format, after_value = found
    between = again.partition(_VALUE)[2].partition(FUNCTIONS[1])[0] if FUNCTIONS[1] in again else None
    between = between and between.removeprefix(after_value)
    after_name = call_format.after_name.replace(FUNCTIONS[0], NAME)
    call_format = replace(call_format, first=first, after_name=re.sub(f"(?:{TAG.pattern}){ID}", _optional, after_name))
    call_format = replace(_with_repetition(call_format, between), trigger=_trigger(first, other_marks))
    # A template may write Python's calls carelessly, with every value in quotes, where its model does not.
    is_python = call_format.members and not call_format.notation.raw
    samples = [_ONE if is_python else _HARD, *([{}] if between is not None else [])]
    return call_format if _reads(call_format, section(*samples), samples) else None


def _optional(match: re.Match[str]) -> str:
    return optional(match[0])


def _generalized(text: str) -> str:
    """With placeholders for the calls' ids and indices."""
    text = re.sub("|".join([*IDS, *(given[-9:] for given in IDS), r"\b[0-9a-f]{9}\b"]), ID, text)
    text = re.sub(r'(?<=[":])[0-2](?=["<\s])', INDEX, text)
    return re.sub(rf',\s*"id":\s*"{ID}"', _optional, text)


def _as_object(rest: str) -> tuple[ToolCallFormat, str] | None:
    """And the text from the probe's value to the end of its arguments."""
    found = re.search(rf'\{{\s*(?:"{KEYS[0]}"\s*:\s*"{_VALUE}("\s*\}})|{KEYS[0]}:\s*(.+?){_VALUE}(\2\s*\}}))', rest)
    if not found:
        return None
    call_format = ToolCallFormat("", rest[: found.start()], rest[found.end() :], notation=Notation(found[2] or ""))
    return call_format, found[1] or found[3]


def _as_members(rest: str, section: Section) -> tuple[ToolCallFormat, str] | None:
    found = re.fullmatch(f"(.*?){KEYS[0]}(.*?){_VALUE}(.*)", rest, re.DOTALL)
    pair = re.search(f"{_VALUE}(.*?){KEYS[1]}", section(_ONE | {KEYS[1]: 7}), re.DOTALL)
    if not found or not pair:
        return None
    opening, after_key, closing = found.groups()
    after_value = common_prefix(pair[1], closing)
    before_key = common_suffix(pair[1].removeprefix(after_value), opening)
    separator = pair[1].removeprefix(after_value).removesuffix(before_key)
    if after_value in ("'", '"') and after_key.endswith(after_value):
        members = Members(before_key, after_key[:-1], "", separator)
        notation = Notation(python=True)
    else:
        members = Members(before_key.lstrip(), after_key, after_value, separator, _typed(after_key, section))
        notation = Notation(python=True, raw=True)
    after_name = opening.removesuffix(members.before_key)
    return ToolCallFormat("", after_name, closing.removeprefix(after_value), None, "", members, notation), after_value


def _typed(after_key: str, section: Section) -> dict[str, str]:
    """For a format that states an argument's type, where a word of `after_key` varies with it."""
    shape = re.sub("[a-z]+", "[a-z]+", re.escape(after_key))
    found = {kind: re.search(f"{KEYS[1]}({shape})", section({KEYS[1]: value})) for kind, value in _SAMPLES.items()}
    return {kind: match[1] for kind, match in found.items() if match and match[1] != after_key}


def _with_repetition(call_format: ToolCallFormat, between: str | None) -> ToolCallFormat:
    first = call_format.first.strip()
    end = call_format.end.rstrip()
    if between is None or not between.rstrip().endswith(first):
        return replace(call_format, end=end, between=between, glue="; " if between is None and first[:1] == "{" else "")
    # Each call stands by itself. What follows only the last one is the end of the turn.
    gap = between.rstrip().removesuffix(first)
    end = common_prefix(gap, end).rstrip()
    return replace(call_format, end=end, glue=gap.removeprefix(end))


def _trigger(first: str, other_marks: list[str]) -> str:
    first = re.split(f"[{ID}{INDEX}]", first.strip())[0]
    starts = [first[: tag.end()] for tag in TAG.finditer(first)] or ([first] if first.startswith("<") else [])
    return next((start for start in starts if not any(mark.strip().startswith(start) for mark in other_marks)), "")


def _reads(call_format: ToolCallFormat, text: str, arguments: list[Any]) -> bool:
    schemas = dict.fromkeys(FUNCTIONS, PARAMETERS)
    parsed = Parsed()
    ReplyParser(ParseOptions(ReplyFormat(), [call_format], schemas)).push(text, parsed, last=True)
    return [json.loads(call.arguments) for call in parsed.calls] == arguments
