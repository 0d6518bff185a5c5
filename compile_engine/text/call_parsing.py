"""Reads a section of tool calls in any format, and turns their arguments into JSON as they come."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from compile_engine.text.marks import NAME, SPACE
from compile_engine.text.reader import (
    Emit,
    Malformed,
    Parse,
    Reader,
    json_string,
    read_object,
    read_value,
    whole_value,
)
from compile_engine.text.schemas import Schema, types_of
from compile_engine.text.tool_formats import ToolCallFormat, json_type

NAME_PATTERN = r"[\w.:/-]{1,128}"
_KEY = r"(?P<key>[^\n<>=\x22(),]{1,128}?)"


def head_pattern(head: str) -> str:
    return head.replace(NAME, f"(?P<name>{NAME_PATTERN})", 1).replace(NAME, "(?P=name)")


def read_section(
    reader: Reader,
    call_format: ToolCallFormat,
    name: str,
    schemas: Mapping[str, Schema],
    begin: Callable[[str], Emit],
    finish: Callable[[], None],
) -> Parse[None]:
    """From the first call's arguments on. `begin` and `finish` are called around each call."""
    patterns = call_format.patterns
    ends = [head_pattern(patterns.next_head)] if patterns.next_head else []
    ends.append(patterns.end)
    while True:
        if name not in schemas:
            raise Malformed
        emit = begin(name)
        if call_format.members:
            found = yield from _read_members(reader, call_format, schemas[name], ends, emit)
            finish()
        else:
            yield from read_object(reader, call_format.notation, emit)
            finish()
            _, found = yield from reader.match(*ends)
        if not found:
            if not reader.ended:
                raise Malformed
            reader.text = ""  # the start of a mark
        if not found or not (name := found.groupdict().get("name")):
            return


def _read_members(
    reader: Reader, call_format: ToolCallFormat, schema: Schema, ends: list[str], emit: Emit
) -> Parse[Any]:
    """Returns the match of the mark that follows the last member."""
    patterns, members = call_format.patterns, call_format.members
    assert members
    typed = [call_format.raw_after_key(mark) for mark in dict.fromkeys(members.typed.values())]
    keys = [patterns.before_key + _KEY + after_key for after_key in (patterns.after_key, *typed)]
    emit("{")
    count = 0
    while True:
        index, found = yield from reader.match(*ends, *((patterns.separator if count else "") + key for key in keys))
        if not found and not (reader.ended and _is_unclosed(reader.text, call_format)):
            raise Malformed
        if index < len(ends):
            emit("}")
            return found
        key, count = found["key"].strip(), count + 1
        emit(f'{", " * (count > 1)}"{json_string(key)}": ')
        types = ({"string"} if index == len(ends) else set()) if typed else types_of(key, schema)
        if call_format.notation.raw and "string" in types:
            yield from _read_raw(reader, call_format, types, emit)
        else:
            yield from read_value(reader, call_format.notation, emit)
            yield from reader.match(SPACE)
        yield from reader.expect(patterns.after_value)


def _is_unclosed(text: str, call_format: ToolCallFormat) -> bool:
    """Whether the completion ended inside the section's last mark, where no member can follow."""
    rest, end = "".join(text.split()), "".join(call_format.end.split())
    before_key = call_format.members.before_key if call_format.members else ""
    return any(
        rest and end.startswith(lead + rest) and not before_key.startswith(lead + rest) for lead in ("", end[:1])
    )


def _read_raw(reader: Reader, call_format: ToolCallFormat, types: set[str], emit: Emit) -> Parse[None]:
    """A value that may be a string without quotes. If the schema has another type that it fits, it is of that type."""
    ends = [call_format.patterns.after_value]
    if types == {"string"}:
        emit('"')
        if (yield from reader.until(ends, lambda text: emit(json_string(text)))):
            emit('"')
        return
    pieces: list[str] = []
    yield from reader.until(ends, pieces.append)
    text = "".join(pieces)
    value = whole_value(text, call_format.notation)
    kind = "string" if value is None else json_type(json.loads(value))
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    emit(value if value and fits else f'"{json_string(text)}"')
