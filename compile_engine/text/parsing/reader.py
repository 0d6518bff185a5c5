"""This module reads text that arrives in pieces.

Parsers are generators, which yield when they need more.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], object]

_FENCE = re.compile("```+")


class Malformed(Exception):
    """The text is not what its start suggested."""


@lru_cache(4096)
def _compiled(pattern: str) -> tuple[Any, bool]:
    """Returns the compiled pattern, and whether a match of it may grow with more text."""
    may_grow = bool(re.search(r"(?<!\\)[?*+}]$", pattern))
    return regex.compile(pattern, regex.DOTALL), may_grow


class Reader:
    """A Reader matches patterns at the start of its text.

    What it finds does not depend on how that was split.
    """

    def __init__(self) -> None:
        self.text = ""  # It has arrived, and is not yet consumed.
        self.ended = False

    def peek(self, *patterns: str) -> Parse[Any]:
        """Returns the match of the first pattern that the text begins with, or None.

        It consumes nothing.
        """
        for pattern in patterns:
            compiled, may_grow = _compiled(pattern)
            while not self.ended and (so_far := compiled.fullmatch(self.text, partial=True)):
                if not so_far.partial and not may_grow:
                    break
                yield
            if match := compiled.match(self.text):
                return match
        return None

    def match(self, *patterns: str) -> Parse[Any]:
        """Consumes and returns the match of the first pattern that the text begins with, or returns None."""
        match = yield from self.peek(*patterns)
        if match:
            self.text = self.text[match.end() :]
        return match

    def expect(self, *patterns: str) -> Parse[Any]:
        """Does what `match` does, but raises Malformed if no pattern matches."""
        match = yield from self.match(*patterns)
        if not match:
            raise Malformed
        return match

    def until(self, patterns: Sequence[str], emit: Emit, trim: bool = False) -> Parse[bool]:
        """Emits the text up to any of the patterns, and returns whether one came.

        With `trim`, the white space before the pattern is not consumed.
        """
        compiled, _ = _compiled("|".join(patterns) or "(?!)")
        while True:
            match = compiled.search(self.text, partial=not self.ended and bool(patterns))
            piece = self.text
            if match:
                piece = piece[: match.start()]
                if trim:
                    piece = piece.rstrip()
            if piece:
                self.text = self.text[len(piece) :]
                emit(piece)
            if (match and not match.partial) or self.ended:
                return bool(match)
            yield

    def ends_within(self, *patterns: str) -> bool:
        """Returns whether the text has ended, with nothing left but the start of one of the patterns."""
        rest = self.text.rstrip()
        return self.ended and any(_compiled(pattern)[0].fullmatch(rest, partial=True) for pattern in patterns)

    def leading_space(self) -> str:
        return self.text[: len(self.text) - len(self.text.lstrip())]

    def take_character(self) -> str:
        """Consumes and returns the text through its first character that is not white space."""
        length = len(self.text) - len(self.text.lstrip()) + 1
        taken = self.text[:length]
        self.text = self.text[length:]
        return taken


class TextSoFar:
    """TextSoFar follows the text before a mark, which tells whether the mark is only mentioned."""

    def __init__(self) -> None:
        self._tail = ""
        self.in_code_block = False

    @property
    def last_char(self) -> str:
        return self._tail[-1:]

    def add(self, text: str) -> None:
        text = self._tail + text
        for fence in _FENCE.finditer(text):
            if fence.start() + 3 > len(self._tail):  # A fence counts once, at its third backtick.
                self.in_code_block = not self.in_code_block
        self._tail = text[-3:]
