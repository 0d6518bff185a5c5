"""Moves linear layers and embeddings onto the CPU kernels."""

import dataclasses
import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Weight
from compile_engine.ops import expert_linear, packed_embedding, packed_expert_linear, packed_linear
from compile_engine.ops.linear import packed_shape
from compile_engine.passes.graph.editing import Builder, graph_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, calls, shape, value
from compile_engine.passes.projections import projections, weight_of


def pack_weights(graph: GraphModule) -> int:
    """Packs each weight matrix into panels, in the checkpoint's dtype.

    before:  y = linear(x, w);  e = embedding(table, ids)
    after:   y = packed_linear(x, packed_w);  e = packed_embedding(ids, packed_table)
    """
    if info_of(graph).target.triton:
        return 0
    changed = 0
    for node, weight in projections(graph):
        if value(node).dtype == torch.float32:
            x, matrix = node.args
            result = Builder(graph, node)(packed_linear, x, _packed(graph, matrix, weight), shape(node)[1])
            node.replace_all_uses_with(result)
            changed += 1
    args: Any
    for node in calls(graph, expert_linear):
        args = node.args
        if experts := weight_of(args[1]):
            packed = _packed(graph, args[1], experts)
            node.replace_all_uses_with(
                Builder(graph, node)(packed_expert_linear, args[0], packed, args[2], shape(node)[2])
            )
            changed += 1
    for node in calls(graph, aten.embedding):
        args = node.args
        matrix, ids = args[:2]
        if (table := weight_of(matrix)) and (value(node).dtype, value(ids).dtype) == (torch.float32, torch.int64):
            emit = Builder(graph, node)
            flat = emit.reshape(ids, (math.prod(shape(ids)),))
            rows = emit(packed_embedding, flat, _packed(graph, matrix, table), shape(matrix)[0])
            node.replace_all_uses_with(emit.reshape(rows, shape(node)))
            changed += 1
    return changed


def _packed(graph: GraphModule, matrix: Any, weight: Weight) -> Node:
    source = dataclasses.replace(weight, packed=True)
    dtype = info_of(graph).target.weight_dtype
    return graph_input(
        graph, source, f"{matrix.name}_packed", (*shape(matrix)[:-2], *packed_shape(*shape(matrix)[-2:])), dtype
    )
