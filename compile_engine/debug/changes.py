"""What one pass did, shown on one piece of the graph."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compile_engine.debug.drawing import Drawing, draw
from compile_engine.debug.listing import pieces, statements
from compile_engine.metadata.program_spec import layer_numbers
from compile_engine.passes.graph.history import Line, Stage


class Change(NamedTuple):
    stage: Stage
    where: str
    before: Drawing | None  # None if the pass changed nothing, and for the trace
    after: Drawing | None
    marks: Mapping[str, str]  # by node: "added", "removed" or "changed"
    diff: list[str]


def change_of(earlier: Stage | None, stage: Stage) -> Change:
    """Shows the first layer that changed, or else the LM head, or else what comes before the layers."""
    new = pieces(stage.lines)
    layers = [key for key in new if key is not None and key >= 0]
    if earlier is None:
        lines = new[layers[0]]
        same = [key for key in layers if _ops(new[key]) == _ops(lines)]
        return Change(stage, _where(same), None, _drawn(lines), {}, [f" {text}" for text in statements(lines)])
    old = pieces(earlier.lines)
    # A layer whose nodes are only fed by other ones than before says little about the pass.
    for differ in (lambda a, b: _names(a) != _names(b), lambda a, b: a != b):
        changed = [key for key in (*layers, None, -1) if differ(old.get(key, []), new[key])]
        if changed:
            break
    else:
        return Change(stage, "", None, None, {}, [])
    before = old.get(changed[0], [])
    after = new[changed[0]]
    alike = [key for key in changed if key in layers and _ops(new[key]) == _ops(after)] or changed[:1]
    lines_before, lines_after = ({line.name: line for line in lines} for lines in (before, after))
    marks = dict.fromkeys(lines_before.keys() - lines_after.keys(), "removed")
    for name, line in lines_after.items():
        if lines_before.get(name) != line:
            marks[name] = "changed" if name in lines_before else "added"
    text = difflib.unified_diff([*statements(before)], [*statements(after)], lineterm="", n=2)
    return Change(stage, _where(alike), _drawn(before), _drawn(after), marks, list(text)[2:])


def _names(lines: Sequence[Line]) -> list[tuple[str, str]]:
    return [(line.name, line.op) for line in lines]


def _ops(lines: Sequence[Line]) -> Counter[str]:
    return Counter(line.op for line in lines)


def _drawn(lines: Sequence[Line]) -> Drawing:
    """Without the nodes that only read a size."""
    return draw([line for line in lines if "sym_size" not in line.op])


def _where(keys: Sequence[int | None]) -> str:
    first, *rest = keys
    if first is None or first < 0:
        return "The LM head" if first is None else "Before the layers"
    return f"Layer {first}" + (f", and likewise {layer_numbers([key for key in rest if key])}" if rest else "")
