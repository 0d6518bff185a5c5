"""Quantized weights: a checkpoint's, or those that `quantization` makes."""

import dataclasses
import math
from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Quantized, Weight
from compile_engine.ops import (
    expert_linear,
    int8_embedding,
    int8_linear,
    packed_expert_linear,
    quantized_embedding,
    quantized_expert_linear,
    quantized_linear,
)
from compile_engine.ops.linear import packed_shape
from compile_engine.passes.graph.editing import Builder, graph_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, calls, shape, value
from compile_engine.passes.projections import is_router, projections, weight_of


def quantize_weights(graph: GraphModule) -> int:
    """Moves each weight matrix to the ops for quantized weights. Adapters have been added, and keep their own dtype.

    before:  y = linear(x, w);  e = embedding(table, ids)
    after:   y = quantized_linear(x, bytes_of_w);  e = quantized_embedding(ids, bytes_of_table)
    """
    lowering = _Formats(graph) if info_of(graph).target.quantized else _PerChannel(graph)
    results: dict[Node, Node] = {}
    args: Any
    for node, weight in projections(graph):
        if not is_router(node):
            results[node] = lowering.linear(Builder(graph, node), node, weight)
    for node in calls(graph, aten.embedding):
        args = node.args
        emit = Builder(graph, node)
        if table := weight_of(args[0]):
            rows = lowering.embedding(emit, node, table, emit.reshape(args[1], (math.prod(shape(args[1])),)))
            results[node] = emit.reshape(_as_type(emit, rows, node), shape(node))
    for node in calls(graph, expert_linear):
        # MLA's absorbed matrices stay floats: the keys' is multiplied along the dimension that has no groups.
        if (experts := weight_of(node.args[1])) and not experts.heads:
            results[node] = lowering.experts(Builder(graph, node), node, experts)
    for node, result in results.items():
        node.replace_all_uses_with(result)
    return len(results)


class _Formats:
    """Any format, which the graph does not know: a weight is bytes of a dynamic size that describe themselves."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._target = info_of(graph).target
        self._counts = Counter[int | None]()

    def linear(self, emit: Builder, node: Node, weight: Weight) -> Node:
        packed = self._input(node, node.args[1], weight)
        return emit(quantized_linear, node.args[0], packed, shape(node)[1], int(self._target.int8_matmuls))

    def embedding(self, emit: Builder, node: Node, weight: Weight, ids: Node) -> Node:
        return emit(quantized_embedding, ids, self._input(node, node.args[0], weight), shape(node)[-1])

    def experts(self, emit: Builder, node: Node, weight: Weight) -> Node:
        (x, matrix, ids) = node.args
        int8 = int(self._target.int8_matmuls)
        return emit(quantized_expert_linear, x, self._input(node, matrix, weight), ids, shape(node)[2], int8)

    def _input(self, node: Node, matrix: Any, weight: Weight) -> Node:
        """Sizes are named by their place in the layer, so that layers stay alike."""
        layer = node.meta["layer"]
        how = self._target.quantized
        if layer is None and how == Quantized.INT4:  # the embedding and the LM head lose the most at 4 bits
            how = Quantized.INT8
        self._counts[layer] += 1
        source = dataclasses.replace(weight, quantized=how)
        size = f"bytes_{self._counts[layer]}"
        return graph_input(self._graph, source, f"{matrix.name}_quantized", (size,), torch.uint8)


class _PerChannel:
    """`quantization="int8"` with float activations."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph

    def linear(self, emit: Builder, node: Node, weight: Weight) -> Node:
        return emit(int8_linear, node.args[0], *_inputs(self._graph, node.args[1], weight))

    def embedding(self, emit: Builder, node: Node, weight: Weight, ids: Node) -> Node:
        return emit(int8_embedding, ids, *_inputs(self._graph, node.args[0], weight))

    def experts(self, emit: Builder, node: Node, weight: Weight) -> Node:
        (x, matrix, ids) = node.args
        packed = not info_of(self._graph).target.triton
        values, scales = _inputs(self._graph, matrix, weight, packed)
        out = (
            emit(packed_expert_linear, x, values, ids, shape(node)[2])
            if packed
            else emit(expert_linear, x, values, ids)
        )
        return _as_type(emit, emit(aten.mul.Tensor, out, emit(aten.index.Tensor, scales, [ids])), node)


def _as_type(emit: Builder, node: Node, like: Node) -> Node:
    return node if value(node).dtype == value(like).dtype else emit(aten.to.dtype, node, value(like).dtype)


def _inputs(graph: GraphModule, matrix: Any, weight: Weight, packed: bool = True) -> tuple[Node, Node]:
    sizes = (*shape(matrix)[:-2], *packed_shape(*shape(matrix)[-2:])) if packed else shape(matrix)
    values, scales = (dataclasses.replace(weight, int8=part) for part in ("values", "scales"))
    return (
        graph_input(graph, dataclasses.replace(values, packed=packed), f"{matrix.name}_int8", sizes, torch.int8),
        graph_input(graph, scales, f"{matrix.name}_scales", shape(matrix)[:-1], torch.float32),
    )
