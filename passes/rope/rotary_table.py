"""The first half of the RoPE rewrite: cosines and sines come from a precomputed table."""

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
        args: Any = marker.args
        cos, sin, positions, index, columns = args
        _check_only_positions(marker, cos, sin, positions)
        pairs = shape(cos)[-1] // (1 if columns == "once" else 2)
        table = graph_input(
            graph, RopeCacheInput(index), f"rotary_table_{index}", ("table_rows", 2, pairs), torch.float32
        )
        emit = Builder(graph, marker)
        rows = emit(rotary_lookup, table, step_input(graph, "positions"), step_input(graph, "rotary_offsets"))
        for user in list(marker.users):
            half = emit(aten.select.int, rows, 1, user.args[1])
            if columns != "once":
                half = emit(aten.stack.default, [half, half], 1 if columns == "halves" else 2)
            user.replace_all_uses_with(emit(aten.to.dtype, emit.reshape(half, shape(cos)), value(cos).dtype))
    return len(markers)


def _check_only_positions(marker: Node, cos: Node, sin: Node, positions: Any) -> None:
    while is_call(positions, aten.unsqueeze, aten.reshape) or _picks_axes(positions):
        positions = positions.args[0]
    if input_of(positions) != MetadataInput("positions"):
        raise unsupported(marker, "The rotary module is given something other than the tokens' positions")
    if any(input_of(node) == MetadataInput("token_ids") for node in ancestors(cos, sin)):
        raise unsupported(marker, "The rotary angles depend on the tokens, not on their positions alone")


def _picks_axes(node: Any) -> bool:
    """M-RoPE takes a position on each of several axes. For text they are all the same."""
    if not is_call(node, aten.expand, aten.slice, aten.select):
        return False
    along_tokens = not is_call(node, aten.expand) and arguments(node)["dim"] in (-1, len(shape(node.args[0])) - 1)
    return not along_tokens and shape(node)[-1] == shape(node.args[0])[-1]
