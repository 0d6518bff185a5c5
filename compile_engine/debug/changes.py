"""This module shows what one pass did, on one piece of the graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from compile_engine.debug.drawing import Drawing, draw
from compile_engine.debug.listing import BEFORE_LAYERS, LM_HEAD, PieceKey, hunks, pieces, statements
from compile_engine.metadata.model_spec import layer_numbers
from compile_engine.passes.graph.history import Line, Stage

_Pieces = Mapping[PieceKey, Sequence[Line]]


@dataclass(frozen=True)
class Change:
    """A change has only its stage if the pass changed nothing."""

    stage: Stage
    where: str = ""
    before: Drawing | None = None  # the trace has none
    after: Drawing | None = None
    marks: Mapping[str, str] = field(default_factory=dict)  # by node: "added", "removed" or "changed"
    diff: Sequence[str] = ()


def change_of(earlier: Stage | None, stage: Stage) -> Change:
    """Shows the first layer that changed, or else the LM head, or else what comes before the layers."""
    if earlier is None:
        return _first_layer(stage)
    old_pieces = pieces(earlier.lines)
    new_pieces = pieces(stage.lines)
    changed = _changed_pieces(old_pieces, new_pieces)
    if not changed:
        return Change(stage)

    shown = changed[0]
    before = old_pieces.get(shown, [])
    after = new_pieces[shown]
    changed_layers = [layer for layer in _layers(new_pieces) if layer in changed]
    alike_layers = [layer for layer in changed_layers if _op_counts(new_pieces[layer]) == _op_counts(after)]
    if alike_layers:
        where = _naming_layers(alike_layers)
    elif shown is LM_HEAD:
        where = "The LM head"
    else:
        where = "Before the layers"
    return Change(
        stage,
        where=where,
        before=_drawn(before),
        after=_drawn(after),
        marks=_marks(before, after),
        diff=hunks(list(statements(before)), list(statements(after)), context_lines=2),
    )


def _first_layer(traced: Stage) -> Change:
    traced_pieces = pieces(traced.lines)
    layers = _layers(traced_pieces)
    lines = traced_pieces[layers[0]]
    alike_layers = [layer for layer in layers if _op_counts(traced_pieces[layer]) == _op_counts(lines)]
    return Change(
        traced,
        where=_naming_layers(alike_layers),
        after=_drawn(lines),
        diff=[f" {statement}" for statement in statements(lines)],
    )


def _changed_pieces(old_pieces: _Pieces, new_pieces: _Pieces) -> list[PieceKey]:
    """Lists the pieces that differ, in the order in which they are worth showing."""
    keys = [*_layers(new_pieces), LM_HEAD, BEFORE_LAYERS]
    # A piece whose nodes only have other inputs than before says little about the pass.
    with_other_nodes = [key for key in keys if _nodes(old_pieces.get(key, [])) != _nodes(new_pieces[key])]
    if with_other_nodes:
        return with_other_nodes
    return [key for key in keys if old_pieces.get(key, []) != new_pieces[key]]


def _marks(before: Sequence[Line], after: Sequence[Line]) -> dict[str, str]:
    old_lines = {line.name: line for line in before}
    new_lines = {line.name: line for line in after}
    marks = dict.fromkeys(old_lines.keys() - new_lines.keys(), "removed")
    for name, line in new_lines.items():
        if name not in old_lines:
            marks[name] = "added"
        elif line != old_lines[name]:
            marks[name] = "changed"
    return marks


def _layers(graph_pieces: _Pieces) -> list[int]:
    return [key for key in graph_pieces if key is not None and key != BEFORE_LAYERS]


def _nodes(lines: Sequence[Line]) -> list[tuple[str, str]]:
    return [(line.name, line.op) for line in lines]


def _op_counts(lines: Sequence[Line]) -> Counter[str]:
    return Counter(line.op for line in lines)


def _drawn(lines: Sequence[Line]) -> Drawing:
    """Draws the nodes, except those that only read a size."""
    return draw([line for line in lines if "sym_size" not in line.op])


def _naming_layers(layers: Sequence[int]) -> str:
    first, *others = layers
    if not others:
        return f"Layer {first}"
    return f"Layer {first}, and likewise {layer_numbers(others)}"
