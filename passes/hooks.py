"""A hook point is a module's output that each request may capture, and add a steering vector to."""

from torch.fx import GraphModule, Node

from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import SteeringTable, Task
from compile_engine.ops import hook_output
from compile_engine.ops.markers import hook_marker
from compile_engine.passes.graph.editing import Builder, graph_input, step_input, token_count
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import ancestors, aten, calls, dynamic_dims, end_of_layers, is_call, shape, value


def hook_points(graph: GraphModule) -> int:
    """Adds each token's steering vector to a hooked output, and keeps the sum for the requests that capture it.

    before:  y = hook_marker(x, path)
    after:   y = hook_output(x + steering_table[steering_slots])
    """
    if info_of(graph).task != Task.GENERATE:
        raise RequestError("hook_points needs a model that generates.")
    markers = calls(graph, hook_marker)
    layers_end = end_of_layers(graph)
    slots = step_input(graph, "steering_slots")
    for number, marker in enumerate(markers):
        _check_hook_point(graph, marker, layers_end)
        x, path = marker.args
        table = graph_input(
            graph,
            source=SteeringTable(number),
            name=f"steering_{number}",
            sizes=("steered", shape(marker)[-1]),
            dtype=value(x).dtype,
        )
        emit = Builder(graph, marker)
        vectors = emit(aten.index_select.default, table, 0, slots)
        steered = emit(aten.add.Tensor, x, emit.broadcast_rows(vectors, to=marker))
        output = emit(hook_output, steered)
        output.meta["hook"] = path
        if marker > layers_end:
            # Outside the layers, the hook would run only on the rows that need logits.
            output.meta["layer"] = layers_end.meta["layer"]
        marker.replace_all_uses_with(output)
    return len(markers)


def _check_hook_point(graph: GraphModule, marker: Node, layers_end: Node) -> None:
    opening = f"{marker.args[1]} cannot be a hook point"
    if not _has_one_row_per_token(graph, marker):
        raise RequestError(f"{opening}: its output does not have one row for each token.")
    for node in ancestors(marker):
        if node > layers_end and is_call(node, aten.linear, aten.matmul):
            raise RequestError(f"{opening}: it is in the LM head. Use logprobs or logits_processors.")


def _has_one_row_per_token(graph: GraphModule, node: Node) -> bool:
    """Returns whether the node is [tokens, width] or [1, tokens, ..., width], with fixed other sizes."""
    sizes = shape(node)
    if len(dynamic_dims(node)) > 1:
        return False
    if len(sizes) > 2:
        return sizes[:2] == (1, token_count(graph))
    return len(sizes) == 2 and sizes[0] == token_count(graph)
