"""Most tokens of a prefill need no logits, and the LM head is a model's largest matrix."""

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, propagate, step_input, token_count
from compile_engine.passes.graph.nodes import aten, dynamic_dims, end_of_layers, is_tensor, shape, unsupported, value


def select_logit_rows(graph: GraphModule) -> int:
    """Runs what follows the last layer only on the tokens that need logits.

    before:  logits = lm_head(norm(hidden))
    after:   logits = lm_head(norm(hidden[logit_rows]))
    """
    layers_end = end_of_layers(graph)
    head = [node for node in graph.graph.nodes if node > layers_end and node.op != "output"]
    if not head:
        raise unsupported(layers_end, "The model has no LM head after its last layer")

    in_head = set(head)
    selected: dict[Node, Node] = {}  # for each input of the head, what replaces it
    for node in head:
        for source in node.all_input_nodes:
            if source in in_head:
                continue
            if source not in selected:
                selected[source] = _select_rows(graph, Builder(graph, node), source)
            node.replace_input_with(source, selected[source])
        propagate(graph, node)
    return sum(is_tensor(source) and rows is not source for source, rows in selected.items())


def _select_rows(graph: GraphModule, emit: Builder, node: Node) -> Node:
    """Returns the node's value for the logit rows alone, or the node itself if it has no tokens."""
    logit_rows = step_input(graph, "logit_rows")
    tokens = token_count(graph)
    if isinstance(value(node), torch.SymInt) and expression(value(node)) == tokens:
        return emit(aten.sym_size.int, logit_rows, 0)
    if not is_tensor(node):
        raise unsupported(node, "The LM head depends on a value of the layers that is not a tensor")

    sizes = shape(node)
    token_dims = [dim for dim in dynamic_dims(node) if tokens in sizes[dim].free_symbols]
    if not token_dims:
        return node
    if len(token_dims) > 1 or sizes[token_dims[0]] != tokens:
        raise unsupported(node, "The LM head's input does not have one row for each token")
    return emit(aten.index_select.default, node, token_dims[0], logit_rows)
