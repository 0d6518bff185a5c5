"""`matmul_dtype="bfloat16"`, on a CPU."""

from typing import Any

import torch
from torch.fx import GraphModule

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
    attentions = calls(graph, prefill_attention) if info_of(graph).target.kv_dtype == torch.bfloat16 else []
    for node in (*matmuls, *attentions):
        node.update_arg(0, Builder(graph, node)(aten.to.dtype, node.args[0], torch.bfloat16))
    for prefill in attentions:
        dtype = value(prefill).dtype
        users = list(prefill.users)
        decode: Any = next(user for user in users if user.target is decode_attention)
        decode.update_arg(1, prefill.args[0])
        propagate(graph, prefill)
        result = Builder(graph, decode.next, like=decode)(aten.to.dtype, prefill, dtype)
        for user in users:
            if user is not decode:
                user.replace_input_with(prefill, result)
    return len(matmuls) + len(attentions)
