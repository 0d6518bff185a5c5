"""In a flattened batch, a token's index is not its position."""

from torch.fx import GraphModule

from compile_engine.passes.graph.editing import Builder, step_input, token_count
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
        if shape(node) != (token_count(graph),) or step != 1 or not isinstance(start, int | float):
            continue
        emit = Builder(graph, node)
        positions = emit.cast(step_input(graph, "positions"), value(node).dtype)
        if start:
            positions = emit(aten.add.Tensor, positions, start)
        node.replace_all_uses_with(positions)
        changed += 1
    return changed
