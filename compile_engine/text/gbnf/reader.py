"""This module reads GBNF by the rules of llama.cpp's parser.

It also takes what llama.cpp refuses only because its own matcher cannot follow it: left recursion
and large counts.
"""

import re
import reprlib
from collections.abc import Callable
from typing import NoReturn

from compile_engine.errors import RequestError
from compile_engine.text.gbnf.nodes import (
    Chars,
    Choice,
    Node,
    Ranges,
    Repeat,
    Rule,
    Sequence,
    Tokens,
    complement,
    merged,
)

MAX_GROUP_DEPTH = 256  # llama.cpp has the same limit.
MAX_COUNT = 1_000_000_000  # llguidance keeps a repetition's count in 32 bits.
_CODE_POINTS = 0x110000
_SURROGATES = (0xD800, 0xDFFF)  # No text has them.

_BLANKS = re.compile(r"(?:[ \t]++|#[^\r\n]*+)*+")
_BLANKS_AND_LINE_ENDS = re.compile(r"(?:[ \t\r\n]++|#[^\r\n]*+)*+")
_NAME = re.compile(r"[\w-]++")
_FIRST_RULE = re.compile(rf"{_BLANKS_AND_LINE_ENDS.pattern}{_NAME.pattern}[ \t]*+::=")
_NUMBER = re.compile(r"[0-9]++")
_HEX_ESCAPE = re.compile(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}")
_TOKEN_TEXT = re.compile(r"<[^>]*+>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(text: str) -> bool:
    """Returns whether the text begins with a rule of GBNF. No grammar in Lark does."""
    return _FIRST_RULE.match(text) is not None


def read_gbnf(text: str, tokenize: Callable[[str], list[int]]) -> Node:
    """Returns the rule `root`. `tokenize` gives the ids of a text that may spell special tokens."""
    return _Reader(text, tokenize).grammar()


class _Reader:
    def __init__(self, text: str, tokenize: Callable[[str], list[int]]) -> None:
        self._text = text
        self._tokenize = tokenize
        self._position = 0
        self._group_depth = 0  # Inside a group, a line end does not end the rule.
        self._rules: dict[str, Rule] = {}  # A rule that is not yet defined has no items.
        self._classes: dict[tuple[Ranges, bool], Chars] = {}

    def grammar(self) -> Node:
        self._match(_BLANKS_AND_LINE_ENDS)
        while self._peek():
            rule = self._rule(self._expect_match(_NAME, "a rule's name"))
            self._match(_BLANKS)
            self._expect("::=")
            rule.items = self._alternatives()  # A second definition replaces the first.
            if self._peek() not in ("", "\r", "\n"):
                self._fail("the end of the line")
            self._match(_BLANKS_AND_LINE_ENDS)
        root = self._rule("root")
        for name, rule in self._rules.items():
            if not rule.items:
                raise RequestError(f"The grammar does not define the rule {reprlib.repr(name)}.")
        return root

    def _rule(self, name: str) -> Rule:
        return self._rules.setdefault(name, Rule())

    def _alternatives(self) -> list[Node]:
        alternatives: list[Node] = []
        while not alternatives or self._take("|"):
            self._match(_BLANKS_AND_LINE_ENDS)
            items = []
            while item := self._item():
                items.append(self._with_repetitions(item))
            alternatives.append(items[0] if len(items) == 1 else Sequence(items))
        return alternatives

    def _item(self) -> Node | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._class()
        if self._take("."):
            return self._chars((), is_negated=True)
        if self._peek() in ("<", "!"):
            return self._tokens()
        if name := self._match(_NAME):
            return self._rule(name)
        if self._take("("):
            return self._group()
        return None

    def _group(self) -> Node:
        self._group_depth += 1
        if self._group_depth > MAX_GROUP_DEPTH:
            raise RequestError(f"The grammar's groups are nested more than {MAX_GROUP_DEPTH} deep.")
        alternatives = self._alternatives()
        self._expect(")")
        self._group_depth -= 1
        return alternatives[0] if len(alternatives) == 1 else Choice(alternatives)

    def _with_repetitions(self, item: Node) -> Node:
        while True:
            self._match(_BLANKS_AND_LINE_ENDS if self._group_depth else _BLANKS)
            operator = self._peek()
            if operator in _OPERATORS:
                self._position += 1
                min_count, max_count = _OPERATORS[operator]
            elif self._take("{"):
                min_count, max_count = self._counts()
            else:
                return item
            item = Repeat([item], min_count=min_count, max_count=max_count)
            if max_count == 0:  # llguidance refuses this count.
                item = Sequence()

    def _counts(self) -> tuple[int, int | None]:
        self._match(_BLANKS_AND_LINE_ENDS)
        min_count = self._number()
        max_count: int | None = min_count
        self._match(_BLANKS_AND_LINE_ENDS)
        if self._take(","):
            self._match(_BLANKS_AND_LINE_ENDS)
            max_count = None if self._peek() == "}" else self._number()
            self._match(_BLANKS_AND_LINE_ENDS)
        if max_count is not None and max_count < min_count:
            self._fail(f"an upper bound of at least {min_count}")
        self._expect("}")
        return min_count, max_count

    def _number(self) -> int:
        digits = self._expect_match(_NUMBER, "a number").lstrip("0") or "0"
        if len(digits) > len(str(MAX_COUNT)) or int(digits) > MAX_COUNT:
            self._fail(f"a number of at most {MAX_COUNT}")
        return int(digits)

    def _literal(self) -> Node:
        items: list[Node] = []
        while not self._take('"'):
            code = self._code_point()
            items.append(self._chars(((code, code),), is_negated=False))
        return Sequence(items)

    def _class(self) -> Node:
        is_negated = self._take("^")
        ranges = []
        while not self._take("]"):
            first = self._code_point()
            last = first
            if self._peek(2) != "-]" and self._take("-"):
                last = self._code_point()
            ranges.append((first, last))
        if not ranges:  # llama.cpp skips [] and [^].
            return Sequence()
        return self._chars(merged(ranges), is_negated)

    def _chars(self, ranges: Ranges, is_negated: bool) -> Chars:
        key = (ranges, is_negated)
        if key not in self._classes:
            excluded = ranges if is_negated else complement(ranges, _CODE_POINTS)
            self._classes[key] = Chars(ranges=complement(merged([*excluded, _SURROGATES]), _CODE_POINTS))
        return self._classes[key]

    def _code_point(self) -> int:
        if not self._take("\\"):
            char = self._peek()
            if not char:
                self._fail("the end of a string or of a class")
        elif digits := self._match(_HEX_ESCAPE):
            return int(digits[1:], 16)
        elif self._peek() in _ESCAPES:
            char = _ESCAPES[self._peek()]
        else:
            self._fail("a known escape")
        self._position += 1
        return ord(char)

    def _tokens(self) -> Node:
        is_negated = self._take("!")
        if not self._take("<["):
            text = self._expect_match(_TOKEN_TEXT, "a token, as in <think> or <[1000]>")
            token_ids = self._tokenize(text)
            if len(token_ids) != 1:
                raise RequestError(f"The grammar names {reprlib.repr(text)}, which is not one token of this model.")
            return Tokens(ranges=((token_ids[0], token_ids[0]),), is_negated=is_negated)
        ranges: list[tuple[int, int]] = []
        while not ranges or self._take(","):
            first = self._number()
            last = self._number() if self._take("-") else first
            if last < first:
                self._fail(f"a token id of at least {first}")
            ranges.append((first, last))
        self._expect("]>")
        return Tokens(ranges=merged(ranges), is_negated=is_negated)

    def _peek(self, length: int = 1) -> str:
        return self._text[self._position : self._position + length]

    def _take(self, expected: str) -> bool:
        is_next = self._text.startswith(expected, self._position)
        if is_next:
            self._position += len(expected)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> str:
        """Takes and returns what the pattern matches here, which is empty if it does not match."""
        match = pattern.match(self._text, self._position)
        if match is None:
            return ""
        self._position = match.end()
        return match[0]

    def _expect_match(self, pattern: re.Pattern[str], description: str) -> str:
        text = self._match(pattern)
        if not text:
            self._fail(description)
        return text

    def _expect(self, expected: str) -> None:
        if not self._take(expected):
            self._fail(repr(expected))

    def _fail(self, expected: str) -> NoReturn:
        line = len(re.findall(r"\r\n?|\n", self._text[: self._position])) + 1
        place = f"before {self._peek(20)!r}" if self._peek() else "at its end"
        raise RequestError(f"The grammar is not valid GBNF: expected {expected} in line {line}, {place}.")
