"""In a flattened batch, a token's index is not its position."""

from torch.fx import GraphModule

from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, size, step_input
from compile_engine.passes.graph.nodes import arguments, aten, calls, shape, value


def real_positions(graph: GraphModule) -> int:
    """Replaces an `arange` over the flattened batch with the tokens' positions.

    before:  i = arange(start, start + num_tokens)
    after:   i = positions + start
    """
    changed = 0
    for node in calls(graph, aten.arange):
        start = arguments(node).get("start", 0)
        step = arguments(node).get("step", 1)
        if shape(node) != (expression(size(graph, "tokens")),) or step != 1 or not isinstance(start, int | float):
            continue
        emit = Builder(graph, node)
        result = step_input(graph, "positions")
        if value(node).dtype != value(result).dtype:
            result = emit(aten.to.dtype, result, value(node).dtype)
        node.replace_all_uses_with(emit(aten.add.Tensor, result, start) if start else result)
        changed += 1
    return changed
