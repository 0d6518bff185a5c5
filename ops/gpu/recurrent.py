"""Launches the kernels of recurrent layers. See ops/recurrent.py for what the ops mean."""

import triton
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.gpu.attention import dense_rows
from compile_engine.ops.gpu.ragged import num_tiles
from compile_engine.ops.gpu.recurrent_kernels import chunked_scan_kernel, conv_kernel, conv_state_kernel, scan_kernel

_CHANNELS = 128
_TOKENS = 16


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
    sizes = {"CHANNELS": channels, "KEPT": kept, "COLUMNS": _CHANNELS}
    columns = triton.cdiv(channels, _CHANNELS)
    decodes = Counts(*counts.tolist()).decodes
    end = len(seq_lens)
    for first, rows, tiles in (
        (0, 1, decodes),
        (decodes, _TOKENS, num_tiles(len(x) - decodes, end - decodes, _TOKENS)),
    ):
        if tiles:
            conv_kernel[tiles, columns](out, weight.contiguous(), *shared, first, end, width, dilation, rows, **sizes)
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
    out = value.new_empty(value.shape)
    (_, heads, panels, size, _) = state.shape
    inputs = [None if x is None else x.contiguous() for x in (query, key, value, log_decay, beta)]
    step = (state, state_slots.contiguous(), query_starts.contiguous(), seq_lens.contiguous())
    sizes = {"HEADS": heads, "KEY_HEADS": key.shape[1], "KEY": size, "VALUE": value.shape[2]}
    sizes["KEY_PAD"] = max(triton.next_power_of_2(size), 16)
    (decodes, longest, *_) = counts.tolist()
    given = None if rates is None else rates.contiguous()
    if longest > 1 and rates is None and log_decay.shape[2] == 1:  # one decay a head
        grid = (len(seq_lens) - decodes, heads, panels)
        longest = 1
        chunked_scan_kernel[grid](
            out, *inputs, *step, decodes, **sizes, ROWS=_TOKENS, SLICE=16, num_warps=8, num_stages=1, maxnreg=255
        )
    grid = (len(seq_lens), heads, panels)
    scan_kernel[grid](out, *inputs, given, *step, max(longest, 1), **sizes, DECAYS=log_decay.shape[2])
    return out
