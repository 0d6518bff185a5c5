"""Tool call formats, as data. One record drives the parser, the grammar, and the writing of calls as text.

Most are derived from the chat template (call_probing.py). Those here are for templates that do not show how their model
calls, and for the variations that models write.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from compile_engine.text.parsing.marks import BREAK, ID, INDEX, NAME, SPACE, TAG, escape, optional, pattern, written


class Notation(NamedTuple):
    """Of values. The default is JSON."""

    quote: str = ""  # a mark around strings, which then have no escapes; keys are bare
    python: bool = False  # single quotes, True, False and None are valid too
    raw: bool = False  # an argument that is a string has no quotes or escapes


@dataclass(frozen=True)
class Members:
    """Arguments that are listed one by one, as XML elements or Python's keywords."""

    before_key: str
    after_key: str
    after_value: str = ""
    separator: str = ""
    typed: Mapping[str, str] = field(default_factory=dict, hash=False)  # `after_key` for other types than string


class Patterns(NamedTuple):
    """A format's marks as regular expressions. `head` and `next_head` have NAME in them."""

    head: str
    next_head: str | None
    end: str
    unclosed: str | None  # where a model may stop early
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""
    separator: str = ""
    followers: tuple[str, ...] = ()  # as text: `after_value` ends a string only before one of these


@dataclass(frozen=True)
class ToolCallFormat:
    """A section of calls is: first NAME after_name ARGUMENTS (between NAME after_name ARGUMENTS)* end.

    Without `between`, each call has a section of its own, and `glue` stands between two.
    """

    first: str
    after_name: str
    end: str = ""
    between: str | None = None
    glue: str = ""
    members: Members | None = None  # None if the arguments are one object
    notation: Notation = field(default_factory=Notation)
    trigger: str = ""  # the start of `first` that opens a call. Without one, a tool's name does
    is_message: bool = False  # a call is a whole message, and the last of its reply

    @cached_property
    def patterns(self) -> Patterns:
        first = pattern(self.first)
        head = NAME + pattern(self.after_name)
        end = pattern(self.end)
        between = None if self.between is None else pattern(self.between)
        if (members := self.members) is None:
            head = _spaced(head) + r"\{"
            end = end and _spaced(end, before=True)
            next_head = None if between is None else _spaced(between, before=True) + head
            return Patterns(first + head, next_head, end, self._unclosed)
        before_key = pattern(members.before_key)
        separator = pattern(members.separator.strip())
        after_key = pattern(members.after_key)
        after_value = pattern(members.after_value.strip())
        lead = ""
        followers: tuple[str, ...] = ()
        if self.notation.raw:
            # White space belongs to the value, but for what the template itself puts there.
            after_key = self.raw_after_key(members.after_key)
            after_value = _exactly(members.after_value.removesuffix(members.after_value.lstrip())) + after_value
            # The closing tag ends a value only if another follows, whose first character thus moves to its end.
            starts = [
                re.split(r"(?<=[>=])|\s", mark.lstrip())[0]
                for mark in (members.before_key, self.end, self.between or self.end)
            ]
            if len({start[:1] for start in starts}) == 1 and after_value and not separator:
                lead = escape(starts[0][:1])
                followers = tuple(dict.fromkeys(start[1:] for start in starts))
                before_key, end = (mark.removeprefix(SPACE).removeprefix(lead) for mark in (before_key, end))
                between = between and between.removeprefix(SPACE).removeprefix(lead)
        head = _spaced(head) + lead
        after_value = after_value + SPACE + lead
        next_head = None if between is None else between + head
        unclosed = None if lead else self._unclosed
        inner = (before_key, after_key, after_value, separator and separator + SPACE, followers)
        return Patterns(first + head, next_head, end, unclosed, *inner)

    @property
    def key_pattern(self) -> str:
        """Of a member."""
        return r"[^\s<>=\x22][^\n<>=\x22]{0,127}" if self.notation.raw else r"[^\s<>=\x22\x27(),\[\]{}]{1,128}"

    @staticmethod
    def raw_after_key(mark: str) -> str:
        return pattern(mark.rstrip()) + _exactly(mark.removeprefix(mark.rstrip()))

    @property
    def _unclosed(self) -> str | None:
        tags = list(TAG.finditer(self.end))
        return _spaced(pattern(self.end[: tags[-1].start()].strip()), before=True) if tags else None

    @property
    def marks(self) -> list[str]:
        members = self.members or Members("", "")
        inner = [members.before_key, members.after_key, members.after_value, *members.typed.values()]
        return [self.first, self.after_name, self.end, self.between or "", self.glue, self.notation.quote, *inner]

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Calls, each with a name and arguments, as the model would write them."""
        text = ""
        for i, function in enumerate(functions):
            again = self.end + self.glue + self.first if self.between is None else self.between
            text += written((again if i else self.first) + NAME + self.after_name, function["name"], i)
            text += self._arguments(function["arguments"])
        return text + written(self.end)

    def _arguments(self, arguments: Any) -> str:
        if (members := self.members) is None or not isinstance(arguments, Mapping):
            return self._value(arguments)
        texts = []
        for key, value in arguments.items():
            text = value if self.notation.raw and isinstance(value, str) else self._value(value)
            after_key = members.typed.get(json_type(value), members.after_key)
            texts.append(f"{members.before_key}{key}{after_key}{text}{members.after_value}")
        return members.separator.join(texts)

    def _value(self, value: Any) -> str:
        if quote := self.notation.quote:
            if isinstance(value, str):
                return quote + value + quote
            if isinstance(value, Mapping):
                return "{" + ",".join(f"{key}:{self._value(item)}" for key, item in value.items()) + "}"
            if isinstance(value, list | tuple):
                return f"[{','.join(map(self._value, value))}]"
        return json.dumps(value, ensure_ascii=False, default=str)


def json_type(value: Any) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", tuple: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def _spaced(mark: str, before: bool = False) -> str:
    return SPACE + mark.removeprefix(SPACE) if before else mark.removesuffix(SPACE) + SPACE


def _exactly(space: str) -> str:
    return f"(?:{space})?" if space else ""


def json_call(opener: str, closer: str = "", glue: str = "\n") -> ToolCallFormat:
    return ToolCallFormat(opener + '{"name": "', '", "arguments": ', "}" + closer, glue=glue, trigger=opener.strip())


def json_list(opener: str, closer: str = "") -> ToolCallFormat:
    end = optional(f', "id": "{ID}"') + "}"
    marks = (opener + '[{"name": "', '", "arguments": ', f"{end}]{closer}", end + ', {"name": "')
    return ToolCallFormat(*marks, trigger=opener.strip())


def python_list(opener: str = "", closer: str = "") -> ToolCallFormat:
    members = Members("", "=", separator=", ")
    notation = Notation(python=True)
    return ToolCallFormat(opener + "[", "(", ")]" + closer, "), ", "", members, notation, opener)


def _xml(first: str, after_name: str, end: str, members: Members) -> ToolCallFormat:
    return ToolCallFormat(first, after_name, end, None, "\n", members, Notation(python=True, raw=True), "<tool_call>")


def _harmony(first: str, channel: str) -> ToolCallFormat:
    # With nothing before it, a content type would be read as the end of the function's name.
    types = "".join(optional(before + kind) for before in ("<|constrain|> ", BREAK) for kind in ("json", "code"))
    after_name = f"{channel} {types}<|message|>"
    return ToolCallFormat(first, after_name, trigger=first, is_message=True)


def _deepseek(mark: str) -> str:
    """DeepSeek spells its tags with a full-width bar and a low block."""
    return mark.replace("|", "\uff5c").replace("_", "\u2581")


HERMES = json_call("<tool_call>\n", "\n</tool_call>")
# For a model whose format is not known: Hermes, which most have seen, and what small models make of it.
GENERIC = (HERMES, json_list("<tool_call>", "</tool_call>"), json_list(""))
# The template writes the recipient first, and the model mostly the channel.
HARMONY = (
    _harmony("<|channel|>commentary to=functions.", ""),
    _harmony(" to=functions.", "<|channel|>commentary"),
    _harmony("<|channel|>analysis to=functions.", ""),
    replace(_harmony("<|channel|>commentary to=", ""), trigger=""),
)
_QWEN_XML = Members("<parameter=", ">\n", "\n</parameter>\n")
_GLM = Members("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
_LLAMA = (
    replace(json_call(optional("<|python_tag|>"), glue="; "), trigger=""),
    json_call("<|python_tag|>", glue="; "),
    python_list(),
    python_list("<|python_tag|>"),
)
_KIMI = ToolCallFormat(
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    f":{INDEX}<|tool_call_argument_begin|>",
    "<|tool_call_end|><|tool_calls_section_end|>",
    "<|tool_call_end|><|tool_call_begin|>functions.",
    trigger="<|tool_calls_section_begin|>",
)
_DEEPSEEK = ToolCallFormat(
    _deepseek("<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>"),
    "\n```json\n",
    _deepseek("\n```<|tool_call_end|><|tool_calls_end|>"),
    _deepseek("\n```<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>"),
    trigger=_deepseek("<|tool_calls_begin|>"),
)
_LFM = (python_list("<|tool_call_start|>", "<|tool_call_end|>"), json_list("<|tool_call_start|>", "<|tool_call_end|>"))
# By a tag that a rendered conversation or the vocabulary has. The first of each is the one that forced calls use.
KNOWN: dict[str, tuple[ToolCallFormat, ...]] = {
    "[TOOL_CALLS]": (
        ToolCallFormat("[TOOL_CALLS]", optional(f"[CALL_ID]{ID}") + optional("[ARGS]"), trigger="[TOOL_CALLS]"),
        json_list("[TOOL_CALLS]"),
    ),
    "<parameter=": (_xml("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", _QWEN_XML),),
    "<tool_call><function=": (_xml("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", _QWEN_XML),),
    "<arg_key>": (_xml("<tool_call>", "\n", "</tool_call>", _GLM),),
    "<tool_call>": GENERIC[:2],
    "<|tool_calls_section_begin|>": (_KIMI,),
    _DEEPSEEK.trigger: (_DEEPSEEK,),
    "<|tool_call_start|>": _LFM,
    "<|tool_list_start|>": _LFM,
    "<|/tool|>": (json_list("<|tool_call|>", "<|/tool_call|>"), json_list("functools"), json_list("")),
    "<|tool_call|>": (json_list("<|tool_call|>"),),
    "<|header_start|>": (python_list(), python_list("<|python_start|>", "<|python_end|>"), _LLAMA[0]),
    "<|start_header_id|>": _LLAMA,
    "<|python_tag|>": _LLAMA,
}


def tools_as_text(tools: Sequence[Mapping[str, Any]], call_format: ToolCallFormat) -> str:
    """For a template that has no place for tools."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    example = call_format.write([{"name": "the function's name", "arguments": {"a parameter": "its value"}}])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, answer in this form:\n{example}\n"
        "Its result comes in the next message. Once you have what you need, answer the user in plain text."
    )
