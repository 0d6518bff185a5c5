"""This module holds a GBNF grammar as a graph.

A reference to a rule is that rule's own node, so a recursive grammar has cycles.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

Ranges = tuple[tuple[int, int], ...]  # They are sorted, disjoint and inclusive.


@dataclass(eq=False, repr=False)
class Node:
    items: list["Node"] = field(default_factory=list)


class Sequence(Node):
    """A Sequence matches its items in turn."""


class Choice(Node):
    """A Choice matches any one of its items."""


class Rule(Choice):
    """A Rule has a name, by which any node may refer to it."""


@dataclass(eq=False, repr=False, kw_only=True)
class Repeat(Node):
    """A Repeat matches its only item several times."""

    min_count: int
    max_count: int | None


@dataclass(eq=False, repr=False, kw_only=True)
class Chars(Node):
    """A Chars node matches one character, by its code point."""

    ranges: Ranges


@dataclass(eq=False, repr=False, kw_only=True)
class Tokens(Node):
    """A Tokens node matches one whole token, by its id."""

    ranges: Ranges
    is_negated: bool


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorts ranges, joins those that touch, and drops those that run backwards."""
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if first > last:
            continue
        if result and first <= result[-1][1] + 1:
            previous_first, previous_last = result[-1]
            result[-1] = (previous_first, max(last, previous_last))
        else:
            result.append((first, last))
    return tuple(result)


def complement(ranges: Ranges, size: int) -> Ranges:
    """Returns the numbers below `size` that are in none of the ranges."""
    gaps = []
    gap_start = 0
    for first, last in ranges:
        gaps.append((gap_start, min(first, size) - 1))
        gap_start = last + 1
    gaps.append((gap_start, size - 1))
    return merged(gaps)


def postorder(root: Node) -> list[Node]:
    """Lists each node after its items, except where a cycle leads back.

    It does not recurse, so any depth is safe.
    """
    order = []
    seen = {root}
    path = [(root, iter(root.items))]
    while path:
        node, items = path[-1]
        item = next((item for item in items if item not in seen), None)
        if item is None:
            order.append(node)
            path.pop()
        else:
            seen.add(item)
            path.append((item, iter(item.items)))
    return order
