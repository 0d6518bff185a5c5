"""A GBNF grammar as a graph. A reference to a rule is that rule's own node, so a recursive grammar has cycles."""

from collections.abc import Iterable
from dataclasses import dataclass, field

Ranges = tuple[tuple[int, int], ...]  # sorted, disjoint and inclusive


@dataclass(eq=False, repr=False)
class Node:
    items: list["Node"] = field(default_factory=list)


class Sequence(Node):
    """Matches its items in turn."""


class Choice(Node):
    """Matches any one of its items."""


class Rule(Choice):
    """Has a name, by which any node may refer to it."""


@dataclass(eq=False, repr=False, kw_only=True)
class Repeat(Node):
    """Matches its only item several times."""

    least: int
    most: int | None


@dataclass(eq=False, repr=False, kw_only=True)
class Chars(Node):
    """Matches one character, by its code point."""

    ranges: Ranges


@dataclass(eq=False, repr=False, kw_only=True)
class Tokens(Node):
    """Matches one whole token, by its id."""

    ranges: Ranges
    is_negated: bool


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorts ranges, joins those that touch, and drops those that run backwards."""
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if first > last:
            continue
        if result and first <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(last, result[-1][1]))
        else:
            result.append((first, last))
    return tuple(result)


def complement(ranges: Ranges, size: int) -> Ranges:
    """Returns the numbers below `size` that are in none of the ranges."""
    firsts = [0, *(last + 1 for _, last in ranges)]
    ends = [*(first for first, _ in ranges), size]
    return merged((first, min(end, size) - 1) for first, end in zip(firsts, ends, strict=True))


def postorder(root: Node) -> list[Node]:
    """Lists each node after its items, except where a cycle leads back. It does not recurse, so any depth is safe."""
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
