"""This pass turns a convolution or a scan along the flattened batch into one over each sequence's state."""

import math
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import StateCache
from compile_engine.ops import causal_conv, state_scan
from compile_engine.ops.markers import conv_marker, scan_marker
from compile_engine.ops.recurrent import TAPED_ARGUMENTS, conv_state_shape, scan_state_shape
from compile_engine.passes.graph.editing import Builder, graph_input, step_input, token_count
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, calls, is_call, shape, unsupported

_STEP_FIELDS = ("state_slots", "query_starts", "seq_lens", "counts")


def recurrent_state(graph: GraphModule) -> int:
    """Gives each convolution and scan its state slots.

    before:  y = conv_marker(x, weight);  out = scan_marker(q, k, v, log_decay, beta)
    after:   y = causal_conv(x, weight, state_0, state_slots, ...)
             out = state_scan(q, k, v, log_decay, beta, state_1, state_slots, ...)
    """
    markers = calls(graph, conv_marker, scan_marker)
    for index, marker in enumerate(markers):
        if shape(marker)[0] != token_count(graph):
            raise unsupported(marker, "The recurrent layer runs over something other than the tokens")
        args = arguments(marker)
        slot_shape: tuple[int, ...]
        if is_call(marker, conv_marker):
            op = causal_conv
            channels = shape(marker)[1]
            kernel_size = shape(args["weight"])[1]
            slot_shape = conv_state_shape(channels, kernel_size, args["dilation"])
        else:
            op = state_scan
            _, heads, value_size = shape(marker)
            key_size = shape(args["key"])[2]
            slot_shape = scan_state_shape(heads, key_size, value_size)

        state_shape = ("states", *slot_shape)
        state = graph_input(graph, StateCache(index), f"state_{index}", state_shape, torch.float32)
        step_inputs = [step_input(graph, field) for field in _STEP_FIELDS]
        emit = Builder(graph, marker)
        tape_inputs = _tape_inputs(graph, index, [args[name] for name in TAPED_ARGUMENTS if args.get(name)])
        marker.replace_all_uses_with(emit(op, *args.values(), state, *step_inputs, *tape_inputs))
    return len(markers)


def _tape_inputs(graph: GraphModule, index: int, taped: Sequence[Node]) -> Sequence[Node | None]:
    """Returns an op's last three arguments: the tape for the rows of `taped`, and the step's counts for it."""
    tape_tokens = info_of(graph).target.tape_tokens
    if not tape_tokens:
        return (None, None, None)
    features = sum(math.prod(shape(node)[1:]) for node in taped)
    tape_shape = ("states", tape_tokens * features)
    tape = graph_input(graph, StateCache(index, is_tape=True), f"tape_{index}", tape_shape, torch.float32)
    return (tape, step_input(graph, "num_replayed"), step_input(graph, "num_uncommitted"))
