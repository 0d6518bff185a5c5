"""Reads text that arrives in pieces. Parsers are generators, which yield when they need more of it."""

import json
import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import regex

from compile_engine.text.json_limits import MAX_JSON_DEPTH
from compile_engine.text.parsing.marks import SPACE, escape
from compile_engine.text.parsing.tool_formats import Notation

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], object]

BARE_KEY = r"[^\s<:,{}\[\]\x22\x27][^\n<:,{}]{0,127}"
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_FENCE = re.compile("```+")
_HEX = "[0-9a-fA-F]"
_ESCAPES = (
    rf"\\u[dD][89abAB]{_HEX * 2}\\u[dD][c-fC-F]{_HEX * 2}",
    rf"\\u{_HEX * 4}",
    rf"\\U000{_HEX * 5}",
    rf"\\x{_HEX * 2}",
    r"\\.",
)


class Malformed(Exception):
    """The text is not what its start suggested."""


@lru_cache(4096)
def _compiled(pattern: str) -> tuple[Any, bool]:
    """And whether a match may grow with more text."""
    return regex.compile(pattern, regex.DOTALL), bool(re.search(r"(?<!\\)[?*+}]$", pattern))


class Reader:
    """What it finds does not depend on how the text was split."""

    def __init__(self) -> None:
        self.text = ""  # not yet consumed
        self.ended = False

    def peek(self, *patterns: str) -> Parse[tuple[int, Any]]:
        """The index and the match of the first pattern that the text begins with, or else -1 and None."""
        for index, pattern in enumerate(patterns):
            compiled, may_grow = _compiled(pattern)
            while not self.ended and (so_far := compiled.fullmatch(self.text, partial=True)):
                if not so_far.partial and not may_grow:
                    break
                yield
            if found := compiled.match(self.text):
                return index, found
        return -1, None

    def match(self, *patterns: str) -> Parse[tuple[int, Any]]:
        """`peek`, and consume."""
        index, found = yield from self.peek(*patterns)
        if found:
            self.text = self.text[found.end() :]
        return index, found

    def expect(self, *patterns: str) -> Parse[tuple[int, Any]]:
        index, found = yield from self.match(*patterns)
        if not found:
            raise Malformed
        return index, found

    def ends_within(self, *patterns: str) -> bool:
        """Whether the text has ended, with nothing left but the start of one of the patterns."""
        rest = self.text.rstrip()
        return self.ended and any(_compiled(pattern)[0].fullmatch(rest, partial=True) for pattern in patterns)

    def until(self, patterns: Sequence[str], emit: Emit, trim: bool = False) -> Parse[bool]:
        """Emits text up to any of the patterns, and says if one came. With `trim`, white space before it stays."""
        compiled, _ = _compiled("|".join(patterns) or "(?!)")
        while True:
            found = compiled.search(self.text, partial=not self.ended and bool(patterns))
            piece = self.text[: found.start()] if found else self.text
            piece = piece.rstrip() if trim and found else piece
            if piece:
                self.text = self.text[len(piece) :]
                emit(piece)
            if (found and not found.partial) or self.ended:
                return bool(found)
            yield


class TextSoFar:
    """What the text before a mark says about whether the mark is only mentioned."""

    def __init__(self) -> None:
        self._tail = ""
        self.in_code_block = False

    @property
    def last(self) -> str:
        return self._tail[-1:]

    def add(self, text: str) -> None:
        text = self._tail + text
        # A fence counts once, at its third backtick.
        fences = [fence for fence in _FENCE.finditer(text) if fence.start() + 3 > len(self._tail)]
        self.in_code_block ^= len(fences) % 2 == 1
        self._tail = text[-3:]


def json_string(text: str) -> str:
    """Without its quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(reader: Reader, notation: Notation, emit: Emit, depth: int = 0) -> Parse[None]:
    """One value in JSON, in Python's syntax or between a notation's own quotes. It is emitted as JSON."""
    if depth > MAX_JSON_DEPTH // 2:
        raise Malformed
    yield from reader.match(SPACE)
    index, found = yield from reader.match("'''|\"\"\"") if notation.python else reader.match()
    if not found:
        index, found = yield from reader.expect(_quotes(notation), r"\{", r"\[", _NUMBER, "|".join(_CONSTANTS))
    if index == 0:
        yield from _read_string(reader, found[0], emit)
    elif index == 1:
        yield from read_object(reader, notation, emit, depth + 1)
    elif index == 2:
        emit("[")
        count = 0
        while not (yield from _ends(reader, r"\]", count, emit)):
            yield from read_value(reader, notation, emit, depth + 1)
            count += 1
        emit("]")
    else:
        emit(_CONSTANTS.get(found[0], found[0]))


def read_object(reader: Reader, notation: Notation, emit: Emit, depth: int = 0) -> Parse[None]:
    """After its opening brace."""
    emit("{")
    count = 0
    while not (yield from _ends(reader, r"\}", count, emit)):
        index, found = yield from reader.expect(_quotes(notation), *([BARE_KEY] if notation.quote else []))
        if index == 0:
            yield from _read_string(reader, found[0], emit)
        else:
            emit(f'"{json_string(found[0].rstrip())}"')
        yield from reader.expect(SPACE + ":")
        emit(": ")
        yield from read_value(reader, notation, emit, depth)
        count += 1
    emit("}")


def _quotes(notation: Notation) -> str:
    return "|".join(filter(None, [escape(notation.quote), '"', "'" * notation.python]))


def _ends(reader: Reader, closer: str, count: int, emit: Emit) -> Parse[bool]:
    yield from reader.match(SPACE)
    if (yield from reader.match(closer))[1]:
        return True
    if count:
        yield from reader.expect("," + SPACE)
        emit(", ")
    return False


def _read_string(reader: Reader, quote: str, emit: Emit) -> Parse[None]:
    emit('"')
    ends = [escape(quote), *([r"\\"] if quote[0] in "'\"" else [])]
    while True:
        yield from reader.until(ends, lambda text: emit(json_string(text)))
        index, found = yield from reader.expect(ends[0], *_ESCAPES)
        if index == 0:
            emit('"')
            return
        emit(json_string(_unescaped(found[0])))


def _unescaped(sequence: str) -> str:
    try:
        if len(sequence) == 10:
            sequence = json.dumps(chr(int(sequence[2:], 16)))[1:-1]
        text = json.loads(f'"{sequence}"'.replace("\\x", "\\u00"))
    except ValueError:  # Python keeps the backslash of an escape that it does not know
        return "'" if sequence == "\\'" else sequence
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def whole_value(text: str, notation: Notation) -> str | None:
    """As JSON, if all of the text is one value."""
    reader = Reader()
    pieces = list[str]()
    reader.text = text
    reader.ended = True
    try:
        next(read_value(reader, notation, pieces.append), None)
    except Malformed:
        return None
    return None if reader.text.strip() else "".join(pieces)
