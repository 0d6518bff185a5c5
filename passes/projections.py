"""Linear layers: one canonical form for all, and one matmul for those that share an input."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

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
from compile_engine.passes.graph.nodes import arguments, aten, calls, dynamic_dims, input_of, is_call, shape, value

_MATMULS = (aten.linear, expert_linear, packed_linear, packed_expert_linear, quantized_linear, quantized_expert_linear)


def weight_of(node: Any) -> Weight | None:
    source = input_of(node)
    return source if isinstance(source, Weight) else None


def projections(graph: GraphModule) -> list[tuple[Node, Weight]]:
    """The nodes that `plain_projections` leaves: `linear(x, weight)`, on a matrix of tokens and a model's weight."""
    return [
        (node, weight)
        for node in calls(graph, aten.linear)
        if len(node.args) == len(shape(node)) == 2 and (weight := weight_of(node.args[1]))
    ]


def is_router(node: Node) -> bool:
    """An MoE router is small, and lowering its precision would send tokens to other experts."""
    reached = [node]
    for current in reached:
        users = (user for user in current.users if user.meta.get("layer") == node.meta["layer"] and user not in reached)
        reached += [user for user in users if not is_call(user, *_MATMULS)]
    return any(is_call(user, aten.topk, aten.sort, aten.max, aten.argmax) for user in reached)


def plain_projections(graph: GraphModule) -> int:
    """Gives every matmul of tokens and a weight one canonical form, whether or not the weight is stored transposed.

    before:  y = linear(x, w, b)   or   y = addmm(b, x, w_transposed)
    after:   y = reshape(linear(reshape(x, [-1, in]), w)) + b
    """
    matrices: dict[tuple[Node, Any], Node] = {}
    changed = 0
    for node in calls(graph, aten.linear, aten.addmm, aten.matmul, aten.mm):
        if is_call(node, aten.matmul) and weight_of(node.args[0]):
            node = _with_weight_last(graph, node)
        x, matrix, bias, transposed = _operands(node)
        weight = weight_of(matrix)
        if weight is None or len(shape(matrix)) != 2 or not dynamic_dims(x):
            continue
        emit = Builder(graph, node)
        if transposed:
            flipped = dataclasses.replace(weight, transposed=True)
            matrix = graph_input(graph, flipped, f"{matrix.name}_t", shape(matrix)[::-1], value(matrix).dtype)
        key = (x, node.meta["layer"])
        if key not in matrices:
            matrices[key] = emit.reshape(x, (math.prod(shape(x)[:-1]), shape(x)[-1]))
        result = emit.reshape(emit(aten.linear.default, matrices[key], matrix), shape(node))
        node.replace_all_uses_with(result if bias is None else emit(aten.add.Tensor, result, bias))
        changed += 1
    return changed


def _with_weight_last(graph: GraphModule, node: Node) -> Node:
    """`w @ x` is `linear(x.mT, w).mT`. Returns the linear, or the node if it is no such product."""
    args: Any = node.args
    (matrix, x) = args
    emit = Builder(graph, node)
    if len(shape(matrix)) != 2 or len(shape(x)) < 2:
        return node
    dims = (len(shape(x)) - 2, len(shape(x)) - 1)
    linear = emit(aten.linear.default, emit.transpose(x, *dims), matrix)
    node.replace_all_uses_with(emit.transpose(linear, *dims))
    return linear


def _operands(node: Node) -> tuple[Any, Any, Any, bool]:
    """The input, the weight (None if the node is more than a projection), the bias, and if the weight is [in, out]."""
    given = arguments(node)
    if is_call(node, aten.linear):
        return given["input"], given["weight"], given["bias"], False
    if is_call(node, aten.addmm):
        unscaled = given["alpha"] == given["beta"] == 1
        return given["mat1"], given["mat2"] if unscaled else None, given["self"], True
    other: Any = node.args[1]
    if _flips_a_matrix(other):
        return node.args[0], other.args[0], None, False
    return node.args[0], other, None, True


def _flips_a_matrix(node: Any) -> bool:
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
    groups: dict[Any, list[tuple[Any, Weight]]] = defaultdict(list)
    target = info_of(graph).target
    for node, weight in projections(graph):
        # A router stays in floats, and would keep a shared expert's matrices there too.
        if not ((target.int8 or target.quantized) and is_router(node)):
            groups[node.args[0], node.meta["layer"], weight.transposed].append((node, weight))
    merged = [group for group in groups.values() if len(group) > 1]
    for group in merged:
        first, weight = group[0]
        x, matrix = first.args
        joined = Weight(tuple(name for _, part in group for name in part.names), weight.transposed)
        widths = [shape(node)[1] for node, _ in group]
        matrix = graph_input(graph, joined, f"{matrix.name}_merged", (sum(widths), shape(x)[1]), value(matrix).dtype)
        matmul = Builder(graph, first)(aten.linear.default, x, matrix)
        start = 0
        for (node, _), width in zip(group, widths, strict=True):
            node.replace_all_uses_with(Builder(graph, node)(aten.slice.Tensor, matmul, 1, start, start + width))
            start += width
    return len(merged)
