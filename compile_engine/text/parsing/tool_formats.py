"""A tool call format is a record that drives the parser, the grammar, and the writing of calls as text.

Most formats are derived from the chat template (`chat/call_probing.py`). The others are in
`known_formats.py`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from compile_engine.text.parsing.marks import NAME, SPACE, TAG, escape, pattern, written

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
}


class Notation(NamedTuple):
    """A Notation says how values are written. The default is JSON."""

    quote: str = ""  # This mark stands around strings, which then have no escapes. Keys are bare.
    python: bool = False  # Single quotes, True, False and None are valid too.
    raw: bool = False  # An argument that is a string has no quotes or escapes.


@dataclass(frozen=True)
class Members:
    """Members has the marks of arguments that are listed one by one, as XML elements or Python's keywords."""

    before_key: str
    after_key: str
    after_value: str = ""
    separator: str = ""
    # This has `after_key` for the types other than string, in a format that states types.
    typed: Mapping[str, str] = field(default_factory=dict, hash=False)


class Patterns(NamedTuple):
    """Patterns are a format's marks as regular expressions.

    `head` and `next_head` have NAME in them.
    """

    head: str
    next_head: str | None
    end: str
    unclosed: str | None  # This is the end without its last tag, where a model may stop early.
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""
    separator: str = ""
    followers: tuple[str, ...] = ()  # `after_value` ends a string only before one of these texts.


@dataclass(frozen=True)
class ToolCallFormat:
    """A section of calls is: first NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* end.

    Without `between`, each call has a separate section, and `glue` stands between two sections.
    """

    first: str
    after_name: str
    end: str = ""
    between: str | None = None
    glue: str = ""
    members: Members | None = None  # It is None if the arguments are one object.
    notation: Notation = field(default_factory=Notation)
    trigger: str = ""  # This start of `first` opens a call. Without a trigger, a tool's name does.
    is_message: bool = False  # A call is a whole message, and the last of its reply.

    @property
    def marks(self) -> list[str]:
        members = self.members or Members("", "")
        outer = [self.first, self.after_name, self.end, self.between or "", self.glue]
        inner = [self.notation.quote, members.before_key, members.after_key, members.after_value]
        return [*outer, *inner, *members.typed.values()]

    @cached_property
    def patterns(self) -> Patterns:
        if self.members is None:
            return self._object_patterns()
        return self._member_patterns(self.members)

    @property
    def key_pattern(self) -> str:
        """Returns the pattern of a member's key."""
        if self.notation.raw:
            return r"[^\s<>=\x22][^\n<>=\x22]{0,127}"
        return r"[^\s<>=\x22\x27(),\[\]{}]{1,128}"

    @staticmethod
    def raw_after_key(mark: str) -> str:
        """Returns the pattern of the mark before a raw value.

        It takes only the template's own white space.
        """
        visible = mark.rstrip()
        return pattern(visible) + _optional_text(mark.removeprefix(visible))

    def _object_patterns(self) -> Patterns:
        name_and_brace = _with_space_after(NAME + pattern(self.after_name)) + r"\{"
        next_head = None
        if self.between is not None:
            next_head = _with_space_before(pattern(self.between)) + name_and_brace
        return Patterns(
            head=pattern(self.first) + name_and_brace,
            next_head=next_head,
            end=_with_space_before(pattern(self.end)) if self.end else "",
            unclosed=self._unclosed_pattern(),
        )

    def _member_patterns(self, members: Members) -> Patterns:
        after_key = pattern(members.after_key)
        after_value = pattern(members.after_value.strip())
        separator = pattern(members.separator.strip())
        lead = ""
        followers: tuple[str, ...] = ()
        if self.notation.raw:
            # White space belongs to the value, except what the template itself puts there.
            after_key = self.raw_after_key(members.after_key)
            leading_space = members.after_value.removesuffix(members.after_value.lstrip())
            after_value = _optional_text(leading_space) + after_value
            # The closing tag ends a value only if another tag follows. So the character that all of
            # those begin with, the lead, moves from their start to the closing tag's end.
            next_marks = (members.before_key, self.end, self.between or self.end)
            starts = [re.split(r"(?<=[>=])|\s", mark.lstrip())[0] for mark in next_marks]
            if len({start[:1] for start in starts}) == 1 and after_value and not separator:
                lead = escape(starts[0][:1])
                followers = tuple(dict.fromkeys(start[1:] for start in starts))

        def after_lead(mark: str) -> str:
            if not followers:
                return pattern(mark)
            return pattern(mark).removeprefix(SPACE).removeprefix(lead)

        name = _with_space_after(NAME + pattern(self.after_name)) + lead
        return Patterns(
            head=pattern(self.first) + name,
            next_head=None if self.between is None else after_lead(self.between) + name,
            end=after_lead(self.end),
            unclosed=None if lead else self._unclosed_pattern(),
            before_key=after_lead(members.before_key),
            after_key=after_key,
            after_value=after_value + SPACE + lead,
            separator=separator + SPACE if separator else "",
            followers=followers,
        )

    def _unclosed_pattern(self) -> str | None:
        tags = list(TAG.finditer(self.end))
        if not tags:
            return None
        before_last_tag = self.end[: tags[-1].start()]
        return _with_space_before(pattern(before_last_tag.strip()))

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Writes calls, each with a name and arguments, as the model would."""
        between = self.between
        if between is None:
            between = self.end + self.glue + self.first
        text = ""
        for index, function in enumerate(functions):
            before_name = between if index else self.first
            text += written(before_name + NAME + self.after_name, function["name"], index)
            text += self._write_arguments(function["arguments"])
        return text + written(self.end)

    def _write_arguments(self, arguments: Any) -> str:
        members = self.members
        if members is None or not isinstance(arguments, Mapping):
            return self._write_value(arguments)
        texts = []
        for key, value in arguments.items():
            is_raw = self.notation.raw and isinstance(value, str)
            text = value if is_raw else self._write_value(value)
            after_key = members.typed.get(json_type(value), members.after_key)
            texts.append(f"{members.before_key}{key}{after_key}{text}{members.after_value}")
        return members.separator.join(texts)

    def _write_value(self, value: Any) -> str:
        if quote := self.notation.quote:
            if isinstance(value, str):
                return quote + value + quote
            if isinstance(value, Mapping):
                entries = (f"{key}:{self._write_value(item)}" for key, item in value.items())
                return "{" + ",".join(entries) + "}"
            if isinstance(value, list | tuple):
                return "[" + ",".join(map(self._write_value, value)) + "]"
        return json.dumps(value, ensure_ascii=False, default=str)


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "object")


def _with_space_before(regex: str) -> str:
    return SPACE + regex.removeprefix(SPACE)


def _with_space_after(regex: str) -> str:
    return regex.removesuffix(SPACE) + SPACE


def _optional_text(space: str) -> str:
    return f"(?:{space})?" if space else ""
