"""Recurrent layers: a convolution or a scan along the flattened batch becomes one over each sequence's state."""

import torch
from torch.fx import GraphModule

from compile_engine.metadata.graph_inputs import StateCache
from compile_engine.ops import causal_conv, state_scan
from compile_engine.ops.markers import conv_marker, scan_marker
from compile_engine.ops.recurrent import conv_state_shape, scan_state_shape
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, graph_input, size, step_input
from compile_engine.passes.graph.nodes import arguments, calls, is_call, shape, unsupported


def recurrent_state(graph: GraphModule) -> int:
    """Gives each convolution and scan its state slots.

    before:  y = conv_marker(x, weight);  out = scan_marker(q, k, v, log_decay, beta)
    after:   y = causal_conv(x, weight, state_0, state_slots, ...)
             out = state_scan(q, k, v, log_decay, beta, state_1, state_slots, ...)
    """
    markers = calls(graph, conv_marker, scan_marker)
    for index, marker in enumerate(markers):
        given = arguments(marker)
        if shape(marker)[0] != expression(size(graph, "tokens")):
            raise unsupported(marker, "The recurrent layer runs over something other than the tokens")
        slot: tuple[int, ...]
        if is_call(marker, conv_marker):
            op = causal_conv
            slot = conv_state_shape(shape(marker)[1], shape(given["weight"])[1], given["dilation"])
        else:
            op = state_scan
            slot = scan_state_shape(shape(marker)[1], shape(given["key"])[2], shape(marker)[2])
        state = graph_input(graph, StateCache(index), f"state_{index}", ("states", *slot), torch.float32)
        step = [step_input(graph, field) for field in ("state_slots", "query_starts", "seq_lens", "counts")]
        marker.replace_all_uses_with(Builder(graph, marker)(op, *given.values(), state, *step))
    return len(markers)
