"""This module describes how a model lays out its reply: its reasoning, its answer and its tool calls."""

import secrets
import string
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compile_engine.text.parsing.known_formats import GENERIC, HARMONY
from compile_engine.text.parsing.marks import pattern
from compile_engine.text.parsing.tool_formats import ToolCallFormat

_ID_CHARS = string.ascii_letters + string.digits


class ReasoningMarks(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningMarks | None = None
    header: str = ""  # An answer begins with this mark.
    header_variants: str = ""  # This pattern has all the ways in which a model writes the header.
    other_headers: str = ""  # This pattern has the header of any message but reasoning and calls.
    separators: tuple[str, ...] = ()  # These stand between two messages of one reply.
    calls: tuple[ToolCallFormat, ...] = GENERIC  # A grammar holds these once they have opened.
    num_native: int = 1  # The first so many of `calls` are the model's own, which forced calls use.
    # The checkpoint has their tags, so they are read too.
    possible_calls: tuple[ToolCallFormat, ...] = ()
    is_readable: bool = True  # It is False if no ToolCallFormat describes the template's calls.
    short_ids: bool = False  # Mistral's templates insist on ids of nine letters and digits.

    @cached_property
    def answer_header(self) -> str:
        """Returns the pattern of an answer's header, or "" if answers have none."""
        if self.header_variants:
            return self.header_variants
        line_end = "\n" if self.header.endswith("\n") else ""
        return pattern(self.header.strip()) + line_end

    @cached_property
    def headers(self) -> list[str]:
        """Returns the patterns for the header of any message with text."""
        header = self.other_headers or self.answer_header
        return [header] if header else []

    @cached_property
    def separator_patterns(self) -> list[str]:
        return [pattern(mark.strip()) for mark in sorted(self.separators, key=len, reverse=True)]

    @cached_property
    def text_marks(self) -> list[str]:
        """Returns the marks that any reply may have. The others come only with tools."""
        marks = [*(self.reasoning or ()), self.header, *self.separators]
        if self.other_headers:  # Then the marks of calls frame other messages too.
            for call_format in self.calls:
                marks += call_format.marks
        return marks

    @cached_property
    def marks(self) -> list[str]:
        marks = list(self.text_marks)
        for call_format in (*self.calls, *self.possible_calls):
            marks += call_format.marks
        return marks

    def new_id(self) -> str:
        if self.short_ids:
            return _random_id(9)
        return "call_" + _random_id(24)


def _random_id(length: int) -> str:
    return "".join(secrets.choice(_ID_CHARS) for _ in range(length))


# Harmony's templates show only some of the headers that its models write.
HARMONY_REPLY = ReplyFormat(
    reasoning=ReasoningMarks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    header="<|channel|>final<|message|>",
    header_variants=r"<\|channel\|>final(?: ?<\|constrain\|>(?:json|JSON)| json)?<\|message\|>",
    other_headers=r"(?:to=[^\s<]{1,140})?<\|channel\|>[^<]{1,160}(?:<\|constrain\|>[^<]{0,40})?<\|message\|>",
    separators=("<|end|>", "<|call|>", "<|start|>assistant"),
    calls=HARMONY,
    num_native=2,
)
