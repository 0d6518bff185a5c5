"""Reads a section of tool calls in any format, and turns their arguments into JSON as they come."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from compile_engine.text.parsing.marks import NAME, SPACE, escape
from compile_engine.text.parsing.reader import (
    Emit,
    Malformed,
    Parse,
    Reader,
    json_string,
    read_object,
    read_value,
    whole_value,
)
from compile_engine.text.parsing.schemas import Schema, argument_branches, branches, fits
from compile_engine.text.parsing.tool_formats import ToolCallFormat

NAME_PATTERN = r"[\w.:/-]{1,128}"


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
            if not (reader.ends_within(*ends) or (call_format.members and reader.ended)):
                raise Malformed
            reader.text = ""  # the start of a mark
        if not found or not (name := found.groupdict().get("name")):
            return


def _read_members(
    reader: Reader, call_format: ToolCallFormat, schema: Schema, ends: list[str], emit: Emit
) -> Parse[Any]:
    """Returns the match of the mark that follows the last member."""
    patterns = call_format.patterns
    members = call_format.members
    assert members
    typed = [call_format.raw_after_key(mark) for mark in dict.fromkeys(members.typed.values())]
    keys = [
        f"{patterns.before_key}(?P<key>{call_format.key_pattern}){after_key}"
        for after_key in (patterns.after_key, *typed)
    ]
    emit("{")
    count = 0
    while True:
        index, found = yield from reader.match(*ends, *((patterns.separator if count else "") + key for key in keys))
        if not found and not (reader.ended and _is_unclosed(reader.text, call_format)):
            raise Malformed
        if index < len(ends):
            emit("}")
            return found
        key = found["key"].strip()
        count = count + 1
        emit(f'{", " * (count > 1)}"{json_string(key)}": ')
        choices = branches({"type": "string"}, {}) * (index == len(ends)) if typed else argument_branches(key, schema)
        if call_format.notation.raw and any(choice["type"] == "string" for choice in choices):
            yield from _read_raw(reader, call_format, choices, schema, emit)
        else:
            yield from read_value(reader, call_format.notation, emit)
            yield from reader.match(SPACE)
        yield from reader.expect(patterns.after_value)


def _is_unclosed(text: str, call_format: ToolCallFormat) -> bool:
    """Whether the completion ended inside the section's last mark, where no member can follow."""
    rest = "".join(text.split())
    end = "".join(call_format.end.split())
    before_key = call_format.members.before_key if call_format.members else ""
    return any(
        rest and end.startswith(lead + rest) and not before_key.startswith(lead + rest) for lead in ("", end[:1])
    )


def _read_raw(
    reader: Reader, call_format: ToolCallFormat, choices: list[Schema], root: Schema, emit: Emit
) -> Parse[None]:
    """A value that may be a string without quotes. If it fits another of the schema's types, it is of that type."""
    patterns = call_format.patterns
    others = [choice for choice in choices if choice["type"] != "string"]
    ends = [f"{patterns.after_value}(?:{'|'.join(map(escape, patterns.followers))})"]
    if not others:
        emit('"')
        if (yield from reader.until(ends, lambda text: emit(json_string(text)))):
            emit('"')
        return
    pieces: list[str] = []
    yield from reader.until(ends, pieces.append)
    text = "".join(pieces)
    is_listed = any(text in choice.get("enum", ()) for choice in choices if choice["type"] == "string")
    value = None if is_listed else whole_value(text, call_format.notation)
    is_other = value is not None and fits(json.loads(value), others, root)
    emit(value if value and is_other else f'"{json_string(text)}"')
