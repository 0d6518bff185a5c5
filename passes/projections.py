"""These passes give all linear layers one form, and fuse those that share an input."""

import dataclasses
import math
from collections import defaultdict
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Weight
from compile_engine.ops import (
    expert_linear,
    packed_expert_linear,
    packed_linear,
    quantized_expert_linear,
    quantized_linear,
)
from compile_engine.passes.graph.editing import Builder, graph_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, aten, calls, dynamic_dims, is_call, shape, value, weight_of

_MATMULS = (
    aten.linear,
    expert_linear,
    packed_linear,
    packed_expert_linear,
    quantized_linear,
    quantized_expert_linear,
)


class Projection(NamedTuple):
    """A Projection is `linear(x, weight)` on a matrix of tokens and one of the model's weights."""

    node: Node
    weight: Weight


class _Operands(NamedTuple):
    x: Any
    matrix: Any  # None if the node computes more than a projection
    bias: Any
    transposed: bool  # whether the matrix is [in, out]


def projections(graph: GraphModule) -> list[Projection]:
    """Returns the matmuls that have the form which `plain_projections` leaves."""
    matches = []
    for node in calls(graph, aten.linear):
        weight = weight_of(node.args[1])
        if weight and len(node.args) == 2 and len(shape(node)) == 2:
            matches.append(Projection(node, weight))
    return matches


def is_router(matmul: Node) -> bool:
    """Returns whether the matmul's result chooses an MoE's experts.

    A router keeps its precision: it is small, and rounding it would send tokens to other experts.
    """
    reached = [matmul]
    for node in reached:  # the list grows as the loop runs
        for user in node.users:
            in_same_layer = user.meta.get("layer") == matmul.meta["layer"]
            if in_same_layer and user not in reached and not is_call(user, *_MATMULS):
                reached.append(user)
    return any(is_call(node, aten.topk, aten.sort, aten.max, aten.argmax) for node in reached)


def plain_projections(graph: GraphModule) -> int:
    """Gives every matmul of tokens and a weight one canonical form, whether or not the weight is stored transposed.

    before:  y = linear(x, w, b)   or   y = addmm(b, x, w_transposed)
    after:   y = reshape(linear(reshape(x, [-1, in]), w)) + b
    """
    # The projections of one input in one layer share its reshape, so that they can be merged.
    flat_inputs: dict[tuple[Node, int | None], Node] = {}
    changed = 0
    for node in calls(graph, aten.linear, aten.addmm, aten.matmul, aten.mm):
        if is_call(node, aten.matmul) and weight_of(node.args[0]):
            node = _with_weight_last(graph, node)
        x, matrix, bias, transposed = _operands(node)
        weight = weight_of(matrix)
        if weight is None or len(shape(matrix)) != 2 or not dynamic_dims(x):
            continue

        if transposed:
            matrix = graph_input(
                graph,
                source=dataclasses.replace(weight, transposed=True),
                name=f"{matrix.name}_t",
                sizes=shape(matrix)[::-1],
                dtype=value(matrix).dtype,
            )
        emit = Builder(graph, node)
        key = (x, node.meta["layer"])
        if key not in flat_inputs:
            *batch_sizes, in_features = shape(x)
            flat_inputs[key] = emit.reshape(x, (math.prod(batch_sizes), in_features))
        result = emit.reshape(emit(aten.linear.default, flat_inputs[key], matrix), shape(node))
        if bias is not None:
            result = emit(aten.add.Tensor, result, bias)
        node.replace_all_uses_with(result)
        changed += 1
    return changed


def _with_weight_last(graph: GraphModule, node: Any) -> Node:
    """Rewrites `w @ x` as `linear(x.mT, w).mT`. Returns the linear, or the node if it is no such product."""
    matrix, x = node.args
    num_dims = len(shape(x))
    if len(shape(matrix)) != 2 or num_dims < 2:
        return node
    last_dims = (num_dims - 2, num_dims - 1)
    emit = Builder(graph, node)
    linear = emit(aten.linear.default, emit.transpose(x, *last_dims), matrix)
    node.replace_all_uses_with(emit.transpose(linear, *last_dims))
    return linear


def _operands(node: Any) -> _Operands:
    args = arguments(node)
    if is_call(node, aten.linear):
        return _Operands(args["input"], args["weight"], bias=args["bias"], transposed=False)
    if is_call(node, aten.addmm):
        is_unscaled = args["alpha"] == 1 and args["beta"] == 1
        matrix = args["mat2"] if is_unscaled else None
        return _Operands(args["mat1"], matrix, bias=args["self"], transposed=True)
    x, right = node.args[:2]
    if _transposes_a_matrix(right):
        return _Operands(x, right.args[0], bias=None, transposed=False)
    return _Operands(x, right, bias=None, transposed=True)


def _transposes_a_matrix(node: Any) -> bool:
    if is_call(node, aten.permute):
        return [dim % 2 for dim in node.args[1]] == [1, 0]
    if is_call(node, aten.transpose):
        return (node.args[1] - node.args[2]) % 2 == 1
    return is_call(node, aten.t, aten.numpy_T, aten.mT)


def merge_projections(graph: GraphModule) -> int:
    """Fuses the projections of one input, such as QKV or gate and up.

    before:  q = linear(x, wq);  k = linear(x, wk)
    after:   qk = linear(x, cat(wq, wk));  q = qk[:, :n];  k = qk[:, n:]
    """
    target = info_of(graph).target
    is_quantized = target.int8 or target.quantized
    groups: dict[Any, list[Projection]] = defaultdict(list)
    for projection in projections(graph):
        node, weight = projection
        # A router stays in floats, and would keep a shared expert's matrices there too.
        if is_quantized and is_router(node):
            continue
        groups[node.args[0], node.meta["layer"], weight.transposed].append(projection)

    mergeable = [group for group in groups.values() if len(group) > 1]
    for group in mergeable:
        _merge(graph, group)
    return len(mergeable)


def _merge(graph: GraphModule, group: list[Projection]) -> None:
    first = group[0]
    x = arguments(first.node)["input"]
    first_matrix = arguments(first.node)["weight"]
    names = tuple(name for projection in group for name in projection.weight.names)
    widths = [shape(projection.node)[1] for projection in group]
    merged_matrix = graph_input(
        graph,
        source=Weight(names=names, transposed=first.weight.transposed),
        name=f"{first_matrix.name}_merged",
        sizes=(sum(widths), shape(x)[1]),
        dtype=value(first_matrix).dtype,
    )
    emit = Builder(graph, first.node)
    matmul = emit(aten.linear.default, x, merged_matrix)

    start = 0
    for projection, width in zip(group, widths, strict=True):
        emit = Builder(graph, projection.node)
        columns = emit(aten.slice.Tensor, matmul, 1, start, start + width)
        projection.node.replace_all_uses_with(columns)
        start += width
