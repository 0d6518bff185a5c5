"""This module reads a section of tool calls in any format, and turns their arguments into JSON as they come."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from compile_engine.text.parsing.marks import NAME, SPACE, escape
from compile_engine.text.parsing.reader import Emit, Malformed, Parse, Reader
from compile_engine.text.parsing.schemas import Schema, argument_branches, fits
from compile_engine.text.parsing.tool_formats import Members, ToolCallFormat
from compile_engine.text.parsing.values import json_string, read_object, read_value, value_as_json

NAME_PATTERN = r"[\w.:/-]{1,128}"


def head_pattern(head: str) -> str:
    """Returns the pattern of a call's head with the group `name` in place of the placeholder NAME."""
    return head.replace(NAME, f"(?P<name>{NAME_PATTERN})", 1).replace(NAME, "(?P=name)")


def read_section(
    reader: Reader,
    call_format: ToolCallFormat,
    name: str,
    schemas: Mapping[str, Schema],
    begin_call: Callable[[str], Emit],
    finish_call: Callable[[], None],
) -> Parse[None]:
    """Reads a section from its first call's arguments on. That call's function is `name`.

    `begin_call` takes each function's name, and returns where to emit its arguments.
    """
    patterns = call_format.patterns
    call_ends = [patterns.end]
    if patterns.next_head:
        call_ends.insert(0, head_pattern(patterns.next_head))
    while True:
        if name not in schemas:
            raise Malformed
        emit = begin_call(name)
        if call_format.members:
            call_end = yield from _read_members(reader, call_format, schemas[name], call_ends, emit)
            finish_call()
        else:
            yield from read_object(reader, call_format.notation, emit)
            finish_call()
            call_end = yield from reader.match(*call_ends)
        if not call_end:
            if not (reader.ends_within(*call_ends) or (call_format.members and reader.ended)):
                raise Malformed
            reader.text = ""  # What is left is the start of a mark.
            return
        name = call_end.groupdict().get("name")
        if not name:
            return


def _read_members(
    reader: Reader, call_format: ToolCallFormat, schema: Schema, call_ends: list[str], emit: Emit
) -> Parse[Any]:
    """Reads listed arguments, and returns the match of the mark after them.

    It is None if the text ends first.
    """
    patterns = call_format.patterns
    members = call_format.members
    assert members
    key_pattern = f"{patterns.before_key}(?P<key>{call_format.key_pattern})"
    default_head = key_pattern + patterns.after_key
    typed_heads = [key_pattern + call_format.raw_after_key(mark) for mark in dict.fromkeys(members.typed.values())]
    emit("{")
    is_first = True
    while True:
        if call_end := (yield from reader.match(*call_ends)):
            emit("}")
            return call_end
        separator = "" if is_first else patterns.separator
        head = yield from reader.match(separator + default_head)
        has_default_head = bool(head)
        if not head:
            head = yield from reader.match(*(separator + typed_head for typed_head in typed_heads))
        if not head:
            if not (reader.ended and _ends_in_last_mark(reader.text, call_format, members)):
                raise Malformed
            emit("}")
            return None

        key = head["key"].strip()
        comma = "" if is_first else ", "
        emit(f'{comma}"{json_string(key)}": ')
        is_first = False
        if typed_heads:  # The mark states the type, and the default mark is that of a string.
            choices: list[Schema] = [{"type": "string"}] if has_default_head else []
        else:
            choices = argument_branches(key, schema)
        if call_format.notation.raw and any(choice["type"] == "string" for choice in choices):
            yield from _read_raw_value(reader, call_format, choices, schema, emit)
        else:
            yield from read_value(reader, call_format.notation, emit)
            yield from reader.match(SPACE)
        yield from reader.expect(patterns.after_value)


def _ends_in_last_mark(text: str, call_format: ToolCallFormat, members: Members) -> bool:
    """Returns whether a completion's last text is the start of the section's end, and of no member."""
    rest = "".join(text.split())
    if not rest:
        return False
    end = "".join(call_format.end.split())
    # The mark before it may have consumed the end's first character.
    starts = (rest, end[:1] + rest)
    return any(end.startswith(start) and not members.before_key.startswith(start) for start in starts)


def _read_raw_value(
    reader: Reader, call_format: ToolCallFormat, choices: list[Schema], root: Schema, emit: Emit
) -> Parse[None]:
    """Reads a value that may be a string without quotes.

    If it fits another of the schema's types, it has that.
    """
    patterns = call_format.patterns
    followers = "|".join(map(escape, patterns.followers))
    value_end = f"{patterns.after_value}(?:{followers})"
    other_types = [choice for choice in choices if choice["type"] != "string"]
    if not other_types:
        emit('"')
        if (yield from reader.until([value_end], lambda text: emit(json_string(text)))):
            emit('"')
        return
    pieces: list[str] = []
    yield from reader.until([value_end], pieces.append)
    text = "".join(pieces)
    is_listed_string = any(text in choice.get("enum", ()) for choice in choices if choice["type"] == "string")
    as_json = None if is_listed_string else value_as_json(text, call_format.notation)
    if as_json and fits(json.loads(as_json), other_types, root):
        emit(as_json)
    else:
        emit(f'"{json_string(text)}"')
