"""This pass moves linear layers, experts and embeddings onto the CPU kernels."""

import dataclasses
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Weight
from compile_engine.ops import expert_linear, packed_embedding, packed_expert_linear, packed_linear
from compile_engine.ops.linear import packed_shape
from compile_engine.passes.graph.editing import Builder, graph_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, aten, calls, shape, value, weight_of
from compile_engine.passes.projections import projections


def pack_weights(graph: GraphModule) -> int:
    """Packs each weight matrix into panels, in the checkpoint's dtype.

    before:  y = linear(x, w);  e = embedding(table, ids)
    after:   y = packed_linear(x, packed_w);  e = packed_embedding(ids, packed_table)
    """
    if info_of(graph).target.triton:
        return 0
    return _pack_projections(graph) + _pack_experts(graph) + _pack_embeddings(graph)


def _pack_projections(graph: GraphModule) -> int:
    changed = 0
    for node, weight in projections(graph):
        if value(node).dtype != torch.float32:
            continue
        x, matrix = node.args
        packed = _packed_input(graph, matrix, weight)
        emit = Builder(graph, node)
        node.replace_all_uses_with(emit(packed_linear, x, packed, shape(node)[1]))
        changed += 1
    return changed


def _pack_experts(graph: GraphModule) -> int:
    changed = 0
    for node in calls(graph, expert_linear):
        x, matrices, expert_ids = node.args
        weight = weight_of(matrices)
        if weight is None:
            continue
        packed = _packed_input(graph, matrices, weight)
        emit = Builder(graph, node)
        node.replace_all_uses_with(emit(packed_expert_linear, x, packed, expert_ids, shape(node)[2]))
        changed += 1
    return changed


def _pack_embeddings(graph: GraphModule) -> int:
    changed = 0
    for node in calls(graph, aten.embedding):
        table = arguments(node)["weight"]
        ids = arguments(node)["indices"]
        weight = weight_of(table)
        if weight is None or value(node).dtype != torch.float32 or value(ids).dtype != torch.int64:
            continue
        emit = Builder(graph, node)
        flat_ids = emit.flatten(ids)
        rows = emit(packed_embedding, flat_ids, _packed_input(graph, table, weight), shape(table)[0])
        node.replace_all_uses_with(emit.reshape(rows, shape(node)))
        changed += 1
    return changed


def _packed_input(graph: GraphModule, matrix: Any, weight: Weight) -> Node:
    return graph_input(
        graph,
        source=dataclasses.replace(weight, packed=True),
        name=f"{matrix.name}_packed",
        sizes=shape_in_panels(matrix),
        dtype=info_of(graph).target.weight_dtype,
    )


def shape_in_panels(matrix: Node) -> tuple[int, ...]:
    """Returns the packed shape of a matrix, or of a stack of matrices."""
    *stack_sizes, out_features, in_features = shape(matrix)
    return (*stack_sizes, *packed_shape(out_features, in_features))
