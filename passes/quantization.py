"""This pass serves quantized weights: a checkpoint's, or those that the option `quantization` makes."""

import dataclasses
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
from compile_engine.passes.graph.editing import Builder, graph_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, aten, calls, shape, value, weight_of
from compile_engine.passes.packing import shape_in_panels
from compile_engine.passes.projections import is_router, projections


def quantize_weights(graph: GraphModule) -> int:
    """Moves each weight matrix to the ops for quantized weights. Adapters keep their dtype.

    before:  y = linear(x, w);  e = embedding(table, ids)
    after:   y = quantized_linear(x, bytes_of_w);  e = quantized_embedding(ids, bytes_of_table)
    """
    is_grouped = info_of(graph).target.quantized is not None
    lowering = _GroupedLowering(graph) if is_grouped else _PerChannelLowering(graph)

    # No node is replaced until the end, so that `is_router` still sees the original matmuls.
    replacements: dict[Node, Node] = {}
    for node, weight in projections(graph):
        if not is_router(node):
            replacements[node] = lowering.linear(Builder(graph, node), node, weight)
    for node in calls(graph, aten.embedding):
        if table := weight_of(node.args[0]):
            emit = Builder(graph, node)
            rows = lowering.embedding(emit, node, table, emit.flatten(arguments(node)["indices"]))
            replacements[node] = emit.reshape(emit.cast(rows, value(node).dtype), shape(node))
    for node in calls(graph, expert_linear):
        experts = weight_of(node.args[1])
        # MLA's absorbed matrices stay in floats: that of the keys is multiplied along the
        # dimension that has no groups.
        if experts and not experts.heads:
            replacements[node] = lowering.experts(Builder(graph, node), node, experts)

    for node, replacement in replacements.items():
        node.replace_all_uses_with(replacement)
    return len(replacements)


class _GroupedLowering:
    """A _GroupedLowering serves any format that is quantized in groups.

    The graph does not know the format: a weight is bytes of a dynamic size that describe themselves.
    """

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._target = info_of(graph).target
        self._int8_matmuls = int(self._target.int8_matmuls)
        self._weights_per_layer = Counter[int | None]()

    def linear(self, emit: Builder, node: Node, weight: Weight) -> Node:
        x, matrix = node.args
        packed = self._bytes_input(node, matrix, weight)
        return emit(quantized_linear, x, packed, shape(node)[1], self._int8_matmuls)

    def embedding(self, emit: Builder, node: Node, weight: Weight, ids: Node) -> Node:
        packed = self._bytes_input(node, node.args[0], weight)
        return emit(quantized_embedding, ids, packed, shape(node)[-1])

    def experts(self, emit: Builder, node: Node, weight: Weight) -> Node:
        x, matrices, expert_ids = node.args
        packed = self._bytes_input(node, matrices, weight)
        return emit(quantized_expert_linear, x, packed, expert_ids, shape(node)[2], self._int8_matmuls)

    def _bytes_input(self, node: Node, matrix: Any, weight: Weight) -> Node:
        layer = node.meta["layer"]
        quantized = self._target.quantized
        if layer is None and quantized == Quantized.INT4:
            quantized = Quantized.INT8  # the embedding and the LM head lose the most at 4 bits
        # The size is named by the weight's place in its layer, so that layers stay alike.
        self._weights_per_layer[layer] += 1
        return graph_input(
            self._graph,
            source=dataclasses.replace(weight, quantized=quantized),
            name=f"{matrix.name}_quantized",
            sizes=(f"bytes_{self._weights_per_layer[layer]}",),
            dtype=torch.uint8,
        )


class _PerChannelLowering:
    """A _PerChannelLowering serves `quantization="int8"` with float activations."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph

    def linear(self, emit: Builder, node: Node, weight: Weight) -> Node:
        x, matrix = node.args
        values, scales = self._values_and_scales(matrix, weight)
        return emit(int8_linear, x, values, scales)

    def embedding(self, emit: Builder, node: Node, weight: Weight, ids: Node) -> Node:
        values, scales = self._values_and_scales(node.args[0], weight)
        return emit(int8_embedding, ids, values, scales)

    def experts(self, emit: Builder, node: Node, weight: Weight) -> Node:
        x, matrices, expert_ids = node.args
        packed = not info_of(self._graph).target.triton
        values, scales = self._values_and_scales(matrices, weight, packed=packed)
        if packed:
            unscaled = emit(packed_expert_linear, x, values, expert_ids, shape(node)[2])
        else:
            unscaled = emit(expert_linear, x, values, expert_ids)
        scaled = emit(aten.mul.Tensor, unscaled, emit(aten.index.Tensor, scales, [expert_ids]))
        return emit.cast(scaled, value(node).dtype)

    def _values_and_scales(self, matrix: Any, weight: Weight, packed: bool = True) -> tuple[Node, Node]:
        values = graph_input(
            self._graph,
            source=dataclasses.replace(weight, int8="values", packed=packed),
            name=f"{matrix.name}_int8",
            sizes=shape_in_panels(matrix) if packed else shape(matrix),
            dtype=torch.int8,
        )
        scales = graph_input(
            self._graph,
            source=dataclasses.replace(weight, int8="scales"),
            name=f"{matrix.name}_scales",
            sizes=shape(matrix)[:-1],
            dtype=torch.float32,
        )
        return values, scales
