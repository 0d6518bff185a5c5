"""How a model lays out its reply: the marks of its reasoning and its answer, and its tool call formats."""

import secrets
import string
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from compile_engine.text.parsing.marks import pattern
from compile_engine.text.parsing.tool_formats import GENERIC, HARMONY, ToolCallFormat


class ReasoningMarks(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningMarks | None = None
    header: str = ""  # what an answer begins with
    header_variants: str = ""  # a pattern for all the ways in which a model writes it
    other_headers: str = ""  # a pattern for those of any message that is neither reasoning nor a call
    separators: tuple[str, ...] = ()  # between two messages of one reply
    calls: tuple[ToolCallFormat, ...] = GENERIC  # those that a grammar holds once they have opened
    num_own: int = 1  # the first so many are the model's own, which forced calls use
    possible_calls: tuple[ToolCallFormat, ...] = ()  # others that the checkpoint has the tags of, which are read too
    is_readable: bool = True  # False if the template writes calls in a way that no ToolCallFormat describes
    short_ids: bool = False

    @cached_property
    def answer_header(self) -> str:
        return self.header_variants or pattern(self.header.strip()) + "\n" * self.header.endswith("\n")

    @cached_property
    def headers(self) -> list[str]:
        return list(filter(None, [self.other_headers or self.answer_header]))

    @cached_property
    def separator_patterns(self) -> list[str]:
        return [pattern(mark.strip()) for mark in sorted(self.separators, key=len, reverse=True)]

    @property
    def text_marks(self) -> list[str]:
        """Those that any reply may have. The others come only with tools."""
        framing = [mark for call in self.calls if self.other_headers for mark in call.marks]
        return [*(self.reasoning or ()), self.header, *self.separators, *framing]

    @cached_property
    def marks(self) -> list[str]:
        return [*self.text_marks, *(mark for call in (*self.calls, *self.possible_calls) for mark in call.marks)]

    def new_id(self) -> str:
        """Mistral's templates insist on nine letters and digits."""
        prefix, length = ("", 9) if self.short_ids else ("call_", 24)
        return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


# Its templates show only some of the headers that its models write.
HARMONY_REPLY = ReplyFormat(
    ReasoningMarks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    header="<|channel|>final<|message|>",
    header_variants=r"<\|channel\|>final(?: ?<\|constrain\|>(?:json|JSON)| json)?<\|message\|>",
    other_headers=r"(?:to=[^\s<]{1,140})?<\|channel\|>[^<]{1,160}(?:<\|constrain\|>[^<]{0,40})?<\|message\|>",
    separators=("<|end|>", "<|call|>", "<|start|>assistant"),
    calls=HARMONY,
    num_own=2,
)
