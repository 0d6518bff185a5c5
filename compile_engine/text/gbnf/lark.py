"""This module writes a GBNF grammar in llguidance's Lark, with one rule or terminal for each node."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.gbnf.lexemes import choose_lexemes
from compile_engine.text.gbnf.nodes import (
    Chars,
    Choice,
    Node,
    Ranges,
    Repeat,
    Tokens,
    complement,
    merged,
    postorder,
)
from compile_engine.text.gbnf.reader import read_gbnf
from compile_engine.text.gbnf.rewrites import simplify

_NO_TEXT = r"/[^\s\S]/"


class Translation(NamedTuple):
    lark: str
    named_tokens: Ranges  # As in llama.cpp, these count as text nowhere in the grammar.


def gbnf_to_lark(
    text: str, tokenize: Callable[[str], list[int]], vocab_size: int, end_tokens: Iterable[int]
) -> Translation:
    """Translates a grammar. No negated token in it matches an end token.

    `tokenize` gives the ids of a text that may spell special tokens.
    """
    root = read_gbnf(text, tokenize)
    simplify(root)
    token_nodes = [node for node in postorder(root) if isinstance(node, Tokens)]
    named_tokens = merged(part for node in token_nodes for part in node.ranges)
    if named_tokens:
        _, highest = named_tokens[-1]
        if highest >= vocab_size:
            raise RequestError(f"The grammar names the token {highest}, and the model has only {vocab_size}.")
    token_rules = _token_rules(token_nodes, vocab_size, end_tokens)
    lark = _Writer(choose_lexemes(root), token_rules).write(root)
    return Translation(lark, named_tokens)


def _token_rules(nodes: list[Tokens], vocab_size: int, end_tokens: Iterable[int]) -> dict[Node, str]:
    """Writes each node as a choice of sets that do not overlap, since llguidance follows only one set for a token."""
    end_ranges = [(token, token) for token in end_tokens]
    allowed: dict[Node, Ranges] = {}
    for node in nodes:
        if node.is_negated:
            allowed[node] = complement(merged([*node.ranges, *end_ranges]), vocab_size)
        else:
            allowed[node] = node.ranges
    distinct = list(dict.fromkeys(allowed.values()))
    cuts: set[int] = set()
    for ranges in distinct:
        for first, last in ranges:
            cuts.update((first, last + 1))
    # Between two cuts, the same sets hold every token.
    spans_by_holders: dict[tuple[Ranges, ...], list[str]] = defaultdict(list)
    for first, end in pairwise(sorted(cuts)):
        holders = tuple(ranges for ranges in distinct if _holds(ranges, first))
        spans_by_holders[holders].append(f"{first}-{end - 1}")
    choices: dict[Ranges, list[str]] = defaultdict(list)
    for holders, spans in spans_by_holders.items():
        for ranges in holders:
            choices[ranges].append(f"<[{','.join(spans)}]>")
    return {node: " | ".join(choices[ranges]) or _NO_TEXT for node, ranges in allowed.items()}


def _holds(ranges: Ranges, number: int) -> bool:
    before = bisect_right(ranges, number, key=lambda part: part[0])
    return before > 0 and number <= ranges[before - 1][1]


class _Writer:
    def __init__(self, lexemes: set[Node], token_rules: dict[Node, str]) -> None:
        self._lexemes = lexemes
        self._token_rules = token_rules
        self._names: dict[tuple[Node, bool], str] = {}
        self._pending: list[tuple[Node, bool]] = []

    def write(self, root: Node) -> str:
        lines = [f"start: {self._name(root, in_lexeme=False)}"]
        while self._pending:
            key = self._pending.pop()
            lines.append(f"{self._names[key]}: {self._body(*key)}")
        return "\n".join(lines)

    def _name(self, node: Node, in_lexeme: bool) -> str:
        """Returns a node's name.

        It has two if it was split at one place, and lies inside a lexeme at another.
        """
        is_terminal = in_lexeme or node in self._lexemes
        key = (node, is_terminal)
        if key not in self._names:
            prefix = "T" if is_terminal else "r"
            self._names[key] = f"{prefix}{len(self._names)}"
            self._pending.append(key)
        return self._names[key]

    def _body(self, node: Node, is_terminal: bool) -> str:
        if isinstance(node, Tokens):
            return self._token_rules[node]
        if isinstance(node, Chars):
            spans = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in node.ranges)
            return f"/[{spans}]/" if spans else _NO_TEXT
        names = [self._name(item, is_terminal) for item in node.items]
        if isinstance(node, Repeat):
            max_count = "" if node.max_count is None else node.max_count
            return f"{names[0]}{{{node.min_count},{max_count}}}"
        if isinstance(node, Choice):
            return " | ".join(names)
        return " ".join(names) or '""'
