"""This pass implements `matmul_dtype="bfloat16"` on a CPU."""

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops import decode_attention, packed_linear, prefill_attention
from compile_engine.passes.graph.editing import Builder, propagate
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, calls, value
from compile_engine.passes.projections import is_router


def round_products(graph: GraphModule) -> int:
    """Casts matmul and attention inputs to bfloat16. Accumulation, adapters and all other ops stay in float32.

    before:  y = packed_linear(x, w);  out = attention(q, ...)
    after:   y = packed_linear(bfloat16(x), w);  out = float32(attention(bfloat16(q), ...))
    """
    matmuls = [node for node in calls(graph, packed_linear) if not is_router(node)]
    prefills = []
    if info_of(graph).target.kv_dtype == torch.bfloat16:
        prefills = calls(graph, prefill_attention)
    for node in matmuls + prefills:
        emit = Builder(graph, node)
        node.update_arg(0, emit(aten.to.dtype, node.args[0], torch.bfloat16))
    for prefill in prefills:
        _finish_attention(graph, prefill)
    return len(matmuls) + len(prefills)


def _finish_attention(graph: GraphModule, prefill: Node) -> None:
    """Gives the decode the prefill's rounded query, and casts their common result back."""
    dtype = value(prefill).dtype
    users = list(prefill.users)
    decode = next(user for user in users if user.target is decode_attention)
    decode.update_arg(1, prefill.args[0])
    propagate(graph, prefill)
    emit = Builder.after(graph, decode)
    result = emit(aten.to.dtype, prefill, dtype)
    for user in users:
        if user is not decode:
            user.replace_input_with(prefill, result)
