# mypy: disable-error-code="no-untyped-def"
"""Paged flash attention in Triton. Triton reads annotations as its own types, so tensors and numbers have none.

A row is one head of one token. The heads of a GQA group are rows of the same tile, and share each load of K and V.
"""

import triton
import triton.language as tl

from compile_engine.metadata.plan import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _page(cache, page, SIZE: tl.constexpr):
    """Where one head of a block begins. In int8, its scales follow its codes: see ops/int8_kv.py."""
    return cache + page * ((SIZE + (4 if cache.dtype.element_ty == tl.int8 else 0)) * _BLOCK)


@triton.jit
def _scales(start, SIZE: tl.constexpr):
    return (start + SIZE * _BLOCK).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_head(start, offset, at, row, real, SIZE: tl.constexpr):
    if start.dtype.element_ty == tl.int8:
        row = row.to(tl.float32)
        largest = tl.max(tl.abs(row), 0)
        tl.store(_scales(start, SIZE) + offset, largest / 127 + tl.sum(row * 0, 0))  # what is not finite stays so
        row = tl.floor(row * (127 / tl.maximum(largest, 1e-30)) + 0.5)
    tl.store(start + at, row.to(start.dtype.element_ty), real)


@triton.jit
def write_kv_kernel(
    key, value, key_cache, value_cache, slots, key_token_stride, key_head_stride, value_token_stride, value_head_stride,
    KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + token)
    if slot >= 0:
        page, offset = slot // _BLOCK * KV_HEADS + head, slot % _BLOCK
        d = tl.arange(0, KEY_PAD)
        row = tl.load(key + token * key_token_stride + head * key_head_stride + d, d < KEY, 0.0)
        _store_head(_page(key_cache, page, KEY), offset, d * _BLOCK + offset, row, d < KEY, KEY)
        e = tl.arange(0, VALUE_PAD)
        new = tl.load(value + token * value_token_stride + head * value_head_stride + e, e < VALUE, 0.0)
        _store_head(_page(value_cache, page, VALUE), offset, offset * VALUE + e, new, e < VALUE, VALUE)


@triton.jit
def _first_visible(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(first, position - WINDOW + 1)
    if CHUNK > 0:
        first = tl.maximum(first, position // CHUNK * CHUNK)
    return first


@triton.jit
def _tanh(x):
    """Near zero, 1 - e cancels; the series does not."""
    e, square = tl.exp(-2 * tl.abs(x)), x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(tl.abs(x) < 0.15, near, tl.where(x < 0, e - 1, 1 - e) / (1 + e))


@triton.jit
def _attend(
    queries, real, lowest, highest, first, end, key_cache, value_cache, table, kv_head, scale,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    """Online softmax over the keys [first, end), of which a row sees [lowest, highest]. `queries` point to rows.

    Returns each row's largest score, its sum of weights, and its weighted values, not yet normalized.
    """
    d, e = tl.arange(0, KEY_PAD), tl.arange(0, VALUE_PAD)
    query = tl.load(queries[:, None] + d[None, :], real[:, None] & (d < KEY)[None, :], 0.0)
    if LATENT:
        absorbed = tl.load(queries[:, None] + KEY + e[None, :], real[:, None] & (e < VALUE)[None, :], 0.0)
    top = tl.full([ROWS], float("-inf"), tl.float32)
    total, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, VALUE_PAD], tl.float32)
    for step in range(first // KEYS, tl.cdiv(end, KEYS)):
        at = step * KEYS + tl.arange(0, KEYS)
        # Keys are loaded in whole blocks, which vectorizes. An unwritten slot may hold anything, so scores are
        # selected below, never added to.
        in_table = (at // _BLOCK >= first // _BLOCK) & (at // _BLOCK * _BLOCK < end)
        page = tl.load(table + at // _BLOCK, in_table, 0) * KV_HEADS + kv_head
        key_page, value_page = _page(key_cache, page, KEY), _page(value_cache, page, VALUE)
        addresses = (key_page + at % _BLOCK)[None, :] + d[:, None] * _BLOCK
        keys = tl.load(addresses, in_table[None, :] & (d < KEY)[:, None], 0.0)
        scores = tl.dot(query, keys.to(query.dtype), input_precision="ieee") * scale
        live = (at >= first) & (at < end)
        if key_cache.dtype.element_ty == tl.int8:
            scores *= tl.load(_scales(key_page, KEY) + at % _BLOCK, live, 0.0)[None, :]
        rows = (value_page + at % _BLOCK * VALUE)[:, None] + e[None, :]
        values = tl.load(rows, live[:, None] & (e < VALUE)[None, :], 0.0)
        if value_cache.dtype.element_ty == tl.int8:
            values = values.to(tl.float32) * tl.load(_scales(value_page, VALUE) + at % _BLOCK, live, 0.0)[:, None]
        if LATENT:
            scores += tl.dot(absorbed, tl.trans(values.to(query.dtype)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = _tanh(scores / SOFTCAP) * SOFTCAP
        seen = live[None, :] & (at[None, :] >= lowest[:, None]) & (at[None, :] <= highest[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        sums = tl.dot(weights.to(query.dtype), values.to(query.dtype), sums * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    return top, total, sums


@triton.jit(do_not_specialize=["table_stride", "num_decodes"])
def prefill_kernel(
    out, query, key_cache, value_cache, tables, starts, lengths, sinks, token_stride, head_stride, table_stride,
    num_decodes, scale, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr, GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of the longest chunk, prefills, KV heads). Late tiles see the most keys, and start first."""
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    sequence, kv_head = (num_decodes + tl.program_id(1)).to(tl.int64), tl.program_id(2)
    start = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    if first_row < count * GROUP:
        context = tl.load(lengths + sequence).to(tl.int32) - count
        row = first_row + tl.arange(0, ROWS)
        own, head, real = row // GROUP, kv_head * GROUP + row % GROUP, row < count * GROUP
        e, queries = tl.arange(0, VALUE_PAD), query + (start + own) * token_stride + head * head_stride
        first = _first_visible(context + first_row // GROUP, WINDOW, CHUNK)
        # An encoder's rows see ahead too.
        ahead = 0 if CHUNK >= 0 else WINDOW - 1 if WINDOW > 0 else 2**30
        end = context + tl.minimum((first_row + ROWS - 1) // GROUP + 1 + ahead, count)
        top, total, sums = _attend(
            queries, real, _first_visible(context + own, WINDOW, CHUNK), context + own + ahead, first, end, key_cache,
            value_cache, tables + sequence * table_stride, kv_head, scale, SOFTCAP, KV_HEADS, KEY, VALUE, KEY_PAD,
            VALUE_PAD, ROWS, KEYS, LATENT,
        )  # fmt: skip
        if sinks is not None:
            total += tl.exp(tl.load(sinks + head).to(tl.float32) - tl.where(real, top, 0.0))
        result = sums / tl.where(real, total, 1.0)[:, None]
        to = out + (((start + own) * (KV_HEADS * GROUP) + head) * VALUE)[:, None] + e[None, :]
        tl.store(to, result.to(out.dtype.element_ty), real[:, None] & (e < VALUE)[None, :])


@triton.jit(do_not_specialize=["table_stride"])
def decode_kernel(
    partials, query, key_cache, value_cache, tables, lengths, token_stride, head_stride, table_stride, scale,
    WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, LATENT: tl.constexpr,
):  # fmt: skip
    """Split-KV (flash-decoding). The grid is (decodes, KV heads * tiles of a GQA group, splits of the keys).

    `partials` is `[decodes, heads, splits, VALUE + 2]`: the weighted values, the largest score and the sum of weights.
    """
    sequence, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    kv_head, member = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * ROWS + tl.arange(0, ROWS)
    head, real = kv_head * GROUP + member, member < GROUP
    length = tl.load(lengths + sequence).to(tl.int32)
    lowest = _first_visible(length - 1, WINDOW, CHUNK)
    split_size = tl.cdiv(tl.cdiv(length, KEYS) - lowest // KEYS, splits) * KEYS
    begin = lowest // KEYS * KEYS + split * split_size
    e, queries = tl.arange(0, VALUE_PAD), query + sequence * token_stride + head * head_stride
    first, end = tl.maximum(begin, lowest), tl.minimum(begin + split_size, length)
    top, total, sums = _attend(
        queries, real, member * 0, member * 0 + length, first, end, key_cache, value_cache,
        tables + sequence * table_stride, kv_head, scale, SOFTCAP, KV_HEADS, KEY, VALUE, KEY_PAD, VALUE_PAD, ROWS, KEYS,
        LATENT,
    )  # fmt: skip
    to = partials + ((sequence * (KV_HEADS * GROUP) + head) * splits + split) * (VALUE + 2)
    tl.store(to[:, None] + e[None, :], sums, real[:, None] & (e < VALUE)[None, :])
    tl.store(to + VALUE, top, real)
    tl.store(to + VALUE + 1, total, real)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(out, partials, sinks, splits, VALUE: tl.constexpr, VALUE_PAD: tl.constexpr, MAX_SPLITS: tl.constexpr):
    """Merges the splits' partial softmaxes and adds the attention sinks. The grid is (decodes, heads)."""
    head = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    split, e = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_PAD)
    at = partials + (row * splits + split) * (VALUE + 2)
    tops = tl.load(at + VALUE, split < splits, float("-inf"))
    top = tl.max(tops, 0)
    weights = tl.exp(tops - top)
    total = tl.sum(weights * tl.load(at + VALUE + 1, split < splits, 0.0), 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - top)
    sums = tl.load(at[:, None] + e[None, :], (split < splits)[:, None] & (e < VALUE)[None, :], 0.0)
    result = tl.sum(sums * weights[:, None], 0) / total
    tl.store(out + row * VALUE + e, result.to(out.dtype.element_ty), e < VALUE)
