"""Images enter the graph as data: features for the placeholder tokens, and positions on several axes."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import ImageTable, RopeCacheInput
from compile_engine.ops import batched_rotary, rotary_lookup
from compile_engine.ops.markers import image_marker
from compile_engine.passes.graph.editing import Builder, constant, graph_input, step_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, calls, input_of, is_call, placeholders, shape, value


def image_features(graph: GraphModule) -> int:
    """Gives each placeholder token its image's features, as its embedding and after deepstack's layers.

    before:  y = image_marker(x, 0);  z = image_marker(hidden, 1)
    after:   y = where(image_rows > 0, image_table_0[image_rows], x);  z = hidden + image_table_1[image_rows]
    """
    markers = calls(graph, image_marker)
    for marker in markers:
        (x,) = marker.all_input_nodes
        number = marker.args[1]
        assert isinstance(number, int)
        sizes = shape(x)
        rows = step_input(graph, "image_rows")
        table = graph_input(
            graph,
            source=ImageTable(number),
            name=f"image_table_{number}",
            sizes=("images", sizes[-1]),
            dtype=value(x).dtype,
        )
        emit = Builder(graph, marker)
        features = emit.reshape(emit(aten.index_select.default, table, 0, rows), sizes)
        if number == 0:
            is_image = emit.reshape(emit(aten.gt.Scalar, rows, 0), (*sizes[:-1], 1))
            result = emit(aten.where.self, is_image, features, x)
        else:
            result = emit(aten.add.Tensor, x, features)
        marker.replace_all_uses_with(result)
    return len(markers)


def multimodal_rope(graph: GraphModule) -> int:
    """Gives each pair of features its position on one of several axes (M-RoPE). One gather serves all layers.

    before:  y = batched_rotary(x, table, positions, rotary_offsets)
    after:   rows = rotary_lookup(table, positions + rope_shifts[:, axis_of_pair], rotary_offsets)
             y = batched_rotary(x, rows, None, None)
    """
    changed = 0
    for table in list(placeholders(graph)):
        source = input_of(table)
        if not isinstance(source, RopeCacheInput):
            continue
        axis_of_pair = info_of(graph).rope_axes.get(source.index)
        if not axis_of_pair:
            continue
        users = list(table.users)
        rows = _lookup_by_axis(graph, table, axis_of_pair)
        for user in users:
            if is_call(user, batched_rotary):
                x, _, _, _, interleaved = user.args
                user.args = (x, rows, None, None, interleaved)
            else:
                user.replace_all_uses_with(rows)
        changed += len(users)
    return changed


def _lookup_by_axis(graph: GraphModule, table: Node, axis_of_pair: Sequence[int]) -> Node:
    """Looks up each token's cosines and sines, just before the first image marker."""
    emit = Builder(graph, calls(graph, image_marker)[0])
    positions = step_input(graph, "positions")
    num_axes = max(axis_of_pair) + 1
    shifts = [step_input(graph, "rope_shifts", axis) for axis in range(num_axes)]
    shifted = [emit(aten.add.Tensor, positions, shift) for shift in shifts]
    by_axis = emit(aten.stack.default, shifted, 1)  # [tokens, axes]
    axes = constant(graph, torch.tensor(axis_of_pair))
    by_pair = emit(aten.index_select.default, by_axis, 1, axes)  # [tokens, pairs]
    return emit(rotary_lookup, table, by_pair, step_input(graph, "rotary_offsets"))
