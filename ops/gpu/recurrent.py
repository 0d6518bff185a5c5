"""This module launches the kernels of recurrent layers. See ops/recurrent.py for what the ops mean."""

import triton
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.gpu.ragged import num_tiles
from compile_engine.ops.gpu.recurrent_kernels import (
    chunked_scan_kernel,
    conv_kernel,
    conv_state_kernel,
    record_kernel,
    scan_kernel,
)
from compile_engine.ops.gpu.strides import dense_rows
from compile_engine.ops.recurrent import tape_sections

_TILE_CHANNELS = 128
_TILE_TOKENS = 16
_RECORDED_FEATURES = 1024  # by one program


def _record(rows: Tensor, section: Tensor, state_slots: Tensor, query_starts: Tensor, num_uncommitted: Tensor) -> None:
    """Puts an input's uncommitted rows, each of which is dense, on its section of the tape."""
    features = section[0, 0].numel()
    record_kernel[len(state_slots), triton.cdiv(features, _RECORDED_FEATURES)](
        x=rows,
        section=section,
        state_slots=state_slots.contiguous(),
        query_starts=query_starts.contiguous(),
        num_uncommitted=num_uncommitted,
        x_stride=rows.stride(0),
        slot_stride=section.stride(0),
        FEATURES=features,
        COLUMNS=_RECORDED_FEATURES,
    )


def causal_conv(
    x: Tensor,
    weight: Tensor,
    dilation: int,
    state: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
    tape: Tensor | None = None,
    num_replayed: Tensor | None = None,
    num_uncommitted: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(x.shape)
    x = dense_rows(x)
    channels, width = weight.shape
    state_len = state.shape[1]
    channel_tiles = triton.cdiv(channels, _TILE_CHANNELS)
    num_sequences = len(seq_lens)
    num_decodes = Counts(*counts.tolist()).decodes
    shared = {
        "x": x,
        "state": state,
        "state_slots": state_slots.contiguous(),
        "query_starts": query_starts.contiguous(),
        "seq_lens": seq_lens.contiguous(),
        "x_stride": x.stride(0),
        "CHANNELS": channels,
        "STATE_LEN": state_len,
        "COLUMNS": _TILE_CHANNELS,
    }

    def convolve(first_sequence: int, token_tiles: int, tile_tokens: int) -> None:
        if token_tiles:
            conv_kernel[token_tiles, channel_tiles](
                out=out,
                weight=weight.contiguous(),
                first_sequence=first_sequence,
                end_sequence=num_sequences,
                WIDTH=width,
                DILATION=dilation,
                ROWS=tile_tokens,
                **shared,
            )

    def commit(**arguments: object) -> None:
        padded_len = triton.next_power_of_2(state_len)
        conv_state_kernel[num_sequences, channel_tiles](STATE_LEN_PAD=padded_len, **shared | arguments)

    if tape is not None:
        commit(x=tape, x_stride=channels, slot_stride=tape.stride(0), num_replayed=num_replayed, num_uncommitted=None)
    convolve(first_sequence=0, token_tiles=num_decodes, tile_tokens=1)
    prefill_tiles = num_tiles(len(x) - num_decodes, num_sequences - num_decodes, _TILE_TOKENS)
    convolve(first_sequence=num_decodes, token_tiles=prefill_tiles, tile_tokens=_TILE_TOKENS)
    # The state is advanced in a launch of its own, since several programs read what one of them
    # would overwrite.
    commit(slot_stride=0, num_replayed=None, num_uncommitted=num_uncommitted)
    if tape is not None and num_uncommitted is not None:
        _record(x, tape_sections(tape, [x])[0], state_slots, query_starts, num_uncommitted)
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
    tape: Tensor | None = None,
    num_replayed: Tensor | None = None,
    num_uncommitted: Tensor | None = None,
) -> Tensor:
    out = value.new_empty(value.shape)
    _, heads, panels, key_size, _ = state.shape
    step = Counts(*counts.tolist())
    named = {"query": query, "key": key, "value": value, "log_decay": log_decay, "beta": beta}
    inputs = {name: rows.contiguous() for name, rows in named.items() if rows is not None}
    shared = {
        "out": out,
        "beta": None,
        **inputs,
        "num_uncommitted": num_uncommitted,
        "state": state,
        "state_slots": state_slots.contiguous(),
        "query_starts": query_starts.contiguous(),
        "seq_lens": seq_lens.contiguous(),
        "HEADS": heads,
        "KEY_HEADS": key.shape[1],
        "KEY": key_size,
        "VALUE": value.shape[2],
        "KEY_PAD": max(triton.next_power_of_2(key_size), 16),
    }

    def scan_by_token(**arguments: object) -> None:
        scan_kernel[len(seq_lens), heads, panels](
            rates=None if rates is None else rates.contiguous(),
            DECAYS=log_decay.shape[2],
            **shared | arguments,
            maxnreg=255,  # or ptxas spills, to fit more programs on an sm_80
        )

    sections = {}
    if tape is not None:
        sections = dict(zip(inputs, tape_sections(tape, list(inputs.values())), strict=True))
        scan_by_token(num_replayed=num_replayed, slot_stride=tape.stride(0), max_query_len=0, **sections)

    # With one decay a head, prefills take the matmul form, and only single tokens and drafts are
    # left to `scan_kernel`.
    max_query_len = max(step.longest_prefill, 1)
    if max_query_len > 1 and rates is None and log_decay.shape[2] == 1:
        chunked_scan_kernel[len(seq_lens) - step.decodes, heads, panels](
            first_sequence=step.decodes,
            ROWS=_TILE_TOKENS,
            SLICE=16,
            **shared,
            num_warps=8,
            num_stages=1,
            maxnreg=255,
        )
        max_query_len = 1
    scan_by_token(num_replayed=None, slot_stride=0, max_query_len=max_query_len)
    for name, section in sections.items():
        assert num_uncommitted is not None
        _record(inputs[name], section, state_slots, query_starts, num_uncommitted)
    return out
