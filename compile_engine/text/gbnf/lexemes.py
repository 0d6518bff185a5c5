"""This module chooses the parts of a grammar that llguidance's lexer may match whole.

GBNF has no lexer, so the exact translation makes each character a lexeme. That is slow, because the
parser then runs for each character of each token in the vocabulary. But llguidance's lexer is
greedy and never goes back: as long as any lexeme can go on, none ends. In `text "."`, a lexeme for
`text ::= [^\\n]+` would swallow the period.

So each part without recursion begins as one lexeme. An automaton, which accepts at least what the
grammar does, shows where one lexeme can go on with a byte that could also begin the next. That
lexeme is split into its items, and the search is repeated until it finds nothing.
"""

import sys
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.gbnf.nodes import (
    Chars,
    Choice,
    Node,
    Ranges,
    Repeat,
    Tokens,
    complement,
    postorder,
)
from compile_engine.text.step_budget import StepBudget, TooManyStepsError

# The whole search may take this many steps, or about a second. Past that, each character is a
# lexeme.
_MAX_STEPS = 600_000


class _Edge(NamedTuple):
    """An edge reads one character or one token."""

    label: Chars | Tokens
    target: int
    lexeme: Node | None


def choose_lexemes(root: Node) -> set[Node]:
    """Returns the nodes that may be lexemes.

    The items of such a node have no recursion and no tokens either.
    """
    nodes = postorder(root)
    regular: set[Node] = set()
    for node in nodes:
        if not isinstance(node, Tokens) and regular.issuperset(node.items):
            regular.add(node)
    if root in regular:
        return regular
    budget = StepBudget(_MAX_STEPS)
    lexemes = regular.copy()
    try:
        while too_greedy := _Automaton(root, regular, lexemes, budget).too_greedy():
            lexemes -= too_greedy
    except TooManyStepsError:
        if any(isinstance(node, Tokens) and node.is_negated for node in nodes):
            raise RequestError("The grammar is too large to have a negated token, such as !<think>.") from None
        return {node for node in regular if isinstance(node, Chars)}
    return lexemes


class _Automaton:
    """An _Automaton is a grammar in Thompson's construction.

    It ignores the counts of repetitions, and from where a recursive rule was entered.
    """

    def __init__(self, root: Node, regular: set[Node], lexemes: set[Node], budget: StepBudget) -> None:
        self._budget = budget
        self._jumps: list[list[int]] = []  # Each state reaches these others without reading.
        self._edges: dict[int, list[_Edge]] = defaultdict(list)
        self._lexeme_ends: set[int] = set()
        self._start = self._new_state()
        self._successors: dict[int, tuple[set[_Edge], set[_Edge]]] = {}
        # A node that is not regular is built once. This has its entry and end states.
        shared: dict[Node, tuple[int, int]] = {}
        # Each entry has a node, the two states that it is to connect, and its lexeme.
        pending: list[tuple[Node, int, int, Node | None]] = [(root, self._start, self._new_state(), None)]
        while pending:
            budget.spend(2)
            node, source, target, lexeme = pending.pop()
            is_built = node in shared
            if is_built:
                entry, end = shared[node]
            else:
                entry = self._new_state()
                end = self._new_state()
            self._jumps[source].append(entry)
            self._jumps[end].append(target)
            if node not in regular:
                shared[node] = (entry, end)
            if lexeme is None and (node in lexemes or isinstance(node, Tokens)):
                lexeme = node
                self._lexeme_ends.add(end)
            if not is_built:
                for item, item_source, item_target in self._connect(node, entry, end, lexeme):
                    pending.append((item, item_source, item_target, lexeme))

    def _new_state(self) -> int:
        self._jumps.append([])
        return len(self._jumps) - 1

    def _connect(
        self,
        node: Node,
        entry: int,
        end: int,
        lexeme: Node | None,
    ) -> list[tuple[Node, int, int]]:
        """Adds the node's own transitions.

        Returns its items, with the two states that each is to connect.
        """
        if isinstance(node, Chars | Tokens):
            self._edges[entry].append(_Edge(node, end, lexeme))
            return []
        if isinstance(node, Choice):
            return [(item, entry, end) for item in node.items]
        states = [self._new_state() for _ in range(len(node.items) + 1)]
        self._jumps[entry].append(states[0])
        self._jumps[states[-1]].append(end)
        if isinstance(node, Repeat) and node.min_count == 0:
            self._jumps[entry].append(end)
        if isinstance(node, Repeat) and node.max_count != 1:
            self._jumps[states[-1]].append(states[0])
        return list(zip(node.items, states, states[1:], strict=False))

    def too_greedy(self) -> set[Node]:
        """Returns the lexemes that go on where one may end.

        It visits each set of states that some text leads to.
        """
        greedy_lexemes: set[Node] = set()
        pending = [frozenset([self._start])]
        seen = set(pending)
        while pending:
            inside: set[_Edge] = set()
            beyond: set[_Edge] = set()
            for state in pending.pop():
                same_lexeme, next_lexeme = self._next_edges(state)
                self._budget.spend(1 + len(same_lexeme) + len(next_lexeme))
                inside |= same_lexeme
                beyond |= next_lexeme
            _check_negated_tokens(beyond)
            next_lexeme_bytes = 0
            for edge in beyond:
                next_lexeme_bytes |= _first_bytes(edge.label)
            clashing = {edge for edge in inside if _first_bytes(edge.label) & next_lexeme_bytes}
            greedy_lexemes.update(edge.lexeme for edge in clashing if edge.lexeme)
            unseen = self._targets((inside - clashing) | beyond) - seen
            seen |= unseen
            pending += unseen
        return greedy_lexemes

    def _next_edges(self, state: int) -> tuple[set[_Edge], set[_Edge]]:
        """Returns the edges that go on in the lexeme that led to this state, and those that begin another one."""
        if state not in self._successors:
            inside: set[_Edge] = set()
            beyond: set[_Edge] = set()
            pending = [(state, state == self._start)]
            seen = set(pending)
            while pending:
                current, has_ended = pending.pop()
                has_ended = has_ended or current in self._lexeme_ends
                edges = beyond if has_ended else inside
                edges.update(self._edges.get(current, ()))
                unseen = {(target, has_ended) for target in self._jumps[current]} - seen
                seen |= unseen
                pending += unseen
            self._budget.spend(len(seen))
            self._successors[state] = (inside, beyond)
        return self._successors[state]

    def _targets(self, edges: set[_Edge]) -> set[frozenset[int]]:
        """Returns each set of states that one character or one token leads to along these edges."""
        by_label: dict[Chars | Tokens, list[int]] = defaultdict(list)
        for edge in edges:
            by_label[edge.label].append(edge.target)
        # At each symbol, these labels begin or cease to hold.
        changes: dict[int, set[Chars | Tokens]] = defaultdict(set)
        for label in by_label:
            for first, last in _symbols(label):
                changes[first].add(label)
                changes[last + 1].add(label)
        result = set()
        holding: set[Chars | Tokens] = set()
        for symbol in sorted(changes):
            holding ^= changes[symbol]
            states = frozenset(target for label in holding for target in by_label[label])
            self._budget.spend(1 + len(states) // 8)
            result.add(states)
        return result


def _symbols(label: Chars | Tokens) -> Ranges:
    """Puts characters and tokens on one scale, where a token's id is negative."""
    if isinstance(label, Chars):
        return label.ranges
    ranges = complement(label.ranges, sys.maxsize) if label.is_negated else label.ranges
    return tuple((~last, ~first) for first, last in ranges)


def _check_negated_tokens(edges: set[_Edge]) -> None:
    # Where a token fits a rule for tokens, llguidance no longer reads it as text. That would lose
    # sentences.
    has_negation = any(isinstance(edge.label, Tokens) and edge.label.is_negated for edge in edges)
    if has_negation and any(isinstance(edge.label, Chars) for edge in edges):
        raise RequestError(
            "The grammar allows both text and a negated token, such as !<think>, at one place. That is not supported: "
            "end a repetition of negated tokens with a token."
        )


def _first_bytes(label: Chars | Tokens) -> int:
    if isinstance(label, Tokens):
        return 0
    return _first_bytes_of(label.ranges)


@cache
def _first_bytes_of(ranges: Ranges) -> int:
    """Returns a bit for each byte that may begin one of these characters in UTF-8, which the lexer reads."""
    bits = 0
    for first, last in ranges:
        lowest_byte = chr(first).encode()[0]
        highest_byte = chr(last).encode()[0]
        bits |= (1 << (highest_byte + 1)) - (1 << lowest_byte)
    return bits
