"""This pass gives all mixture-of-experts (MoE) layers one form, `expert_linear`.

Most layers arrive in that form already, through transformers' experts registry.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops import expert_linear
from compile_engine.passes.graph.editing import Builder, graph_input, propagate, token_count
from compile_engine.passes.graph.nodes import (
    ancestors,
    arguments,
    aten,
    calls,
    evaluate,
    is_call,
    look_through,
    shape,
    value,
    weight_of,
)

_CASTS = (aten.to, aten._to_copy)


class _DenseMoE(NamedTuple):
    """A _DenseMoE is a layer that runs every expert, and zeroes the input of those not chosen."""

    x: Node  # [tokens, hidden]
    scores: Node  # [tokens, experts], zero outside each token's top k
    expert_ids: Node  # [tokens, k]
    first_matmul: Any
    second_matmul: Any
    total: Node  # the sum over the experts


def sparse_experts(graph: GraphModule) -> int:
    """Runs only the routed experts, also where the model runs all and zeroes the input of the others.

    before:  y = sum(bmm(f(bmm(repeat(x) * scores, w1)), w2), over all experts)
    after:   y = sum(expert_linear(f(expert_linear(x * scores[ids], w1, ids)), w2, ids), over the top k)
    """
    for matmul in calls(graph, aten.bmm):
        if moe := _match_dense_moe(graph, matmul):
            _make_sparse(graph, moe)
    matmuls = calls(graph, expert_linear)
    for matmul in matmuls:
        _fold_transpose(graph, matmul)
    return len(matmuls) // 2  # each layer has two


def _fold_transpose(graph: GraphModule, matmul: Node) -> None:
    """Makes a transposed weight an input of its own, so that it is transposed once, at load."""
    matrix: Any = matmul.args[1]
    if not is_call(matrix, aten.transpose):
        return
    stored = matrix.args[0]
    if weight := weight_of(stored):
        source = dataclasses.replace(weight, transposed=True)
        transposed = graph_input(graph, source, f"{stored.name}_t", shape(matrix), value(matrix).dtype)
        matmul.update_arg(1, transposed)


def _match_dense_moe(graph: GraphModule, first_matmul: Any) -> _DenseMoE | None:
    expert_inputs, weights = first_matmul.args
    scaled = look_through(expert_inputs, aten.reshape)
    if not weight_of(weights) or not is_call(scaled, aten.mul):
        return None
    repeated, factors = scaled.args
    if not is_call(repeated, aten.repeat):
        return None

    x, repeats = repeated.args
    num_experts, tokens, hidden_size = shape(expert_inputs)
    if list(repeats) != [num_experts, 1] or shape(x) != (tokens, hidden_size):
        return None
    if tokens != token_count(graph):
        return None
    gates = look_through(factors, aten.reshape, aten.clone)
    if not is_call(gates, aten.transpose):
        return None
    if shape(gates) != (num_experts, tokens) or shape(factors)[-1] != 1:
        return None

    scores = gates.args[0]
    expert_ids = _topk_ids(scores)
    second_matmul = next((node for node in calls(graph, aten.bmm) if node > first_matmul), None)
    if not expert_ids or not second_matmul or not weight_of(second_matmul.args[1]):
        return None
    total = _sum_over_experts(second_matmul)
    if not total or not _keeps_zeros(first_matmul, second_matmul):
        return None
    return _DenseMoE(
        x=x,
        scores=scores,
        expert_ids=expert_ids,
        first_matmul=first_matmul,
        second_matmul=second_matmul,
        total=total,
    )


def _topk_ids(scores: Node) -> Node | None:
    """Returns the top-k expert ids, if all other `scores` are the sigmoid of minus infinity."""
    gate = look_through(scores, *_CASTS)
    if not is_call(gate, aten.sigmoid):
        return None
    scatter = look_through(gate.args[0], *_CASTS)
    if not is_call(scatter, aten.scatter):
        return None
    background, dim, ids = scatter.args[:3]
    if dim not in (1, -1) or not is_call(background, aten.full_like):
        return None
    # The ids must come from topk, so that no expert is chosen twice.
    if background.args[1] == -torch.inf and is_call(ids.all_input_nodes[0], aten.topk):
        return ids
    return None


def _sum_over_experts(matmul: Node) -> Node | None:
    """Returns the sum of the matmul's result over the experts, if that is the result's only use."""
    node = matmul
    while node is matmul or is_call(node, aten.reshape):
        if len(node.users) != 1:
            return None
        (node,) = node.users
    if not is_call(node, aten.sum) or arguments(node).get("dim") != [0]:
        return None
    if shape(node.all_input_nodes[0]) != shape(matmul) or len(shape(node)) != 2:
        return None
    return node


def _keeps_zeros(first_matmul: Node, second_matmul: Any) -> bool:
    """Returns whether the activation between the matmuls gives zeros for an expert that got zeros."""
    num_experts, _, width = shape(first_matmul)
    zeros = torch.zeros(num_experts, 1, width, dtype=value(first_matmul).dtype)
    try:
        activated = evaluate(second_matmul.args[0], {first_matmul: zeros})
    except KeyError:  # the activation has other inputs
        return False
    return not activated.any()


def _make_sparse(graph: GraphModule, moe: _DenseMoE) -> None:
    first = moe.first_matmul
    second = moe.second_matmul
    activation = sorted(node for node in ancestors(second.args[0]) if node > first)

    emit = Builder(graph, first)
    top_scores = emit(aten.gather.default, moe.scores, 1, moe.expert_ids)
    top_scores = emit(aten.unsqueeze.default, top_scores, 2)
    rows = emit(aten.mul.Tensor, emit(aten.unsqueeze.default, moe.x, 1), top_scores)
    first_weights = emit.transpose(first.args[1], 1, 2)
    first.replace_all_uses_with(emit(expert_linear, rows, first_weights, moe.expert_ids))
    for node in activation:
        propagate(graph, node)

    emit = Builder(graph, moe.total)
    second_weights = emit.transpose(second.args[1], 1, 2)
    out = emit(expert_linear, second.args[0], second_weights, moe.expert_ids)
    moe.total.replace_all_uses_with(emit(aten.sum.dim_IntList, out, [1]))
