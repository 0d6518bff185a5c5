"""Spellings are the ways in which models bend a tool call format.

A model may drop the format's outer tags, or write the keys of its JSON in another order.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from compile_engine.text.parsing.call_parsing import NAME_PATTERN, head_pattern, read_section
from compile_engine.text.parsing.marks import (
    ID,
    INDEX,
    OPTIONAL_START,
    SPACE,
    TAG,
    optional,
    pattern,
    without_optional_parts,
)
from compile_engine.text.parsing.reader import Emit, Malformed, Parse, Reader
from compile_engine.text.parsing.schemas import Schema
from compile_engine.text.parsing.tool_formats import Notation, ToolCallFormat
from compile_engine.text.parsing.values import read_value, value_as_json

_ANY_TAG = re.compile(rf"{TAG.pattern}|<[^<>\n]+>")
_MAX_DROPPED_TAGS = 5
_JSON_CALL = re.compile(r'(?P<opener>.*?)\[?\s*\{\s*"name":\s*"', re.DOTALL)
_JSON_KEYS = {"name", "arguments", "parameters", "type", "id"}
_JSON_HEAD = (
    rf'(?:\[{SPACE})?\{{{SPACE}(?:"(?:type|id)":{SPACE}"[^"]{{0,64}}",{SPACE}){{0,2}}'
    rf'"(?:arguments|parameters|name":{SPACE}"(?P<name>{NAME_PATTERN}))"'
)


class FoundCall(NamedTuple):
    name: str
    arguments: str  # They are in JSON.


class Spelling(NamedTuple):
    """A Spelling is one way to write a section of calls."""

    # It may begin with these characters. There are none if it begins with the tool's name.
    initials: str
    # This pattern matches its start. The group `name`, if it takes part, must be a tool's.
    head: str
    # This reads the section, given the match of its head, which has not been consumed.
    read: Callable[[Reader, Any, Mapping[str, Schema]], Parse[list[FoundCall]]]
    tags: Collection[str]  # Any of these in a section shows that it is more than an example.
    is_glued: bool = False  # It begins with the mark between two calls, and so may follow any text.


@lru_cache(256)
def spellings(call_format: ToolCallFormat) -> list[Spelling]:
    """Returns the format, and what is left as one opening tag after another is dropped.

    Each of those may lack its last tag. A format in JSON also gets a spelling with its keys in any
    order.
    """
    required_first = without_optional_parts(call_format.first).strip()
    openings = [call_format.first.strip()]
    for tag in list(_ANY_TAG.finditer(required_first))[:_MAX_DROPPED_TAGS]:
        after_tag = required_first[tag.end() :].strip()
        if not after_tag.startswith((ID, INDEX)):
            openings.append(after_tag)
    glue = call_format.glue.strip()
    if glue and not required_first:
        openings.append(glue)

    tags = {tag for mark in call_format.marks for tag in _ANY_TAG.findall(mark)}
    result = []
    for opening in dict.fromkeys(openings):
        shortened = replace(call_format, first=opening, end=_end_with_optional_tag(call_format))
        spelling = Spelling(
            initials=opening.lstrip(OPTIONAL_START)[:1] + without_optional_parts(opening)[:1],
            head=SPACE + head_pattern(shortened.patterns.head),
            read=partial(_read_shortened, shortened),
            tags=tags,
            is_glued=bool(glue) and opening == glue,
        )
        result.append(spelling)
    if json_call := _JSON_CALL.fullmatch(required_first):
        result.append(_json_spelling(call_format, json_call["opener"], tags))
    return result


def _json_spelling(call_format: ToolCallFormat, opener: str, tags: Collection[str]) -> Spelling:
    opener = opener or "".join(_ANY_TAG.findall(call_format.first))
    closer = "".join(_ANY_TAG.findall(call_format.end))
    opener_pattern = SPACE + _optional_pattern(opener)
    return Spelling(
        initials=opener[:1] + "[{",
        head=opener_pattern + _JSON_HEAD,
        read=partial(_read_json, opener_pattern, _optional_pattern(closer)),
        tags=tags,
    )


def _optional_pattern(mark: str) -> str:
    mark = mark.strip()
    return f"(?:{pattern(mark)}{SPACE})?" if mark else ""


def _end_with_optional_tag(call_format: ToolCallFormat) -> str:
    """Returns the format's end, with its last tag optional if the arguments' end can be told without it."""
    end = call_format.end
    tags = list(_ANY_TAG.finditer(end))
    if not tags or tags[-1].end() < len(end):
        return end
    before_last_tag = end[: tags[-1].start()]
    if call_format.notation.raw and ">" not in before_last_tag:
        return end
    return before_last_tag.rstrip() + optional(tags[-1][0])


def _read_shortened(
    call_format: ToolCallFormat, reader: Reader, head: Any, schemas: Mapping[str, Schema]
) -> Parse[list[FoundCall]]:
    calls: list[tuple[str, list[str]]] = []

    def begin_call(name: str) -> Emit:
        pieces: list[str] = []
        calls.append((name, pieces))
        return pieces.append

    reader.text = reader.text[head.end() :]
    yield from read_section(reader, call_format, head["name"], schemas, begin_call, finish_call=lambda: None)
    return [FoundCall(name, "".join(pieces)) for name, pieces in calls]


def _read_json(
    opener_pattern: str, closer_pattern: str, reader: Reader, _head: Any, schemas: Mapping[str, Schema]
) -> Parse[list[FoundCall]]:
    """Reads an object, or a list of them.

    Its keys may be in any order, and its arguments in a string.
    """
    pieces: list[str] = []
    opener = yield from reader.match(opener_pattern)
    yield from read_value(reader, Notation(), pieces.append)
    closer = yield from reader.match(SPACE + closer_pattern)
    has_mark = bool((opener[0] + closer[0]).strip())
    try:
        value = json.loads("".join(pieces))
        calls = value if isinstance(value, list) else [value]
        return [_checked_json_call(call, schemas, has_mark) for call in calls]
    except ValueError:  # It has a number that Python cannot hold.
        raise Malformed from None


def _checked_json_call(call: Any, names: Collection[str], has_mark: bool) -> FoundCall:
    if not isinstance(call, dict) or call.keys() - _JSON_KEYS:
        raise Malformed
    if not isinstance(call.get("name"), str) or call["name"] not in names:
        raise Malformed
    # The arguments may be absent only beside a mark, since any data may have a name.
    if not has_mark and not call.keys() & {"arguments", "parameters"}:
        raise Malformed
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        text = value_as_json(arguments, Notation()) or ""
    else:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    if not text.startswith("{"):
        raise Malformed
    return FoundCall(call["name"], text)
