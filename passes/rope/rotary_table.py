"""This pass is the first half of the RoPE rewrite: cosines and sines come from a precomputed table."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import MetadataInput, RopeCacheInput
from compile_engine.ops import rotary_lookup
from compile_engine.ops.markers import rotary_marker
from compile_engine.passes.graph.editing import Builder, graph_input, step_input
from compile_engine.passes.graph.nodes import (
    ancestors,
    arguments,
    aten,
    calls,
    input_of,
    is_call,
    shape,
    unsupported,
    value,
)


def rotary_table(graph: GraphModule) -> int:
    """Replaces what a rotary module computes from the positions with a row of the stacked RoPE table.

    before:  cos, sin = rotary_marker(cos(positions * inv_freq), sin(positions * inv_freq))
    after:   cos, sin = rotary_lookup(table, positions, rotary_offsets), spread over the same columns
    """
    markers = calls(graph, rotary_marker)
    for marker in markers:
        _replace_marker(graph, marker)
    return len(markers)


def _replace_marker(graph: GraphModule, marker: Any) -> None:
    # `columns` says where the module puts each angle: "once", in both "halves", or in two neighbors.
    cos, sin, marked_positions, table_index, columns = marker.args
    _check_only_positions(marker, cos, sin, marked_positions)
    num_pairs = shape(cos)[-1]
    if columns != "once":
        num_pairs //= 2
    table = graph_input(
        graph,
        source=RopeCacheInput(table_index),
        name=f"rotary_table_{table_index}",
        sizes=("table_rows", 2, num_pairs),
        dtype=torch.float32,
    )

    emit = Builder(graph, marker)
    positions = step_input(graph, "positions")
    rows = emit(rotary_lookup, table, positions, step_input(graph, "rotary_offsets"))
    for user in list(marker.users):  # one picks the cosines, and one the sines
        angles = emit(aten.select.int, rows, 1, user.args[1])
        if columns == "halves":
            angles = emit(aten.stack.default, [angles, angles], 1)
        elif columns != "once":
            angles = emit(aten.stack.default, [angles, angles], 2)
        angles = emit.reshape(angles, shape(cos))
        user.replace_all_uses_with(emit(aten.to.dtype, angles, value(cos).dtype))


def _check_only_positions(marker: Node, cos: Node, sin: Node, positions: Any) -> None:
    while is_call(positions, aten.unsqueeze, aten.reshape) or _picks_axes(positions):
        positions = positions.args[0]
    if input_of(positions) != MetadataInput("positions"):
        raise unsupported(marker, "The rotary module is given something other than the tokens' positions")
    if any(input_of(node) == MetadataInput("token_ids") for node in ancestors(cos, sin)):
        raise unsupported(marker, "The rotary angles depend on the tokens, not on their positions alone")


def _picks_axes(node: Any) -> bool:
    """Returns whether the node only repeats or selects M-RoPE's axes, which are all equal for text."""
    if not is_call(node, aten.expand, aten.slice, aten.select):
        return False
    source_shape = shape(node.args[0])
    token_dim = len(source_shape) - 1
    if not is_call(node, aten.expand) and arguments(node)["dim"] in (-1, token_dim):
        return False
    return shape(node)[-1] == source_shape[-1]
