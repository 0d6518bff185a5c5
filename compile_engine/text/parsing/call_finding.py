"""This module finds the calls that no opening tag announced, and those in reasoning.

No grammar holds such a call, so its text waits until it has proved to be one. Other text is passed
on unchanged.
"""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from compile_engine.text.parsing.call_spellings import FoundCall, Spelling, spellings
from compile_engine.text.parsing.marks import SPACE, escape
from compile_engine.text.parsing.reader import Malformed, Parse, Reader, TextSoFar
from compile_engine.text.parsing.schemas import Schema
from compile_engine.text.parsing.tool_formats import ToolCallFormat

# Failed attempts may read this much again, beyond the text's own length. So the work stays linear.
_REREAD_CHARS = 1 << 15
_IN_A_WORD = re.compile(r"[\w/-]\w", re.ASCII)
# This is the opposite test as a look-around, which spares most letters a closer look.
_NOT_IN_A_WORD = r"(?:(?<![A-Za-z0-9_/-])|(?![A-Za-z0-9_]))"
_SENTENCE_ENDS = "\n.!?\u3002"


class Finding(NamedTuple):
    """A Finding is a stretch of the text, with the calls that it spells, if any."""

    source: str
    calls: Sequence[FoundCall] = ()
    has_tag: bool = False


class CallFinder:
    """A CallFinder takes one text in pieces, and hands all of it on, in order, as findings.

    What it finds does not depend on the pieces.
    """

    def __init__(
        self,
        formats: Sequence[ToolCallFormat],
        schemas: Mapping[str, Schema],
        hand_on: Callable[[Finding], None],
    ) -> None:
        self._spellings = [spelling for call_format in formats for spelling in spellings(call_format)]
        self._schemas = schemas
        self._hand_on = hand_on
        self._reader = Reader()
        self._unread: deque[str] = deque()  # The reader has yet to get these pieces.
        # While a possible call is read, these are its pieces.
        self._attempt: list[str] | None = None
        self._text_since_call = TextSoFar()
        # These calls have no tag, and are examples if text follows them.
        self._held: list[Finding] = []
        self._reread_chars_left = _REREAD_CHARS
        self._parse = self._read()

    def push(self, text: str, last: bool = False) -> None:
        self._unread.append(text)
        while self._unread:
            piece = self._unread.popleft()
            self._reader.text += piece
            self._reader.ended = last and not self._unread
            if self._attempt is not None:
                self._attempt.append(piece)
            next(self._parse, None)

    def _start_pattern(self) -> str:
        """Returns a pattern for the characters at which a call may begin."""
        initials = {character for spelling in self._spellings for character in spelling.initials}
        if not all(spelling.initials for spelling in self._spellings):
            initials |= {name[0] for name in self._schemas}
        any_initial = "|".join(map(escape, sorted(initials)))
        return f"{_NOT_IN_A_WORD}(?:{any_initial})"

    def _read(self) -> Parse[None]:
        reader = self._reader
        starts = [self._start_pattern()]
        while (yield from reader.until(starts, self._pass_text, trim=True)):
            finding = yield from self._read_calls()
            if not finding:
                self._pass_text(reader.take_character())
                continue
            self._text_since_call = TextSoFar()
            self._held.append(finding)
            if finding.has_tag:
                self._pass_calls()
        self._pass_calls()

    def _pass_calls(self) -> None:
        for finding in self._held:
            self._hand_on(finding)
        self._held.clear()

    def _pass_text(self, text: str) -> None:
        if self._held:  # Those calls were only examples.
            text = "".join(finding.source for finding in self._held) + text
            self._held.clear()
        self._text_since_call.add(text)
        self._reread_chars_left += len(text)
        self._hand_on(Finding(text))

    def _read_calls(self) -> Parse[Finding | None]:
        """Reads the calls that the text begins with. If there are none, it consumes nothing."""
        gap = self._reader.leading_space()
        last_char = self._text_since_call.last_char or "\n"
        previous_char = (last_char + gap)[-1]
        if self._text_since_call.in_code_block or previous_char == "`":  # It is quoted.
            return None
        initial = self._reader.text[len(gap)]
        if _IN_A_WORD.match(previous_char + initial):
            return None
        stands_apart = "\n" in gap or last_char in _SENTENCE_ENDS
        for spelling in self._spellings:
            if self._reread_chars_left < 0 or (spelling.initials and initial not in spelling.initials):
                continue
            head = yield from self._peek_head(spelling)
            if not head:
                continue
            self._attempt = [self._reader.text]
            finding = yield from self._read_section(spelling, head, stands_apart)
            if finding:
                self._attempt = None
                return finding
            self._rewind()
        return None

    def _rewind(self) -> None:
        """Gives a failed attempt's text back, in pieces, since the reader copies all that it holds at each step."""
        assert self._attempt
        self._reread_chars_left -= len(self._consumed())
        self._reader.text, *later_pieces = self._attempt
        if later_pieces:
            self._reader.ended = False
        self._unread.extendleft(reversed(later_pieces))
        self._attempt = None

    def _peek_head(self, spelling: Spelling) -> Parse[Any]:
        """Returns the match of a spelling's head, or None if that names no tool of the request."""
        head = yield from self._reader.peek(spelling.head)
        if head and head["name"] is not None and head["name"] not in self._schemas:
            return None
        return head

    def _read_section(self, spelling: Spelling, head: Any, stands_apart: bool) -> Parse[Finding | None]:
        try:
            calls = yield from spelling.read(self._reader, head, self._schemas)
        except Malformed:
            return None
        yield from self._reader.match(SPACE)
        source = self._consumed()
        if any(tag in source for tag in spelling.tags):
            return Finding(source, calls, has_tag=True)
        # With no tag at all, only its place tells a call from an example.
        may_be_a_call = spelling.initials and (stands_apart or spelling.is_glued)
        if may_be_a_call and (yield from self._only_calls_follow()):
            return Finding(self._consumed(), calls)
        return None

    def _consumed(self) -> str:
        """Returns the text that the current attempt has consumed."""
        attempt = "".join(self._attempt or ())
        return attempt[: len(attempt) - len(self._reader.text)]

    def _only_calls_follow(self) -> Parse[bool]:
        """Returns whether the text ends here, or goes on with the start of another call."""
        reader = self._reader
        yield from reader.match(f"[;,]?{SPACE}")
        for spelling in self._spellings:
            if (yield from self._peek_head(spelling)):
                return True
        return reader.ended and not reader.text
