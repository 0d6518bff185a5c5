"""Launches the kernels of recurrent layers. See ops/recurrent.py for what the ops mean."""

from collections.abc import Iterator
from typing import NamedTuple

import triton
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.gpu.attention import dense_rows
from compile_engine.ops.gpu.recurrent_kernels import chunked_scan_kernel, conv_kernel, conv_state_kernel, scan_kernel

_CHANNELS, _TOKENS = 128, 16


class _Phase(NamedTuple):
    """The decodes, or the prefills."""

    first: int
    sequences: int
    longest: int


def _phases(counts: Tensor, sequences: int) -> Iterator[_Phase]:
    step = Counts(*counts.tolist())
    if step.decodes:
        yield _Phase(0, step.decodes, 1)
    if step.longest_prefill:
        yield _Phase(step.decodes, sequences - step.decodes, step.longest_prefill)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    dilation: int,
    state: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
) -> Tensor:
    x, out, (channels, width), kept = dense_rows(x), x.new_empty(x.shape), weight.shape, state.shape[1]
    shared = (x, state, state_slots.contiguous(), query_starts.contiguous(), seq_lens.contiguous(), x.stride(0))
    sizes, columns = {"CHANNELS": channels, "KEPT": kept, "COLUMNS": _CHANNELS}, triton.cdiv(channels, _CHANNELS)
    for first, sequences, longest in _phases(counts, len(seq_lens)):
        rows = 1 if longest == 1 else _TOKENS
        grid = (triton.cdiv(longest, rows), sequences, columns)
        conv_kernel[grid](out, weight.contiguous(), *shared, first, WIDTH=width, DILATION=dilation, ROWS=rows, **sizes)
    # A launch of its own, since several programs read what one of these overwrites.
    conv_state_kernel[len(seq_lens), columns](*shared, KEPT_PAD=triton.next_power_of_2(kept), **sizes)
    return out


def state_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    rates: Tensor | None,
    state: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
) -> Tensor:
    out, (_, heads, panels, size, _) = value.new_empty(value.shape), state.shape
    inputs = [None if x is None else x.contiguous() for x in (query, key, value, log_decay, beta)]
    step = (state, state_slots.contiguous(), query_starts.contiguous(), seq_lens.contiguous())
    sizes = {"HEADS": heads, "KEY_HEADS": key.shape[1], "KEY": size, "VALUE": value.shape[2]}
    sizes["KEY_PAD"] = max(triton.next_power_of_2(size), 16)
    for first, sequences, longest in _phases(counts, len(seq_lens)):
        grid = (sequences, heads, panels)
        if longest > 1 and rates is None and log_decay.shape[2] == 1:
            chunked_scan_kernel[grid](out, *inputs, *step, first, **sizes, ROWS=_TOKENS, num_warps=8, num_stages=1)
        else:
            given = None if rates is None else rates.contiguous()
            scan_kernel[grid](out, *inputs, given, *step, first, **sizes, DECAYS=log_decay.shape[2])
    return out
