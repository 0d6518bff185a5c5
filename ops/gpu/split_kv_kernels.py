# mypy: disable-error-code="no-untyped-def"
"""Split-KV attention (flash-decoding), for decodes and for chunks of up to SHORT tokens, such as drafts.

Each sequence gets splits by its share of the step's keys. An item is one split of one tile of a sequence's rows. The
device plans them, so the same launches serve any lengths.
"""

import triton
import triton.language as tl

from compile_engine.ops.gpu.attention_kernels import attend, first_visible, store_rows
from compile_engine.ops.gpu.ragged import SCANNED

ROWS = 16
MAX_SPLITS = 32
KEYS_PER_SPLIT = 128
_ROWS, _MAX_SPLITS, _KEYS_PER_SPLIT = map(tl.constexpr, (ROWS, MAX_SPLITS, KEYS_PER_SPLIT))
# The plan's columns, for each sequence: where its items end, the same among those that need a merge, and its splits.
PLAN_COLUMNS = 3
_ITEMS, _MERGED, _SPLITS, _COLUMNS = map(tl.constexpr, range(PLAN_COLUMNS + 1))


@triton.jit
def _work(starts, lengths, i, end, WINDOW: tl.constexpr, CHUNK: tl.constexpr, GROUP: tl.constexpr, SHORT: tl.constexpr):
    """These sequences' tiles of rows, and their keys."""
    count = (tl.load(starts + i + 1, i < end, 0) - tl.load(starts + i, i < end, 0)).to(tl.int32)
    length = tl.load(lengths + i, i < end, 0).to(tl.int32)
    tiles = tl.where(count <= SHORT, tl.cdiv(count * GROUP, _ROWS), 0)
    return tiles, length - first_visible(length - count, WINDOW, CHUNK)


@triton.jit(do_not_specialize=["first", "end", "budget"])
def plan_kernel(
    plan, starts, lengths, first, end, budget, WINDOW: tl.constexpr, CHUNK: tl.constexpr, GROUP: tl.constexpr,
    SHORT: tl.constexpr,
):  # fmt: skip
    """One program. There are at most `budget` more items than tiles, and twice `budget` that need a merge."""
    work = tl.zeros([], tl.int64)
    for base in range(first, end, SCANNED):
        tiles, keys = _work(starts, lengths, base + tl.arange(0, SCANNED), end, WINDOW, CHUNK, GROUP, SHORT)
        work += tl.sum(tiles.to(tl.int64) * keys, 0)
    span = tl.maximum(tl.cdiv(work, budget), _KEYS_PER_SPLIT)
    items = first * 0
    merged = first * 0
    for base in range(first, end, SCANNED):
        i = base + tl.arange(0, SCANNED)
        tiles, keys = _work(starts, lengths, i, end, WINDOW, CHUNK, GROUP, SHORT)
        splits = tl.minimum(tl.cdiv(keys, span), _MAX_SPLITS).to(tl.int32)
        to = plan + (i - first) * _COLUMNS
        own = tiles * splits
        own_merged = tl.where(splits > 1, tiles * splits, 0)
        tl.store(to + _ITEMS, items + tl.cumsum(own, 0), i < end)
        tl.store(to + _MERGED, merged + tl.cumsum(own_merged, 0), i < end)
        tl.store(to + _SPLITS, splits, i < end)
        items += tl.sum(own, 0)
        merged += tl.sum(own_merged, 0)


@triton.jit
def _owner(ends, sequences):
    """Whose item this program has, counted from the first sequence."""
    passed = sequences * 0
    for base in range(0, sequences, SCANNED):
        i = base + tl.arange(0, SCANNED)
        passed += tl.sum((tl.load(ends + i * _COLUMNS, i < sequences, 2**30) <= tl.program_id(0)).to(tl.int32), 0)
    return passed


@triton.jit(do_not_specialize=["table_stride", "first_sequence", "end_sequence"])
def split_kernel(
    partials, plan, out, query, key_cache, value_cache, tables, starts, lengths, sinks, token_stride, head_stride,
    table_stride, first_sequence, end_sequence, scale, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr, KEYS: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    """The grid is (items, KV heads). A sequence of one split goes straight to `out`.

    `partials` is `[items to merge, KV heads, ROWS, VALUE + 2]`: weighted values, the largest score, the weights' sum.
    """
    if tl.program_id(0) < tl.load(plan + (end_sequence - first_sequence - 1) * _COLUMNS + _ITEMS):
        number = _owner(plan + _ITEMS, end_sequence - first_sequence)
        kv_head = tl.program_id(1)
        sequence = (first_sequence + number).to(tl.int64)
        planned = plan + number * _COLUMNS
        start = tl.load(starts + sequence)
        length = tl.load(lengths + sequence).to(tl.int32)
        count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
        splits = tl.load(planned + _SPLITS)
        from_end = tl.load(planned + _ITEMS) - tl.program_id(0)
        item = tl.cdiv(count * GROUP, _ROWS) * splits - from_end
        row = item // splits * _ROWS + tl.arange(0, _ROWS)
        own = row // GROUP
        head = kv_head * GROUP + row % GROUP
        real = row < count * GROUP
        lowest = first_visible(length - count, WINDOW, CHUNK)
        position = length - count + own
        split_size = tl.cdiv(tl.cdiv(length, KEYS) - lowest // KEYS, splits) * KEYS
        begin = lowest // KEYS * KEYS + item % splits * split_size
        top, total, sums = attend(
            query + (start + own) * token_stride + head * head_stride, real, first_visible(position, WINDOW, CHUNK),
            position, tl.maximum(begin, lowest), tl.minimum(begin + split_size, length), key_cache, value_cache,
            tables + sequence * table_stride, kv_head, scale, SOFTCAP, KV_HEADS, KEY, VALUE, KEY_PAD, VALUE_PAD, _ROWS,
            KEYS, LATENT,
        )  # fmt: skip
        if splits == 1:
            store_rows(out, start + own, head, real, top, total, sums, sinks, KV_HEADS * GROUP, VALUE)
        else:
            e = tl.arange(0, VALUE_PAD)
            merged = tl.load(planned + _MERGED) - from_end
            to = partials + ((merged * KV_HEADS + kv_head) * _ROWS + tl.arange(0, _ROWS)) * (VALUE + 2)
            tl.store(to[:, None] + e[None, :], sums, real[:, None] & (e < VALUE)[None, :])
            tl.store(to + VALUE, top, real)
            tl.store(to + VALUE + 1, total, real)


@triton.jit(do_not_specialize=["first_sequence", "end_sequence"])
def merge_kernel(
    partials, plan, out, starts, sinks, first_sequence, end_sequence, GROUP: tl.constexpr, KV_HEADS: tl.constexpr,
    VALUE: tl.constexpr, VALUE_PAD: tl.constexpr,
):  # fmt: skip
    """Merges the partial softmaxes. The grid is (items to merge, KV heads), and a tile's items share out its rows."""
    if tl.program_id(0) < tl.load(plan + (end_sequence - first_sequence - 1) * _COLUMNS + _MERGED):
        number = _owner(plan + _MERGED, end_sequence - first_sequence)
        kv_head = tl.program_id(1)
        sequence = first_sequence + number
        planned = plan + number * _COLUMNS
        start = tl.load(starts + sequence)
        splits = tl.load(planned + _SPLITS)
        rows = (tl.load(starts + sequence + 1) - start).to(tl.int32) * GROUP
        item = tl.cdiv(rows, _ROWS) * splits - (tl.load(planned + _MERGED) - tl.program_id(0))
        split = tl.arange(0, _MAX_SPLITS)
        e = tl.arange(0, VALUE_PAD)
        first_row = item // splits * _ROWS
        tiles = ((tl.program_id(0) - item % splits + split) * KV_HEADS + kv_head) * _ROWS
        for row in range(first_row + item % splits, tl.minimum(first_row + _ROWS, rows), splits):
            at = partials + (tiles + row - first_row) * (VALUE + 2)
            head = kv_head * GROUP + row % GROUP
            tops = tl.load(at + VALUE, split < splits, float("-inf"))
            top = tl.max(tops, 0)
            weights = tl.exp(tops - top)
            total = tl.sum(weights * tl.load(at + VALUE + 1, split < splits, 0.0), 0)
            if sinks is not None:
                total += tl.exp(tl.load(sinks + head).to(tl.float32) - top)
            sums = tl.load(at[:, None] + e[None, :], (split < splits)[:, None] & (e < VALUE)[None, :], 0.0)
            result = (tl.sum(sums * weights[:, None], 0) / total).to(out.dtype.element_ty)
            tl.store(out + ((start + row // GROUP) * (KV_HEADS * GROUP) + head) * VALUE + e, result, e < VALUE)
