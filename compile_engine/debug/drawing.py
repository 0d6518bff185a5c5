"""Lays a piece of a graph out in rows, for an SVG. Graphviz would do it better, but is no Python package."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from compile_engine.passes.graph.history import Line

BOX_WIDTH = 168
BOX_HEIGHT = 30
_ROW = 44
_GAP = 10
_MARGIN = 8
_SWEEPS = 6


class Box(NamedTuple):
    line: Line
    x: float  # of the middle
    y: float  # of the top


class Drawing(NamedTuple):
    boxes: list[Box]
    paths: list[str]
    width: float
    height: float


@dataclass(eq=False)
class _Place:
    """A node, or a point through which a long edge passes."""

    row: int
    line: Line | None
    x: float = 0
    above: list["_Place"] = field(default_factory=list)
    below: list["_Place"] = field(default_factory=list)

    @property
    def width(self) -> int:
        return BOX_WIDTH if self.line else 0


def draw(lines: Sequence[Line]) -> Drawing:
    """Inputs that are not among `lines` are left out."""
    edges = _edges(lines)
    places = {line.name: _Place(row, line) for line, row in zip(lines, _rows(lines, edges), strict=True)}
    rows: dict[int, list[_Place]] = defaultdict(list)
    for place in places.values():
        rows[place.row].append(place)
    routes = []
    lanes: dict[tuple[str, int], _Place] = {}  # edges from one node share their way down
    for source, target in edges:
        between = range(places[source].row + 1, places[target].row)
        for row in (row for row in between if (source, row) not in lanes):
            rows[row].append(lanes.setdefault((source, row), _Place(row, None)))
        routes.append([places[source], *(lanes[source, row] for row in between), places[target]])
    steps = dict.fromkeys(pair for route in routes for pair in pairwise(route))
    for upper, lower in steps:
        upper.below.append(lower)
        lower.above.append(upper)
    for sweep in range(2 * _SWEEPS + 1):
        for row in sorted(rows, reverse=bool(sweep % 2)):
            _arrange(rows[row], downwards=not sweep % 2)
    everything = [place for row in rows.values() for place in row]
    shift = _MARGIN - min((place.x - place.width / 2 for place in everything), default=0)
    for place in everything:
        place.x = round(place.x + shift)
    boxes = [Box(place.line, place.x, _top(place)) for place in places.values() if place.line]
    width = max((place.x + place.width / 2 for place in everything), default=0) + _MARGIN
    return Drawing(boxes, [_path(*pair) for pair in steps], width, len(rows) * _ROW + _MARGIN)


def _edges(lines: Sequence[Line]) -> list[tuple[str, str]]:
    """An op that returns nothing fills in its first argument, so later readers are drawn as coming from it."""
    latest: dict[str, str] = {}
    edges = []
    for line in lines:
        edges += [(latest[name], line.name) for name in line.inputs if name in latest]
        latest[line.name] = line.name
        if not line.type and line.inputs:
            latest[line.inputs[0]] = line.name
    return edges


def _rows(lines: Sequence[Line], edges: Sequence[tuple[str, str]]) -> list[int]:
    """Each node goes as low as its readers allow, which keeps it near them."""
    heights = dict.fromkeys((line.name for line in lines), 0)
    for source, target in reversed(edges):
        heights[source] = max(heights[source], heights[target] + 1)
    return [max(heights.values()) - height for height in heights.values()]


def _arrange(row: list[_Place], downwards: bool) -> None:
    """Each place moves towards its neighbours in the row before. Those that would overlap move apart as a group."""
    wishes = {}
    for place in row:
        near = place.above if downwards else place.below
        near = [other for other in near if bool(other.line) == bool(place.line)] or near
        wishes[place] = sum(other.x for other in near) / len(near) if near else place.x
    row.sort(key=lambda place: (wishes[place], not place.line))
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP)
    groups: list[list[float]] = []
    for place, offset in zip(row, offsets, strict=True):
        groups.append([wishes[place] - offset])
        while len(groups) > 1 and _mean(groups[-2]) > _mean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    for place, offset, start in zip(row, offsets, (_mean(group) for group in groups for _ in group), strict=True):
        place.x = start + offset


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _top(place: _Place) -> int:
    return _MARGIN + place.row * _ROW


def _path(upper: _Place, lower: _Place) -> str:
    start = _top(upper) + BOX_HEIGHT
    end = _top(lower)
    middle = (start + end) // 2
    curve = f"M{upper.x} {start}C{upper.x} {middle} {lower.x} {middle} {lower.x} {end}"
    return curve if lower.line else f"{curve}v{BOX_HEIGHT}"
