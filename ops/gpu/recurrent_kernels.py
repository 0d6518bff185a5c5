# mypy: disable-error-code="no-untyped-def"
"""Short convolutions and scans in Triton, in float32. A scan's program keeps one panel of one head in registers."""

import triton
import triton.language as tl

from compile_engine.ops.gpu.ragged import find_tile
from compile_engine.ops.recurrent import STATE_PANEL

_PANEL = tl.constexpr(STATE_PANEL)


@triton.jit
def _sequence(slots, starts, lengths, sequence):
    """Its slot, its first row, its number of tokens, and whether its slot holds its past."""
    slot = tl.load(slots + sequence)
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    return slot, start, count, (slot >= 0) & (tl.load(lengths + sequence) > count)


@triton.jit
def _inputs(rows, past, stride, t, c, count, has_past, CHANNELS: tl.constexpr, KEPT: tl.constexpr):
    """A convolution's inputs at the tokens t, of which the negative ones are in the state."""
    live = (c < CHANNELS)[None, :]
    new = tl.load(rows + t[:, None].to(tl.int64) * stride + c[None, :], live & ((t >= 0) & (t < count))[:, None], 0.0)
    old = tl.load(past + (KEPT + t)[:, None] * CHANNELS + c[None, :], live & ((t < 0) & has_past)[:, None], 0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize=["first", "end"])
def conv_kernel(
    out, weight, x, state, slots, starts, lengths, stride, first, end, WIDTH: tl.constexpr, DILATION: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of the tokens, tiles of the channels). With ROWS of 1, all sequences are decodes."""
    if ROWS == 1:
        sequence = tl.program_id(0)
        first_token = 0
    else:
        sequence, first_token = find_tile(starts, first, end, tl.program_id(0), 1, ROWS)
    slot, start, count, has_past = _sequence(slots, starts, lengths, sequence)
    if first_token < count:
        t = first_token + tl.arange(0, ROWS)
        c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        rows = x + start * stride
        past = state + slot * (KEPT * CHANNELS)
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(WIDTH):
            inputs = _inputs(rows, past, stride, t - (WIDTH - 1 - tap) * DILATION, c, count, has_past, CHANNELS, KEPT)
            sums += inputs * tl.load(weight + c * WIDTH + tap, c < CHANNELS, 0.0).to(tl.float32)[None, :]
        to = out + (start + t)[:, None] * CHANNELS + c[None, :]
        tl.store(to, sums.to(out.dtype.element_ty), (t < count)[:, None] & (c < CHANNELS)[None, :])


@triton.jit
def conv_state_kernel(
    x, state, slots, starts, lengths, stride, KEPT_PAD: tl.constexpr, CHANNELS: tl.constexpr, KEPT: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (sequences, tiles of the channels)."""
    slot, start, count, has_past = _sequence(slots, starts, lengths, tl.program_id(0))
    if (slot >= 0) & (count > 0):
        i = tl.arange(0, KEPT_PAD)
        c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        past = state + slot * (KEPT * CHANNELS)
        last = _inputs(x + start * stride, past, stride, count - KEPT + i, c, count, has_past, CHANNELS, KEPT)
        tl.debug_barrier()  # the rows move up
        tl.store(past + i[:, None] * CHANNELS + c[None, :], last, (i < KEPT)[:, None] & (c < CHANNELS)[None, :])


@triton.jit
def _panel(state, slot, HEADS: tl.constexpr, KEY: tl.constexpr):
    """Where this program's panel begins."""
    return state + ((slot * HEADS + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)) * (KEY * _PANEL)


@triton.jit
def _sliced_dot(left, right):
    """A matmul whose depth is cut into slices, which come first. Whole, its operands would spill registers."""
    return tl.sum(tl.dot(left, right, input_precision="ieee"), 0)


@triton.jit(do_not_specialize=["longest"])
def scan_kernel(
    out, query, key, value, log_decay, beta, rates, state, slots, starts, lengths, longest, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, DECAYS: tl.constexpr,
):  # fmt: skip
    """Token by token, for chunks of up to `longest`. The grid is (sequences, heads, panels)."""
    slot, start, count, has_past = _sequence(slots, starts, lengths, tl.program_id(0))
    if (count == 0) | (count > longest):
        return
    head = tl.program_id(1)
    d = tl.arange(0, KEY_PAD)
    e = tl.program_id(2) * _PANEL + tl.arange(0, _PANEL)
    panel = _panel(state, slot, HEADS, KEY) + d[:, None] * _PANEL + tl.arange(0, _PANEL)[None, :]
    matrix = tl.load(panel, (d < KEY)[:, None] & has_past, 0.0)
    if rates is not None:
        at = rates + (head * KEY + d)[:, None] * VALUE + e[None, :]
        own_rates = tl.load(at, (d < KEY)[:, None] & (e < VALUE)[None, :], 0.0).to(tl.float32)
    for t in range(count):
        row = (start + t) * HEADS + head
        key_row = (start + t) * KEY_HEADS + head // (HEADS // KEY_HEADS)
        q = tl.load(query + key_row * KEY + d, d < KEY, 0.0).to(tl.float32)[:, None]
        k = tl.load(key + key_row * KEY + d, d < KEY, 0.0).to(tl.float32)[:, None]
        added = tl.load(value + row * VALUE + e, e < VALUE, 0.0).to(tl.float32)
        if rates is not None:
            matrix *= tl.exp(tl.load(log_decay + row * VALUE + e, e < VALUE, 0.0).to(tl.float32)[None, :] * own_rates)
        else:
            matrix *= tl.exp(tl.load(log_decay + row * DECAYS + d % DECAYS).to(tl.float32))[:, None]
        if beta is not None:
            added = (added - tl.sum(k * matrix, 0)) * tl.load(beta + row).to(tl.float32)
        matrix += k * added[None, :]
        tl.store(out + row * VALUE + e, tl.sum(q * matrix, 0).to(out.dtype.element_ty), e < VALUE)
    tl.store(panel, matrix, (d < KEY)[:, None] & (slot >= 0))


@triton.jit(do_not_specialize=["first"])
def chunked_scan_kernel(
    out, query, key, value, log_decay, beta, state, slots, starts, lengths, first, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, ROWS: tl.constexpr,
    SLICE: tl.constexpr,
):  # fmt: skip
    """ROWS tokens at a time, as matmuls: within a chunk it is attention, and between chunks a recurrence."""
    slot, start, count, has_past = _sequence(slots, starts, lengths, first + tl.program_id(0))
    if count <= 1:  # the other kernel's
        return
    head = tl.program_id(1)
    e = tl.program_id(2) * _PANEL + tl.arange(0, _PANEL)
    i = tl.arange(0, ROWS)
    d = tl.arange(0, KEY_PAD // SLICE)[:, None] * SLICE + tl.arange(0, SLICE)[None, :]
    panel = _panel(state, slot, HEADS, KEY) + d[:, :, None] * _PANEL + tl.arange(0, _PANEL)[None, None, :]
    matrix = tl.load(panel, (d < KEY)[:, :, None] & has_past, 0.0)
    earlier = i[None, :] < i[:, None]
    last = i == ROWS - 1
    for base in range(0, count, ROWS):
        real = base + i < count
        token = start + base + i
        row = token * HEADS + head
        key_row = token * KEY_HEADS + head // (HEADS // KEY_HEADS)
        features = real[None, :, None] & (d < KEY)[:, None, :]
        columns = real[:, None] & (e < VALUE)[None, :]
        at = key_row[None, :, None] * KEY + d[:, None, :]
        k = tl.load(key + at, features, 0.0).to(tl.float32)
        added = tl.load(value + row[:, None] * VALUE + e[None, :], columns, 0.0).to(tl.float32)
        logs = tl.load(log_decay + row, real, 0.0).to(tl.float32)
        # From the chunk's start to each token, and from token j to token i. Differences of the first would cancel.
        since_start = tl.exp(tl.cumsum(logs, 0))
        between = tl.exp(tl.cumsum(tl.where(earlier, logs[:, None], 0.0), 0))
        between = tl.where(i[None, :] <= i[:, None], between, 0.0)
        if beta is not None:
            betas = tl.load(beta + row, real, 0.0).to(tl.float32)[:, None]
            added = betas * (added - since_start[:, None] * _sliced_dot(k, matrix))
            overlap = tl.where(earlier, betas * between * _sliced_dot(k, tl.trans(k, 0, 2, 1)), 0.0)
            for j in range(ROWS - 1):  # forward substitution: later keys retrieve some of what token j adds
                settled = tl.sum(tl.where((i == j)[:, None], added, 0.0), 0)
                added -= tl.sum(tl.where((i == j)[None, :], overlap, 0.0), 1)[:, None] * settled[None, :]
        q = tl.load(query + at, features, 0.0).to(tl.float32)
        scores = between * _sliced_dot(q, tl.trans(k, 0, 2, 1))
        result = tl.dot(scores, added, since_start[:, None] * _sliced_dot(q, matrix), "ieee")
        tl.store(out + row[:, None] * VALUE + e[None, :], result.to(out.dtype.element_ty), columns)
        to_end = tl.sum(tl.where(last[:, None], between, 0.0), 0)
        kept = tl.broadcast_to((added * to_end[:, None])[None, :, :], KEY_PAD // SLICE, ROWS, _PANEL)
        matrix = tl.dot(tl.trans(k, 0, 2, 1), kept, matrix * tl.exp(tl.sum(logs, 0)), "ieee")
    tl.store(panel, matrix, (d < KEY)[:, :, None] & (slot >= 0))
