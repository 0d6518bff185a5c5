"""Images enter the graph as data: features for the placeholder tokens, and positions on several axes."""

import torch
from torch.fx import GraphModule

from compile_engine.metadata.graph_inputs import ImageTable, RopeCacheInput
from compile_engine.ops import batched_rotary, rotary_lookup
from compile_engine.ops.markers import image_marker
from compile_engine.passes.graph.editing import Builder, graph_input, per_token_input, step_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, calls, input_of, is_call, placeholders, shape, value
from compile_engine.passes.user.inlining import constant


def image_features(graph: GraphModule) -> int:
    """Gives each placeholder token its image's features, in the place of its embedding and after deepstack's layers.

    before:  y = image_marker(x, 0);  z = image_marker(hidden, 1)
    after:   y = where(image_rows > 0, image_table_0[image_rows], x);  z = hidden + image_table_1[image_rows]
    """
    markers = calls(graph, image_marker)
    for marker in markers:
        (x,) = marker.all_input_nodes
        number = marker.args[1]
        emit = Builder(graph, marker)
        assert isinstance(number, int)
        rows = per_token_input(graph, "image_rows")
        sizes = shape(x)
        table = graph_input(graph, ImageTable(number), f"image_table_{number}", ("images", sizes[-1]), value(x).dtype)
        features = emit.reshape(emit(aten.index_select.default, table, 0, rows), sizes)
        if number:
            marker.replace_all_uses_with(emit(aten.add.Tensor, x, features))
        else:
            is_image = emit.reshape(emit(aten.gt.Scalar, rows, 0), (*sizes[:-1], 1))
            marker.replace_all_uses_with(emit(aten.where.self, is_image, features, x))
    return len(markers)


def multimodal_rope(graph: GraphModule) -> int:
    """M-RoPE: each pair of features takes its position from one of several axes. One gather serves all layers.

    before:  y = batched_rotary(x, table, positions, rotary_offsets)
    after:   rows = rotary_lookup(table, positions + rope_shifts[:, axis_of_pair], rotary_offsets)
             y = batched_rotary(x, rows, None, None)
    """
    changed = 0
    for table in list(placeholders(graph)):
        source = input_of(table)
        if not isinstance(source, RopeCacheInput) or not (axes := info_of(graph).rope_axes.get(source.index)):
            continue
        users = list(table.users)
        first = calls(graph, image_marker)[0]
        emit = Builder(graph, first)
        positions = step_input(graph, "positions")
        shifts = [per_token_input(graph, f"rope_shifts_{axis}") for axis in range(max(axes) + 1)]
        by_axis = emit(aten.stack.default, [emit(aten.add.Tensor, positions, shift) for shift in shifts], 1)
        by_pair = emit(aten.index_select.default, by_axis, 1, constant(graph, torch.tensor(axes)))
        rows = emit(rotary_lookup, table, by_pair, step_input(graph, "rotary_offsets"))
        for user in users:
            if is_call(user, batched_rotary):
                user.args = (user.args[0], rows, None, None, user.args[4])
            else:
                user.replace_all_uses_with(rows)
        changed += len(users)
    return changed
