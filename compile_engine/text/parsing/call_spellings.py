"""The ways in which models bend a tool call format: they drop its outer tags, or write its JSON in another order."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from compile_engine.text.parsing.call_parsing import NAME_PATTERN, head_pattern, read_section
from compile_engine.text.parsing.marks import ID, INDEX, MAYBE, SPACE, TAG, optional, pattern, without_optional_parts
from compile_engine.text.parsing.reader import Emit, Malformed, Parse, Reader, read_value, whole_value
from compile_engine.text.parsing.schemas import Schema
from compile_engine.text.parsing.tool_formats import Notation, ToolCallFormat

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
    arguments: str  # as JSON


class Spelling(NamedTuple):
    """One way to write a section of calls."""

    initials: str  # the characters that it may begin with. There are none if it begins with the tool's name
    head: str  # a pattern for its start, whose group `name`, if it takes part, must be a tool's
    read: Callable[[Reader, Any, Mapping[str, Schema]], Parse[list[FoundCall]]]  # from the head's match on
    tags: Collection[str]  # any of these in a section shows that it is no mere example
    is_glued: bool = False  # it begins with the mark between two calls, and so may follow any text


@lru_cache(256)
def spellings(call_format: ToolCallFormat) -> list[Spelling]:
    """Returns the format, and what is left as one opening tag after another is dropped. Each may lack its last tag."""
    whole = without_optional_parts(call_format.first).strip()
    dropped = [whole[tag.end() :].strip() for tag in _ANY_TAG.finditer(whole)][:_MAX_DROPPED_TAGS]
    firsts = [call_format.first.strip(), *(first for first in dropped if not first.startswith((ID, INDEX)))]
    glue = call_format.glue.strip()
    if glue and not whole:
        firsts.append(glue)
    tags = {tag for mark in call_format.marks for tag in _ANY_TAG.findall(mark)}
    found = []
    for first in dict.fromkeys(firsts):
        shortened = replace(call_format, first=first, end=_open_end(call_format))
        head = SPACE + head_pattern(shortened.patterns.head)
        is_glued = bool(glue) and first == glue
        initials = first.lstrip(MAYBE)[:1] + without_optional_parts(first)[:1]
        found.append(Spelling(initials, head, partial(_read_shortened, shortened), tags, is_glued))
    if is_json := _JSON_CALL.fullmatch(whole):
        before = is_json["opener"] or "".join(_ANY_TAG.findall(call_format.first))
        opener = _optional_pattern(before)
        closer = _optional_pattern("".join(_ANY_TAG.findall(call_format.end)))
        read = partial(_read_json, SPACE + opener, closer)
        found.append(Spelling(before[:1] + "[{", SPACE + opener + _JSON_HEAD, read, tags))
    return found


def _optional_pattern(mark: str) -> str:
    return f"(?:{pattern(mark.strip())}{SPACE})?" if mark.strip() else ""


def _open_end(call_format: ToolCallFormat) -> str:
    """The format's end, with its last tag optional where the arguments' end can be told without it."""
    end = call_format.end
    tags = list(_ANY_TAG.finditer(end))
    if not tags or tags[-1].end() < len(end) or (call_format.notation.raw and ">" not in end[: tags[-1].start()]):
        return end
    return end[: tags[-1].start()].rstrip() + optional(tags[-1][0])


def _read_shortened(
    call_format: ToolCallFormat, reader: Reader, head: Any, schemas: Mapping[str, Schema]
) -> Parse[list[FoundCall]]:
    calls: list[tuple[str, list[str]]] = []

    def begin(name: str) -> Emit:
        pieces: list[str] = []
        calls.append((name, pieces))
        return pieces.append

    reader.text = reader.text[head.end() :]
    yield from read_section(reader, call_format, head["name"], schemas, begin, lambda: None)
    return [FoundCall(name, "".join(pieces)) for name, pieces in calls]


def _read_json(
    opener: str, closer: str, reader: Reader, _: Any, schemas: Mapping[str, Schema]
) -> Parse[list[FoundCall]]:
    """Reads an object, or a list of them. Its keys may be in any order, and its arguments in a string.

    Only beside a mark may the arguments be absent, since any data may have a name.
    """
    pieces: list[str] = []
    _, opened = yield from reader.match(opener)
    yield from read_value(reader, Notation(), pieces.append)
    _, closed = yield from reader.match(SPACE + closer)
    has_mark = bool((opened[0] + closed[0]).strip())
    try:
        value = json.loads("".join(pieces))
        return [_json_call(call, schemas, has_mark) for call in (value if isinstance(value, list) else [value])]
    except ValueError:  # a number that Python cannot hold
        raise Malformed from None


def _json_call(call: Any, names: Collection[str], has_mark: bool) -> FoundCall:
    if not isinstance(call, dict) or call.keys() - _JSON_KEYS:
        raise Malformed
    if not isinstance(call.get("name"), str) or call["name"] not in names:
        raise Malformed
    if not has_mark and not call.keys() & {"arguments", "parameters"}:
        raise Malformed
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        text = whole_value(arguments, Notation()) or ""
    else:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    if not text.startswith("{"):
        raise Malformed
    return FoundCall(call["name"], text)
