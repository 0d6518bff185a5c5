"""This module lays a piece of a graph out in rows, for an SVG.

Graphviz would do it better, but it is not a Python package.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from compile_engine.passes.graph.history import Line

# All lengths are in pixels.
BOX_WIDTH = 168
BOX_HEIGHT = 30
_ROW_HEIGHT = 44
_GAP = 10
_MARGIN = 8
_SWEEPS = 6  # each goes up through the rows and down again


class Box(NamedTuple):
    line: Line
    x: float  # of the middle
    y: float  # of the top


class Drawing(NamedTuple):
    boxes: list[Box]
    paths: list[str]  # in SVG's path syntax
    width: float
    height: float


class _Edge(NamedTuple):
    source: str
    target: str


@dataclass(eq=False)
class _Place:
    """A place is a node's box, or without a line, a point through which a long edge passes."""

    row: int
    line: Line | None
    x: float = 0  # of the middle
    above: list["_Place"] = field(default_factory=list)
    below: list["_Place"] = field(default_factory=list)

    @property
    def width(self) -> int:
        return BOX_WIDTH if self.line else 0

    @property
    def top(self) -> int:
        return _MARGIN + self.row * _ROW_HEIGHT


def draw(lines: Sequence[Line]) -> Drawing:
    """Lays the nodes out. Inputs that are not among `lines` are left out."""
    edges = _edges(lines)
    row_numbers = _row_numbers(lines, edges)
    nodes = {line.name: _Place(row_numbers[line.name], line) for line in lines}
    rows: dict[int, list[_Place]] = defaultdict(list)
    for node in nodes.values():
        rows[node.row].append(node)
    segments = _route(edges, nodes, rows)

    _sweep(rows, downwards=True)
    for _ in range(_SWEEPS):
        _sweep(rows, downwards=False)
        _sweep(rows, downwards=True)

    places = [place for row in rows.values() for place in row]
    shift = _MARGIN - min((place.x - place.width / 2 for place in places), default=0)
    for place in places:
        place.x = round(place.x + shift)
    return Drawing(
        boxes=[Box(node.line, node.x, node.top) for node in nodes.values() if node.line],
        paths=[_path(upper, lower) for upper, lower in segments],
        width=max((place.x + place.width / 2 for place in places), default=0) + _MARGIN,
        height=len(rows) * _ROW_HEIGHT + _MARGIN,
    )


def _edges(lines: Sequence[Line]) -> list[_Edge]:
    last_writer: dict[str, str] = {}
    edges = []
    for line in lines:
        edges += [_Edge(last_writer[name], line.name) for name in line.inputs if name in last_writer]
        last_writer[line.name] = line.name
        # An op that returns nothing fills in its first argument, so later readers are drawn as
        # coming from that op.
        if not line.type and line.inputs:
            last_writer[line.inputs[0]] = line.name
    return edges


def _row_numbers(lines: Sequence[Line], edges: Sequence[_Edge]) -> dict[str, int]:
    """Puts each node as low as its readers allow, which keeps it near them. Row 0 is at the top."""
    heights = {line.name: 0 for line in lines}
    for source, target in reversed(edges):
        heights[source] = max(heights[source], heights[target] + 1)
    max_height = max(heights.values(), default=0)
    return {name: max_height - height for name, height in heights.items()}


def _route(
    edges: Sequence[_Edge], nodes: Mapping[str, _Place], rows: Mapping[int, list[_Place]]
) -> list[tuple[_Place, _Place]]:
    """Adds a point to each row that an edge crosses, and links the places.

    Returns the links, from upper to lower.
    """
    points: dict[tuple[str, int], _Place] = {}  # the edges from one node share their way down
    links: list[tuple[_Place, _Place]] = []
    for source, target in edges:
        route = [nodes[source]]
        for row in range(nodes[source].row + 1, nodes[target].row):
            if (source, row) not in points:
                points[source, row] = _Place(row, line=None)
                rows[row].append(points[source, row])
            route.append(points[source, row])
        route.append(nodes[target])
        links.extend(pairwise(route))
    distinct_links = list(dict.fromkeys(links))
    for upper, lower in distinct_links:
        upper.below.append(lower)
        lower.above.append(upper)
    return distinct_links


def _sweep(rows: Mapping[int, list[_Place]], downwards: bool) -> None:
    for number in sorted(rows, reverse=not downwards):
        _arrange(rows[number], downwards)


def _arrange(row: list[_Place], downwards: bool) -> None:
    """Moves each place towards its neighbours in the row before.

    Those that would overlap move apart as a group.
    """
    wished_x = {place: _wished_x(place, downwards) for place in row}
    row.sort(key=lambda place: (wished_x[place], not place.line))

    offsets = [0.0]  # from the first place, if the row were packed tightly
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP)

    # Each place wishes for some start of that packed row. Neighbours whose wishes conflict share
    # the mean of theirs.
    groups: list[list[float]] = []
    for place, offset in zip(row, offsets, strict=True):
        groups.append([wished_x[place] - offset])
        while len(groups) > 1 and _mean(groups[-2]) > _mean(groups[-1]):
            last_group = groups.pop()
            groups[-1].extend(last_group)
    starts = [_mean(group) for group in groups for _ in group]
    for place, start, offset in zip(row, starts, offsets, strict=True):
        place.x = start + offset


def _wished_x(place: _Place, downwards: bool) -> float:
    neighbours = place.above if downwards else place.below
    if not neighbours:
        return place.x
    # A box follows boxes and a point follows points, if it can, which keeps long edges straight.
    alike = [neighbour for neighbour in neighbours if bool(neighbour.line) == bool(place.line)]
    return _mean([neighbour.x for neighbour in alike or neighbours])


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _path(upper: _Place, lower: _Place) -> str:
    start_y = upper.top + BOX_HEIGHT
    end_y = lower.top
    middle_y = (start_y + end_y) // 2
    curve = f"M{upper.x} {start_y}C{upper.x} {middle_y} {lower.x} {middle_y} {lower.x} {end_y}"
    if lower.line:
        return curve
    return f"{curve}v{BOX_HEIGHT}"  # on through the point's row
