"""Mixture-of-experts (MoE) layers. Most arrive as `expert_linear` already, through transformers' experts registry."""

import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops import expert_linear
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, graph_input, propagate, size
from compile_engine.passes.graph.nodes import ancestors, arguments, aten, calls, evaluate, is_call, shape, value
from compile_engine.passes.projections import weight_of

_CASTS = (aten.to, aten._to_copy)


def sparse_experts(graph: GraphModule) -> int:
    """Runs only the routed experts, also where the model runs all and zeroes the input of the others.

    before:  y = sum(bmm(f(bmm(repeat(x) * scores, w1)), w2), over all experts)
    after:   y = sum(expert_linear(f(expert_linear(x * scores[ids], w1, ids)), w2, ids), over the top k)
    """
    for matmul in calls(graph, aten.bmm):
        if found := _match_dense_moe(graph, matmul):
            _make_sparse(graph, matmul, *found)
    sites = calls(graph, expert_linear)
    for node in sites:
        matrix: Any = node.args[1]
        if is_call(matrix, aten.transpose) and (weight := weight_of(matrix.args[0])):
            flipped = dataclasses.replace(weight, transposed=True)
            node.update_arg(
                1, graph_input(graph, flipped, f"{matrix.args[0].name}_t", shape(matrix), value(matrix).dtype)
            )
    return len(sites) // 2


def _skip(node: Any, *ops: Any) -> Any:
    while is_call(node, *ops):
        node = node.args[0]
    return node


def _topk_ids(scores: Node) -> Node | None:
    """The top-k expert ids, if `scores [tokens, experts]` is the sigmoid of minus infinity everywhere else."""
    gate = _skip(scores, *_CASTS)
    spread: Any = _skip(gate.args[0], *_CASTS) if is_call(gate, aten.sigmoid) else None
    if (
        not is_call(spread, aten.scatter)
        or spread.args[1] not in (1, -1)
        or not is_call(spread.args[0], aten.full_like)
    ):
        return None
    ids = spread.args[2]
    # From topk, so no expert is chosen twice.
    return ids if spread.args[0].args[1] == -torch.inf and is_call(ids.all_input_nodes[0], aten.topk) else None


def _match_dense_moe(graph: GraphModule, first: Node) -> tuple[Node, Node, Node, Node, Node] | None:
    """The tokens, their router scores, their top-k ids, the second matmul, and the sum over the experts."""
    scaled = _skip(first.args[0], aten.reshape)
    if not weight_of(first.args[1]) or not is_call(scaled, aten.mul) or not is_call(scaled.args[0], aten.repeat):
        return None
    (x, repeats) = scaled.args[0].args
    gates = _skip(scaled.args[1], aten.reshape, aten.clone)
    experts, tokens, hidden = shape(first.args[0])  # type: ignore[arg-type]
    if list(repeats) != [experts, 1] or shape(x) != (tokens, hidden) or tokens != expression(size(graph, "tokens")):
        return None
    if not is_call(gates, aten.transpose) or shape(gates) != (experts, tokens) or shape(scaled.args[1])[-1] != 1:
        return None
    second = next((node for node in calls(graph, aten.bmm) if node > first), None)
    total = second
    while total is not None and (total is second or is_call(total, aten.reshape)):
        total = next(iter(total.users)) if len(total.users) == 1 else None
    ids = _topk_ids(gates.args[0])
    if not (ids and second and total and weight_of(second.args[1]) and is_call(total, aten.sum)):
        return None
    sums_experts = arguments(total).get("dim") == [0] and shape(total.all_input_nodes[0]) == shape(second)
    between: Any = second.args[0]
    try:
        # An expert that is given zeros must give zeros.
        idle = evaluate(between, {first: torch.zeros(experts, 1, shape(first)[2], dtype=value(first).dtype)})
    except KeyError:
        return None
    return (
        (x, gates.args[0], ids, second, total) if sums_experts and len(shape(total)) == 2 and not idle.any() else None
    )


def _make_sparse(graph: GraphModule, first: Any, x: Node, scores: Node, ids: Node, second: Any, total: Node) -> None:
    between = sorted(node for node in ancestors(second.args[0]) if node > first)
    emit = Builder(graph, first)
    chosen = emit(aten.unsqueeze.default, emit(aten.gather.default, scores, 1, ids), 2)
    rows = emit(aten.mul.Tensor, emit(aten.unsqueeze.default, x, 1), chosen)
    first.replace_all_uses_with(emit(expert_linear, rows, emit.transpose(first.args[1], 1, 2), ids))
    for node in between:
        propagate(graph, node)
    emit = Builder(graph, total)
    out = emit(expert_linear, second.args[0], emit.transpose(second.args[1], 1, 2), ids)
    total.replace_all_uses_with(emit(aten.sum.dim_IntList, out, [1]))
