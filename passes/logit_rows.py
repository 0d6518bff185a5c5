"""Most tokens of a prefill need no logits, and the LM head is a model's largest matrix."""

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, propagate, size, step_input
from compile_engine.passes.graph.nodes import aten, dynamic_dims, shape, unsupported, value


def select_logit_rows(graph: GraphModule) -> int:
    """Runs what follows the last layer only on the tokens that need logits.

    before:  logits = lm_head(norm(hidden))
    after:   logits = lm_head(norm(hidden[logit_rows]))
    """
    nodes = list(graph.graph.nodes)
    last = max(i for i, node in enumerate(nodes) if node.meta.get("layer") is not None)
    tail = [node for node in nodes[last + 1 :] if node.op != "output"]
    if not tail:
        raise unsupported(nodes[last], "The model has no LM head after its last layer")
    inside = set(tail)
    selected = {}
    for node in tail:
        for outer in node.all_input_nodes:
            if outer not in inside:
                if outer not in selected:
                    selected[outer] = _select(graph, Builder(graph, node), outer)
                node.replace_input_with(outer, selected[outer])
        propagate(graph, node)
    return sum(outer is not inner and isinstance(value(outer), torch.Tensor) for outer, inner in selected.items())


def _select(graph: GraphModule, emit: Builder, node: Node) -> Node:
    rows = step_input(graph, "logit_rows")
    tokens = expression(size(graph, "tokens"))
    if isinstance(value(node), torch.SymInt) and expression(value(node)) == tokens:
        return emit(aten.sym_size.int, rows, 0)
    if not isinstance(value(node), torch.Tensor):
        raise unsupported(node, "The LM head depends on a value of the layers that is not a tensor")
    dims = [dim for dim in dynamic_dims(node) if tokens in shape(node)[dim].free_symbols]
    if [shape(node)[dim] for dim in dims] not in ([], [tokens]):
        raise unsupported(node, "The LM head's input does not have one row for each token")
    return emit(aten.index_select.default, node, dims[0], rows) if dims else node
