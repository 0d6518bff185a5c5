"""Expert parallelism, under data-parallel attention. All ranks run the same graph, each with its own experts."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import RequestError
from compile_engine.metadata.graph_inputs import Task
from compile_engine.ops import expert_combine, expert_dispatch, expert_linear
from compile_engine.passes.graph.editing import Builder, propagate, size
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    ancestors,
    arguments,
    aten,
    calls,
    dynamic_dims,
    is_call,
    shape,
    unsupported,
    value,
)
from compile_engine.passes.parallel.shard_rules import RESHAPES, even_shard
from compile_engine.passes.parallel.sharding import shard_input
from compile_engine.passes.projections import weight_of


def expert_parallel(graph: GraphModule) -> int:
    """Shards each MoE layer's experts. A rank computes the (token, choice) pairs of all ranks that chose its own.

    before:  y = sum(experts(x, w, ids) * weights, over the top k)
    after:   ids, x, weights = expert_dispatch(ids), expert_dispatch(x), expert_dispatch(weights)
             y = expert_combine(experts(x, own_w, ids % experts_per_rank) * weights)
    """
    by_routing: dict[Any, list[Node]] = {}
    for node in calls(graph, expert_linear):
        by_routing.setdefault(node.args[2], []).append(node)
    _check(graph)
    for ids, matmuls in by_routing.items():
        _distribute(graph, ids, matmuls)
    return len(by_routing)


def _check(graph: GraphModule) -> None:
    ranks = info_of(graph).target.ranks
    counts = {shape(node.all_input_nodes[1])[0] for node in calls(graph, expert_linear)}
    opening = f"attention_data_parallel_size={ranks}"
    others = f"Use data_parallel_size={ranks} or tensor_parallel_size."
    if not counts:
        raise RequestError(f"{opening} splits an MoE's experts between the ranks, and this model is dense. {others}")
    if info_of(graph).task != Task.GENERATE:
        raise RequestError(f"{opening} needs a model that generates. {others}")
    if (common := math.gcd(*counts)) % ranks:
        sizes = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise RequestError(
            f"{opening} does not divide the model's {min(counts)} experts. These sizes would work: {sizes}."
        )


def dispatched(graph: GraphModule, emit: Builder, node: Node, experts_per_rank: Any) -> Node:
    """From `[tokens]` to `[pairs]`, or from `[tokens, 1 or k, ...]` to `[pairs, 1, ...]`."""
    sizes = (size(graph, "pairs"), *(1, *shape(node)[2:])[: len(shape(node)) - 1])
    return _with_sizes(graph, emit(expert_dispatch, node, experts_per_rank), sizes)


def _with_sizes(graph: GraphModule, node: Node, sizes: Any) -> Node:
    with info_of(graph).fake_mode:
        node.meta["val"] = torch.empty(sizes, dtype=value(node).dtype)
    return node


def _region(matmuls: list[Node]) -> list[Node]:
    """From the first matmul to the sum over each token's choices."""
    first = matmuls[0]
    total = matmuls[-1]
    while not (is_call(total, aten.sum) and arguments(total).get("dim") == [1] and matmuls[-1] in ancestors(total)):
        if (total := total.next).meta.get("layer") != first.meta["layer"]:
            raise unsupported(first, "The experts cannot be split between ranks, since their results are not summed")
    region = sorted(node for node in ancestors(total) if node >= first and isinstance(value(node), torch.Tensor))
    if any(user not in region and isinstance(value(user), torch.Tensor) for node in region[:-1] for user in node.users):
        raise unsupported(first, "The experts cannot be split between ranks, since a result is used before their sum")
    return region


def _distribute(graph: GraphModule, ids: Node, matmuls: list[Node]) -> None:
    """Biases are small, and stay whole."""
    region = _region(matmuls)
    ranks = info_of(graph).target.ranks
    experts = shape(matmuls[0].all_input_nodes[1])[0]
    sources = dict.fromkeys([ids, *(arg for node in region for arg in node.all_input_nodes if arg not in region)])
    inputs = [arg for arg in sources if isinstance(value(arg), torch.Tensor) and dynamic_dims(arg)]
    if any(shape(arg)[:2] not in (shape(ids), (shape(ids)[0], 1)) for arg in inputs):
        raise unsupported(
            region[0], "The experts cannot be split between ranks, since an input has no row for each token"
        )
    emit = Builder(graph, region[0])
    shapes = {node: shape(node) for node in region}
    total = region[-1]
    sizes = value(total).shape
    users = list(total.users)
    replaced = {arg: dispatched(graph, emit, arg, experts // ranks) for arg in inputs}
    local_ids = emit(aten.remainder.Scalar, replaced[ids], experts // ranks)
    for node in region:
        for arg in replaced.keys() & node.all_input_nodes:
            node.replace_input_with(arg, local_ids if arg is ids and node in matmuls else replaced[arg])
        if node in matmuls:
            if not weight_of(matrix := node.all_input_nodes[1]) or len(matrix.users) > 1:
                raise unsupported(
                    node, "The experts cannot be split between ranks, since their weights have other uses"
                )
            shard_input(graph, matrix, even_shard(0, experts, ranks))
        elif is_call(node, *RESHAPES) and dynamic_dims(node):
            has_choices = shapes[node][0] == shape(ids)[0] and shapes[node][1:2] == shape(ids)[1:]
            rest = [1, *shapes[node][2:]] if has_choices else shapes[node][1:]
            node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], [-1, *rest]), {}
        propagate(graph, node)
    combined = _with_sizes(graph, Builder(graph, total.next, like=total)(expert_combine, total), sizes)
    for user in users:
        user.replace_input_with(total, combined)
