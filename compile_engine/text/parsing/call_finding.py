"""Finds the calls that no opening tag announced, and those in reasoning.

No grammar holds such a call, so its text waits until it has proved to be one. Otherwise it is passed on unchanged.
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

_REREAD_CHARS = 1 << 15  # what failed attempts may read again, beyond the text's own length. So the work stays linear
_IN_A_WORD = re.compile(r"[\w/-]\w", re.ASCII)
_NOT_IN_A_WORD = r"(?:(?<![A-Za-z0-9_/-])|(?![A-Za-z0-9_]))"  # the same, to spare most letters a closer look
_SENTENCE_END = ".!?\u3002"


class Finding(NamedTuple):
    """A stretch of the text, and the calls that it is, if any."""

    source: str
    calls: Sequence[FoundCall] = ()
    has_tag: bool = False


class CallFinder:
    """Takes one text in pieces, and hands all of it on, in order. What it finds does not depend on the pieces."""

    def __init__(
        self, formats: Sequence[ToolCallFormat], schemas: Mapping[str, Schema], hand_on: Callable[[Finding], None]
    ) -> None:
        self._spellings = [spelling for call_format in formats for spelling in spellings(call_format)]
        self._schemas = schemas
        self._hand_on = hand_on
        self._reader = Reader()
        self._unread: deque[str] = deque()  # pieces that the reader has yet to get
        self._tried: list[str] | None = None  # the text from where a call may begin, while that is being read
        self._before = TextSoFar()  # since the last call
        self._held: list[Finding] = []  # calls with no tag at all, which are examples if text follows them
        self._spare_chars = _REREAD_CHARS
        self._parse = self._read()

    def push(self, text: str, last: bool = False) -> None:
        self._unread.append(text)
        while self._unread:
            piece = self._unread.popleft()
            self._reader.text += piece
            self._reader.ended = last and not self._unread
            if self._tried is not None:
                self._tried.append(piece)
            next(self._parse, None)

    def _initials(self) -> set[str]:
        """The characters at which a call may begin."""
        initials = {character for spelling in self._spellings for character in spelling.initials}
        if not all(spelling.initials for spelling in self._spellings):
            initials |= {name[0] for name in self._schemas}
        return initials

    def _read(self) -> Parse[None]:
        reader = self._reader
        starts = [f"{_NOT_IN_A_WORD}(?:{'|'.join(map(escape, sorted(self._initials())))})"]
        while (yield from reader.until(starts, self._pass_text, trim=True)):
            if finding := (yield from self._read_calls()):
                self._before = TextSoFar()
                self._held.append(finding)
                if finding.has_tag:
                    self._pass_calls()
                continue
            skipped = len(reader.text) - len(reader.text.lstrip()) + 1
            self._pass_text(reader.text[:skipped])
            reader.text = reader.text[skipped:]
        self._pass_calls()

    def _pass_calls(self) -> None:
        for finding in self._held:
            self._hand_on(finding)
        self._held.clear()

    def _pass_text(self, text: str) -> None:
        text = "".join(finding.source for finding in self._held) + text
        self._held.clear()
        self._before.add(text)
        self._spare_chars += len(text)
        self._hand_on(Finding(text))

    def _read_calls(self) -> Parse[Finding | None]:
        """Consumes nothing unless the text begins with calls."""
        reader = self._reader
        gap = reader.text[: len(reader.text) - len(reader.text.lstrip())]
        last = self._before.last or "\n"
        before = last + gap
        if self._before.in_code_block or before.endswith("`"):  # it is quoted
            return None
        initial = reader.text[len(gap)]
        if _IN_A_WORD.match(before[-1] + initial):
            return None
        stands_apart = "\n" in gap or last in "\n" + _SENTENCE_END
        for spelling in self._spellings:
            if self._spare_chars < 0 or (spelling.initials and initial not in spelling.initials):
                continue
            head = yield from self._peek_head(spelling)
            if not head:
                continue
            self._tried = [reader.text]
            finding = yield from self._read_section(spelling, head, stands_apart)
            if finding:
                self._tried = None
                return finding
            self._rewind()
        return None

    def _rewind(self) -> None:
        """Reads what was tried again, in its pieces, since the reader copies all that it holds at each step."""
        assert self._tried
        self._spare_chars -= len(self._consumed())
        self._reader.text, *later = self._tried
        self._reader.ended &= not later
        self._unread.extendleft(reversed(later))
        self._tried = None

    def _peek_head(self, spelling: Spelling) -> Parse[Any]:
        """Returns the match of its head, unless that names no tool of the request."""
        _, head = yield from self._reader.peek(spelling.head)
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
        if spelling.initials and (stands_apart or spelling.is_glued) and (yield from self._only_calls_follow()):
            return Finding(self._consumed(), calls)
        return None

    def _consumed(self) -> str:
        tried = "".join(self._tried or ())
        return tried[: len(tried) - len(self._reader.text)]

    def _only_calls_follow(self) -> Parse[bool]:
        """Whether the text ends here, or goes on with the start of another call."""
        reader = self._reader
        yield from reader.match(f"[;,]?{SPACE}")
        for spelling in self._spellings:
            if (yield from self._peek_head(spelling)):
                return True
        return reader.ended and not reader.text
