"""Hook points: module outputs that each request may capture, and add a vector to."""

from typing import Any

from torch.fx import GraphModule, Node

from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import SteeringTable, Task
from compile_engine.ops import hook_output
from compile_engine.ops.markers import hook_marker
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, graph_input, per_token_input, size
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import ancestors, aten, calls, dynamic_dims, is_call, shape, value


def hook_points(graph: GraphModule) -> int:
    """Adds each token's steering vector to a hooked output, and keeps the sum for the requests that capture it.

    before:  y = hook_marker(x, path)
    after:   y = hook_output(x + steering_table[steering_slots])
    """
    if info_of(graph).task != Task.GENERATE:
        raise RequestError("hook_points needs a model that generates.")
    markers = calls(graph, hook_marker)
    tokens = expression(size(graph, "tokens"))
    last = max(node for node in graph.graph.nodes if node.meta.get("layer") is not None)
    slots = per_token_input(graph, "steering_slots")
    for number, marker in enumerate(markers):
        (x, path) = _checked(marker, last, tokens)
        sizes = shape(marker)
        emit = Builder(graph, marker)
        table = graph_input(graph, SteeringTable(number), f"steering_{number}", ("steered", sizes[-1]), value(x).dtype)
        between = [1] * (len(sizes) - dynamic_dims(marker)[0] - 2)
        vectors = emit.reshape(emit(aten.index_select.default, table, 0, slots), (tokens, *between, sizes[-1]))
        output = emit(hook_output, emit(aten.add.Tensor, x, vectors))
        output.meta["hook"] = path
        if marker > last:  # what follows the last layer would run only on the rows that need logits
            output.meta["layer"] = last.meta["layer"]
        marker.replace_all_uses_with(output)
    return len(markers)


def _checked(marker: Node, last: Node, tokens: Any) -> tuple[Any, ...]:
    path = marker.args[1]
    sizes = shape(marker)
    has_rows = sizes[:2] == (1, tokens) if len(sizes) > 2 else len(sizes) == 2 and sizes[0] == tokens
    if not has_rows or len(dynamic_dims(marker)) > 1:
        raise RequestError(f"{path} cannot be a hook point: its output does not have one row for each token.")
    if any(node > last and is_call(node, aten.linear, aten.matmul) for node in ancestors(marker)):
        raise RequestError(f"{path} cannot be a hook point: it is in the LM head. Use logprobs or logits_processors.")
    return marker.args
