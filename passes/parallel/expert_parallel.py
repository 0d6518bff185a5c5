"""This pass implements expert parallelism, under data-parallel attention.

All ranks run the same graph, each with its own experts.
"""

import math
from collections import defaultdict
from typing import Any

from torch.fx import GraphModule, Node

from compile_engine.errors import RequestError, UnsupportedModelError
from compile_engine.metadata.graph_inputs import Task
from compile_engine.ops import expert_combine, expert_dispatch, expert_linear
from compile_engine.passes.graph.editing import Builder, dynamic_size, propagate, set_shape
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    ancestors,
    arguments,
    aten,
    calls,
    dynamic_dims,
    is_call,
    is_tensor,
    shape,
    unsupported,
    value,
    weight_of,
)
from compile_engine.passes.parallel.shard_rules import RESHAPES, even_shard
from compile_engine.passes.parallel.sharding import shard_input


def expert_parallel(graph: GraphModule) -> int:
    """Shards each MoE layer's experts. A rank computes the (token, choice) pairs of all ranks that chose its own.

    before:  y = sum(experts(x, w, ids) * weights, over the top k)
    after:   ids, x, weights = expert_dispatch(ids), expert_dispatch(x), expert_dispatch(weights)
             y = expert_combine(experts(x, local_w, ids % experts_per_rank) * weights)
    """
    _check_model(graph)
    matmuls_by_ids: dict[Any, list[Node]] = defaultdict(list)
    for matmul in calls(graph, expert_linear):
        matmuls_by_ids[matmul.args[2]].append(matmul)
    for expert_ids, matmuls in matmuls_by_ids.items():
        _distribute(graph, expert_ids, matmuls)
    return len(matmuls_by_ids)


def _num_experts(matmul: Node) -> int:
    return shape(matmul.all_input_nodes[1])[0]


def _check_model(graph: GraphModule) -> None:
    ranks = info_of(graph).target.ranks
    expert_counts = {_num_experts(matmul) for matmul in calls(graph, expert_linear)}
    option = f"attention_data_parallel_size={ranks}"
    advice = f"Use data_parallel_size={ranks} or tensor_parallel_size."
    if not expert_counts:
        problem = "splits an MoE's experts between the ranks, and this model is dense"
        raise RequestError(f"{option} {problem}. {advice}")
    if info_of(graph).task != Task.GENERATE:
        raise RequestError(f"{option} needs a model that generates. {advice}")
    common = math.gcd(*expert_counts)
    if common % ranks:
        divisors = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
        problem = f"does not divide the model's {min(expert_counts)} experts"
        raise RequestError(f"{option} {problem}. These sizes would work: {divisors}.")


def _cannot_split(node: Node, reason: str) -> UnsupportedModelError:
    return unsupported(node, f"The experts cannot be split between ranks, since {reason}")


def dispatched(graph: GraphModule, emit: Builder, node: Node, experts_per_rank: Any) -> Node:
    """Sends each token's row to the ranks that hold its chosen experts.

    [tokens] becomes [pairs], and [tokens, 1 or k, ...] becomes [pairs, 1, ...].
    """
    sizes: list[Any] = [dynamic_size(graph, "pairs")]
    if len(shape(node)) > 1:
        sizes += [1, *shape(node)[2:]]
    result = emit(expert_dispatch, node, experts_per_rank)
    set_shape(graph, result, sizes)
    return result


def _region(matmuls: list[Node]) -> list[Node]:
    """Returns the tensors from an MoE layer's first matmul to the sum over each token's choices."""
    first = matmuls[0]
    total = matmuls[-1]
    while not _sums_choices(total, matmuls[-1]):
        total = total.next
        if total.meta.get("layer") != first.meta["layer"]:
            raise _cannot_split(first, "their results are not summed")
    region = sorted(node for node in ancestors(total) if node >= first and is_tensor(node))
    for node in region[:-1]:
        if any(user not in region and is_tensor(user) for user in node.users):
            raise _cannot_split(first, "a result is used before their sum")
    return region


def _sums_choices(node: Node, matmul: Node) -> bool:
    return is_call(node, aten.sum) and arguments(node).get("dim") == [1] and matmul in ancestors(node)


def _token_inputs(region: list[Node], expert_ids: Node) -> list[Node]:
    """Returns the inputs of the region that have to be dispatched, the ids first."""
    sources = [expert_ids]
    for node in region:
        sources += [arg for arg in node.all_input_nodes if arg not in region]
    inputs = [node for node in dict.fromkeys(sources) if is_tensor(node) and dynamic_dims(node)]
    tokens, top_k = shape(expert_ids)
    if any(shape(node)[:2] not in ((tokens, top_k), (tokens, 1)) for node in inputs):
        raise _cannot_split(region[0], "an input has no row for each token")
    return inputs


def _distribute(graph: GraphModule, expert_ids: Node, matmuls: list[Node]) -> None:
    """Rewrites one MoE layer. The experts' biases are small, and every rank keeps all of them."""
    ranks = info_of(graph).target.ranks
    num_experts = _num_experts(matmuls[0])
    experts_per_rank = num_experts // ranks
    region = _region(matmuls)
    inputs = _token_inputs(region, expert_ids)
    total = region[-1]
    total_sizes = value(total).shape
    total_users = list(total.users)

    emit = Builder(graph, region[0])
    by_pair = {node: dispatched(graph, emit, node, experts_per_rank) for node in inputs}
    local_ids = emit(aten.remainder.Scalar, by_pair[expert_ids], experts_per_rank)
    for node in region:
        if node in matmuls:
            node.replace_input_with(expert_ids, local_ids)
        for source in by_pair.keys() & node.all_input_nodes:
            node.replace_input_with(source, by_pair[source])
        if node in matmuls:
            matrices = node.all_input_nodes[1]
            if not weight_of(matrices) or len(matrices.users) > 1:
                raise _cannot_split(node, "their weights have other uses")
            shard_input(graph, matrices, even_shard(0, num_experts, ranks))
        elif is_call(node, *RESHAPES) and dynamic_dims(node):
            _reshape_by_pair(node, expert_ids)
        propagate(graph, node)

    emit = Builder.after(graph, total)
    combined = emit(expert_combine, total)
    set_shape(graph, combined, total_sizes)
    for user in total_users:
        user.replace_input_with(total, combined)


def _reshape_by_pair(node: Node, expert_ids: Node) -> None:
    """Makes a reshape give [pairs, 1, ...] in place of [tokens, k, ...], or else [pairs, ...]."""
    sizes = shape(node)
    new_sizes = [-1, *sizes[1:]]
    if sizes[:2] == shape(expert_ids):
        new_sizes[1] = 1
    node.target = aten.reshape.default
    node.args = (node.args[0], new_sizes)
    node.kwargs = {}
