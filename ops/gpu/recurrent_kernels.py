# mypy: disable-error-code="no-untyped-def"
"""These kernels compute short convolutions and scans, in float32.

A scan's program keeps one panel of one head's matrix in registers. KEY and VALUE are the sizes of a
head.
"""

import triton
import triton.language as tl

from compile_engine.ops.gpu.ragged import find_tile
from compile_engine.ops.recurrent import STATE_PANEL

_PANEL = tl.constexpr(STATE_PANEL)


@triton.jit
def _load_sequence(state_slots, query_starts, seq_lens, sequence):
    """Returns a sequence's slot, its first row, its number of tokens, and whether its slot holds its past."""
    slot = tl.load(state_slots + sequence)
    start = tl.load(query_starts + sequence)
    query_len = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    has_past = (slot >= 0) & (tl.load(seq_lens + sequence) > query_len)
    return slot, start, query_len, has_past


@triton.jit
def _count(counts, sequence):
    """Returns a sequence's number of replayed or of uncommitted tokens, which is 0 without a tape."""
    if counts is None:
        count = 0
    else:
        count = tl.load(counts + sequence).to(tl.int32)
    return count


@triton.jit
def record_kernel(
    x,
    section,
    state_slots,
    query_starts,
    num_uncommitted,
    x_stride,
    slot_stride,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Copies the uncommitted rows of `x` to their section of the tape. The grid is (sequences, tiles of features)."""
    sequence = tl.program_id(0)
    count = _count(num_uncommitted, sequence)
    first_row = tl.load(query_starts + sequence + 1) - count
    section += tl.load(state_slots + sequence) * slot_stride
    features = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for row in range(count):
        values = tl.load(x + (first_row + row) * x_stride + features, features < FEATURES)
        tl.store(section + row * FEATURES + features, values.to(tl.float32), features < FEATURES)


@triton.jit
def _conv_inputs(
    chunk, past, x_stride, tokens, channels, query_len, has_past, CHANNELS: tl.constexpr, STATE_LEN: tl.constexpr
):
    """Returns a convolution's inputs at these tokens of a chunk. The negative ones are in `past`, its state."""
    channel_mask = (channels < CHANNELS)[None, :]
    chunk_ptrs = chunk + tokens[:, None].to(tl.int64) * x_stride + channels[None, :]
    in_chunk = (tokens >= 0) & (tokens < query_len)
    from_chunk = tl.load(chunk_ptrs, channel_mask & in_chunk[:, None], 0.0)
    past_ptrs = past + (STATE_LEN + tokens)[:, None] * CHANNELS + channels[None, :]
    in_past = (tokens < 0) & has_past
    from_past = tl.load(past_ptrs, channel_mask & in_past[:, None], 0.0)
    return from_chunk.to(tl.float32) + from_past


@triton.jit(do_not_specialize=["first_sequence", "end_sequence"])
def conv_kernel(
    out,
    weight,
    x,
    state,
    state_slots,
    query_starts,
    seq_lens,
    x_stride,
    first_sequence,
    end_sequence,
    WIDTH: tl.constexpr,
    DILATION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_LEN: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Convolves one tile. The grid is (tiles of the tokens, tiles of the channels).

    With ROWS of 1, all sequences are decodes.
    """
    if ROWS == 1:
        sequence = tl.program_id(0)
        first_token = 0
    else:
        sequence, first_token = find_tile(query_starts, first_sequence, end_sequence, tl.program_id(0), 1, ROWS)
    slot, start, query_len, has_past = _load_sequence(state_slots, query_starts, seq_lens, sequence)
    if first_token < query_len:
        tokens = first_token + tl.arange(0, ROWS)
        channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        chunk = x + start * x_stride
        past = state + slot * (STATE_LEN * CHANNELS)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(WIDTH):
            sources = tokens - (WIDTH - 1 - tap) * DILATION
            inputs = _conv_inputs(chunk, past, x_stride, sources, channels, query_len, has_past, CHANNELS, STATE_LEN)
            weights = tl.load(weight + channels * WIDTH + tap, channels < CHANNELS, 0.0)
            sums += inputs * weights.to(tl.float32)[None, :]
        out_ptrs = out + (start + tokens)[:, None] * CHANNELS + channels[None, :]
        result = sums.to(out.dtype.element_ty)
        tl.store(out_ptrs, result, (tokens < query_len)[:, None] & (channels < CHANNELS)[None, :])


@triton.jit
def conv_state_kernel(
    x,
    state,
    state_slots,
    query_starts,
    seq_lens,
    x_stride,
    num_uncommitted,
    num_replayed,
    slot_stride,
    STATE_LEN_PAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_LEN: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Keeps each sequence's last committed inputs as its state. The grid is (sequences, tiles of the channels).

    With `num_replayed`, `x` is the tape.
    """
    slot, start, query_len, has_past = _load_sequence(state_slots, query_starts, seq_lens, tl.program_id(0))
    if num_replayed is None:
        chunk = x + start * x_stride
        query_len -= _count(num_uncommitted, tl.program_id(0))
    else:
        chunk = x + slot * slot_stride
        query_len = _count(num_replayed, tl.program_id(0))
    if (slot >= 0) & (query_len > 0):
        rows = tl.arange(0, STATE_LEN_PAD)
        channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        past = state + slot * (STATE_LEN * CHANNELS)
        sources = query_len - STATE_LEN + rows
        inputs = _conv_inputs(chunk, past, x_stride, sources, channels, query_len, has_past, CHANNELS, STATE_LEN)
        # The state's rows move up, so all must be read before any is written.
        tl.debug_barrier()
        past_ptrs = past + rows[:, None] * CHANNELS + channels[None, :]
        tl.store(past_ptrs, inputs, (rows < STATE_LEN)[:, None] & (channels < CHANNELS)[None, :])


@triton.jit
def _panel_start(state, slot, HEADS: tl.constexpr, KEY: tl.constexpr):
    """Returns where this program's panel begins."""
    panel = (slot * HEADS + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    return state + panel * (KEY * _PANEL)


@triton.jit
def _sliced_dot(left, right):
    """Computes a matmul whose depth is cut into slices, along the first axis. Uncut, it would spill registers."""
    return tl.sum(tl.dot(left, right, input_precision="ieee"), 0)


@triton.jit(do_not_specialize=["max_query_len"])
def scan_kernel(
    out,
    query,
    key,
    value,
    log_decay,
    beta,
    rates,
    state,
    state_slots,
    query_starts,
    seq_lens,
    num_uncommitted,
    num_replayed,
    slot_stride,
    max_query_len,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    DECAYS: tl.constexpr,
):
    """Scans the chunks of up to `max_query_len` tokens, and those with drafts, token by token.

    The grid is (sequences, heads, panels). With `num_replayed`, the inputs are the tape's sections,
    and there is no result.
    """
    slot, start, query_len, has_past = _load_sequence(state_slots, query_starts, seq_lens, tl.program_id(0))
    if num_replayed is None:
        num_committed = query_len - _count(num_uncommitted, tl.program_id(0))
        if (query_len > max_query_len) & (num_committed == query_len):
            return
    else:
        query_len = _count(num_replayed, tl.program_id(0))
        num_committed = query_len
        start *= 0
        query += slot * slot_stride
        key += slot * slot_stride
        value += slot * slot_stride
        log_decay += slot * slot_stride
        if beta is not None:
            beta += slot * slot_stride
    if query_len == 0:
        return
    head = tl.program_id(1)
    key_dims = tl.arange(0, KEY_PAD)
    value_dims = tl.program_id(2) * _PANEL + tl.arange(0, _PANEL)
    panel_ptrs = _panel_start(state, slot, HEADS, KEY) + key_dims[:, None] * _PANEL + tl.arange(0, _PANEL)[None, :]
    key_mask = key_dims < KEY
    matrix = tl.load(panel_ptrs, key_mask[:, None] & has_past, 0.0)
    if rates is not None:
        rate_ptrs = rates + (head * KEY + key_dims)[:, None] * VALUE + value_dims[None, :]
        panel_rates = tl.load(rate_ptrs, key_mask[:, None] & (value_dims < VALUE)[None, :], 0.0).to(tl.float32)

    for token in range(query_len):
        row = (start + token) * HEADS + head
        key_row = (start + token) * KEY_HEADS + head // (HEADS // KEY_HEADS)
        token_query = tl.load(query + key_row * KEY + key_dims, key_mask, 0.0).to(tl.float32)[:, None]
        token_key = tl.load(key + key_row * KEY + key_dims, key_mask, 0.0).to(tl.float32)[:, None]
        added = tl.load(value + row * VALUE + value_dims, value_dims < VALUE, 0.0).to(tl.float32)
        if rates is not None:
            time_steps = tl.load(log_decay + row * VALUE + value_dims, value_dims < VALUE, 0.0).to(tl.float32)
            matrix *= tl.exp(time_steps[None, :] * panel_rates)
        else:
            log_decays = tl.load(log_decay + row * DECAYS + key_dims % DECAYS).to(tl.float32)
            matrix *= tl.exp(log_decays)[:, None]
        if beta is not None:
            retrieved = tl.sum(token_key * matrix, 0)
            added = (added - retrieved) * tl.load(beta + row).to(tl.float32)
        matrix += token_key * added[None, :]
        if num_replayed is None:
            out_ptrs = out + row * VALUE + value_dims
            tl.store(out_ptrs, tl.sum(token_query * matrix, 0).to(out.dtype.element_ty), value_dims < VALUE)
        if token == num_committed - 1:
            tl.store(panel_ptrs, matrix, key_mask[:, None] & (slot >= 0))


@triton.jit(do_not_specialize=["first_sequence"])
def chunked_scan_kernel(
    out,
    query,
    key,
    value,
    log_decay,
    beta,
    state,
    state_slots,
    query_starts,
    seq_lens,
    num_uncommitted,
    first_sequence,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
):
    """Scans ROWS tokens at a time, as matmuls: within a tile it is attention, and between tiles a recurrence.

    The grid is (sequences, heads, panels). Queries and keys are `[slices, ROWS, SLICE]`, for
    `_sliced_dot`.
    """
    sequence = first_sequence + tl.program_id(0)
    slot, start, query_len, has_past = _load_sequence(state_slots, query_starts, seq_lens, sequence)
    if (query_len <= 1) | (_count(num_uncommitted, sequence) > 0):  # scan_kernel takes these
        return
    head = tl.program_id(1)
    value_dims = tl.program_id(2) * _PANEL + tl.arange(0, _PANEL)
    in_tile = tl.arange(0, ROWS)
    key_dims = tl.arange(0, KEY_PAD // SLICE)[:, None] * SLICE + tl.arange(0, SLICE)[None, :]
    panel_rows = _panel_start(state, slot, HEADS, KEY) + key_dims[:, :, None] * _PANEL
    panel_ptrs = panel_rows + tl.arange(0, _PANEL)[None, None, :]
    matrix = tl.load(panel_ptrs, (key_dims < KEY)[:, :, None] & has_past, 0.0)
    is_earlier = in_tile[None, :] < in_tile[:, None]
    is_last = in_tile == ROWS - 1

    for base in range(0, query_len, ROWS):
        row_mask = base + in_tile < query_len
        tokens = start + base + in_tile
        rows = tokens * HEADS + head
        key_rows = tokens * KEY_HEADS + head // (HEADS // KEY_HEADS)
        key_mask = row_mask[None, :, None] & (key_dims < KEY)[:, None, :]
        value_mask = row_mask[:, None] & (value_dims < VALUE)[None, :]
        key_offsets = key_rows[None, :, None] * KEY + key_dims[:, None, :]
        keys = tl.load(key + key_offsets, key_mask, 0.0).to(tl.float32)
        added = tl.load(value + rows[:, None] * VALUE + value_dims[None, :], value_mask, 0.0).to(tl.float32)
        log_decays = tl.load(log_decay + rows, row_mask, 0.0).to(tl.float32)

        # The decay from the tile's start to each token, and from each column's token to each row's.
        # The second has sums of its own, since differences of the first one's would cancel.
        decay_from_start = tl.exp(tl.cumsum(log_decays, 0))
        decay_between = tl.exp(tl.cumsum(tl.where(is_earlier, log_decays[:, None], 0.0), 0))
        decay_between = tl.where(in_tile[None, :] <= in_tile[:, None], decay_between, 0.0)
        if beta is not None:
            betas = tl.load(beta + rows, row_mask, 0.0).to(tl.float32)[:, None]
            added = betas * (added - decay_from_start[:, None] * _sliced_dot(keys, matrix))
            overlap = tl.where(is_earlier, betas * decay_between * _sliced_dot(keys, tl.trans(keys, 0, 2, 1)), 0.0)
            # This is forward substitution: later keys retrieve some of what each token adds.
            for token in range(ROWS - 1):
                is_token = in_tile == token
                token_added = tl.sum(tl.where(is_token[:, None], added, 0.0), 0)
                token_overlap = tl.sum(tl.where(is_token[None, :], overlap, 0.0), 1)
                added -= token_overlap[:, None] * token_added[None, :]

        queries = tl.load(query + key_offsets, key_mask, 0.0).to(tl.float32)
        scores = decay_between * _sliced_dot(queries, tl.trans(keys, 0, 2, 1))
        from_matrix = decay_from_start[:, None] * _sliced_dot(queries, matrix)
        result = tl.dot(scores, added, from_matrix, input_precision="ieee")
        out_ptrs = out + rows[:, None] * VALUE + value_dims[None, :]
        tl.store(out_ptrs, result.to(out.dtype.element_ty), value_mask)

        decay_to_end = tl.sum(tl.where(is_last[:, None], decay_between, 0.0), 0)
        decayed = tl.broadcast_to((added * decay_to_end[:, None])[None, :, :], KEY_PAD // SLICE, ROWS, _PANEL)
        matrix = tl.dot(
            tl.trans(keys, 0, 2, 1), decayed, matrix * tl.exp(tl.sum(log_decays, 0)), input_precision="ieee"
        )
    tl.store(panel_ptrs, matrix, (key_dims < KEY)[:, :, None] & (slot >= 0))
