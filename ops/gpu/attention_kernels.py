# mypy: disable-error-code="no-untyped-def"
"""Paged flash attention in Triton. Triton reads annotations as its own types, so tensors and numbers have none.

A row is one head of one token. The heads of a GQA group are rows of the same tile, and share each load of K and V.
"""

import triton
import triton.language as tl

from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.ops.gpu.ragged import find_tile

_BLOCK = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _page(cache, page, SIZE: tl.constexpr):
    """Where one head of a block begins. In 8 bits, its scales follow its codes: see ops/quantization/kv_cache.py."""
    return cache + page * ((SIZE + (4 if cache.dtype.element_ty.primitive_bitwidth == 8 else 0)) * _BLOCK)


@triton.jit
def _scales(start, SIZE: tl.constexpr):
    return (start + SIZE * _BLOCK).to(tl.pointer_type(tl.float32))


@triton.jit
def _to_fp8(x):
    """E4M3 is converted by its bits, and arrives as uint8: sm_80 has no instructions for it."""
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    return tl.where(tl.abs(x) < 1 / 64, tl.floor(tl.abs(x) * 512 + 0.5).to(tl.int32), normal) | tl.where(x < 0, 128, 0)


@triton.jit
def _levels(codes):
    """Read as float16, the bits of an E4M3 number are 1/256 of it. `_load_scales` makes up for that."""
    if codes.dtype == tl.uint8:
        wide = codes.to(tl.int32)
        levels = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        levels = codes
    return levels


@triton.jit
def _load_scales(start, at, live, SIZE: tl.constexpr):
    return tl.load(_scales(start, SIZE) + at % _BLOCK, live, 0.0) * (256 if start.dtype.element_ty == tl.uint8 else 1)


@triton.jit
def _store_head(start, offset, at, row, real, SIZE: tl.constexpr):
    if start.dtype.element_ty.primitive_bitwidth == 8:
        MOST: tl.constexpr = 127 if start.dtype.element_ty == tl.int8 else 448
        row = row.to(tl.float32)
        largest = tl.max(tl.abs(row), 0)
        tl.store(_scales(start, SIZE) + offset, largest / MOST + tl.sum(row * 0, 0))  # what is not finite stays so
        row *= MOST / tl.maximum(largest, 1e-30)
        row = tl.floor(row + 0.5) if start.dtype.element_ty == tl.int8 else _to_fp8(row)
    tl.store(start + at, row.to(start.dtype.element_ty), real)


@triton.jit
def write_kv_kernel(
    key, value, key_cache, value_cache, slots, key_token_stride, key_head_stride, value_token_stride, value_head_stride,
    KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        page = slot // _BLOCK * KV_HEADS + head
        offset = slot % _BLOCK
        d = tl.arange(0, KEY_PAD)
        row = tl.load(key + token * key_token_stride + head * key_head_stride + d, d < KEY, 0.0)
        _store_head(_page(key_cache, page, KEY), offset, d * _BLOCK + offset, row, d < KEY, KEY)
        e = tl.arange(0, VALUE_PAD)
        new = tl.load(value + token * value_token_stride + head * value_head_stride + e, e < VALUE, 0.0)
        _store_head(_page(value_cache, page, VALUE), offset, offset * VALUE + e, new, e < VALUE, VALUE)


@triton.jit
def first_visible(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(first, position - WINDOW + 1)
    if CHUNK > 0:
        first = tl.maximum(first, position // CHUNK * CHUNK)
    return first


@triton.jit
def _tanh(x):
    """Near zero, 1 - e cancels; the series does not."""
    e = tl.exp(-2 * tl.abs(x))
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(tl.abs(x) < 0.15, near, tl.where(x < 0, e - 1, 1 - e) / (1 + e))


@triton.jit
def attend(
    queries, real, lowest, highest, first, end, key_cache, value_cache, table, kv_head, scale,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    """Online softmax over the keys [first, end), of which a row sees [lowest, highest]. `queries` point to rows.

    Returns each row's largest score, its sum of weights, and its weighted values, not yet normalized.
    """
    d = tl.arange(0, KEY_PAD)
    e = tl.arange(0, VALUE_PAD)
    query = tl.load(queries[:, None] + d[None, :], real[:, None] & (d < KEY)[None, :], 0.0)
    if LATENT:
        absorbed = tl.load(queries[:, None] + KEY + e[None, :], real[:, None] & (e < VALUE)[None, :], 0.0)
    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, VALUE_PAD], tl.float32)
    for step in range(first // KEYS, tl.cdiv(end, KEYS)):
        at = step * KEYS + tl.arange(0, KEYS)
        # Keys are loaded in whole blocks, which vectorizes. An unwritten slot may hold anything, so scores are
        # selected below, never added to.
        in_table = (at // _BLOCK >= first // _BLOCK) & (at // _BLOCK * _BLOCK < end)
        page = tl.load(table + at // _BLOCK, in_table, 0) * KV_HEADS + kv_head
        key_page = _page(key_cache, page, KEY)
        value_page = _page(value_cache, page, VALUE)
        addresses = (key_page + at % _BLOCK)[None, :] + d[:, None] * _BLOCK
        keys = _levels(tl.load(addresses, in_table[None, :] & (d < KEY)[:, None], 0.0))
        scores = tl.dot(query, keys.to(query.dtype), input_precision="ieee") * scale
        live = (at >= first) & (at < end)
        if key_cache.dtype.element_ty.primitive_bitwidth == 8:
            scores *= _load_scales(key_page, at, live, KEY)[None, :]
        rows = (value_page + at % _BLOCK * VALUE)[:, None] + e[None, :]
        values = tl.load(rows, live[:, None] & (e < VALUE)[None, :], 0.0)
        if value_cache.dtype.element_ty.primitive_bitwidth == 8:
            values = _levels(values).to(tl.float32) * _load_scales(value_page, at, live, VALUE)[:, None]
        if LATENT:
            scores += tl.dot(absorbed, tl.trans(values.to(query.dtype)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = _tanh(scores / SOFTCAP) * SOFTCAP
        seen = live[None, :] & (at[None, :] >= lowest[:, None]) & (at[None, :] <= highest[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights = tl.exp(scores - shift[:, None])
        decay = tl.exp(top - shift)
        sums = tl.dot(weights.to(query.dtype), values.to(query.dtype), sums * decay[:, None], input_precision="ieee")
        top = new_top
        total = total * decay + tl.sum(weights, 1)
    return top, total, sums


@triton.jit
def store_rows(out, token, head, real, top, total, sums, sinks, HEADS: tl.constexpr, VALUE: tl.constexpr):
    """Normalizes what `attend` returned, with the attention sinks."""
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - tl.where(real, top, 0.0))
    e = tl.arange(0, sums.shape[1])
    result = sums / tl.where(real, total, 1.0)[:, None]
    to = out + ((token * HEADS + head) * VALUE)[:, None] + e[None, :]
    tl.store(to, result.to(out.dtype.element_ty), real[:, None] & (e < VALUE)[None, :])


@triton.jit(do_not_specialize=["table_stride", "first_sequence", "end_sequence"])
def prefill_kernel(
    later, out, query, key_cache, value_cache, tables, starts, lengths, sinks, token_stride, head_stride, table_stride,
    first_sequence, end_sequence, scale, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr, SHORT: tl.constexpr, KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    """Chunks of more than SHORT tokens. The grid is (tiles, KV heads). Late tiles see the most keys, and go first."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    sequence, first_row = find_tile(starts, first_sequence, end_sequence, tile, GROUP, ROWS)
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    if (first_row < count * GROUP) & (count > SHORT):
        context = tl.load(lengths + sequence).to(tl.int32) - count
        row = first_row + tl.arange(0, ROWS)
        own = row // GROUP
        head = kv_head * GROUP + row % GROUP
        real = row < count * GROUP
        queries = query + (start + own) * token_stride + head * head_stride
        first = first_visible(context + first_row // GROUP, WINDOW, CHUNK)
        # An encoder's rows see ahead too.
        ahead = 0 if CHUNK >= 0 else WINDOW - 1 if WINDOW > 0 else 2**30
        end = context + tl.minimum((first_row + ROWS - 1) // GROUP + 1 + ahead, count)
        if later is not None:
            ahead = tl.load(later + start + own, real, 0).to(tl.int32)
            end = context + tl.max(tl.where(real, own + ahead, 0), 0) + 1
        top, total, sums = attend(
            queries, real, first_visible(context + own, WINDOW, CHUNK), context + own + ahead, first, end, key_cache,
            value_cache, tables + sequence * table_stride, kv_head, scale, SOFTCAP, KV_HEADS, KEY, VALUE, KEY_PAD,
            VALUE_PAD, ROWS, KEYS, LATENT,
        )  # fmt: skip
        store_rows(out, start + own, head, real, top, total, sums, sinks, KV_HEADS * GROUP, VALUE)
