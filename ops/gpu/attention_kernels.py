# mypy: disable-error-code="no-untyped-def"
"""These Triton functions compute paged flash attention.

A row is one head of one token. The heads of a GQA group are rows of the same tile, and share each
load of K and V. KEY and VALUE are the sizes of a head. A tile has ROWS rows, and meets KEYS keys at
a time.
"""

import triton
import triton.language as tl

from compile_engine.ops.gpu.kv_cache_kernels import BLOCK, levels_of, load_scales, page_start
from compile_engine.ops.gpu.ragged import find_tile


@triton.jit
def first_visible(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    """Returns the position of the first key that a query at `position` sees."""
    first_key = position * 0
    if WINDOW > 0:
        first_key = tl.maximum(first_key, position - WINDOW + 1)
    if CHUNK > 0:
        first_key = tl.maximum(first_key, position // CHUNK * CHUNK)
    return first_key


@triton.jit
def _tanh(x):
    """Uses the Taylor series near zero, where `1 - exp` would cancel."""
    exp = tl.exp(-2 * tl.abs(x))
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(tl.abs(x) < 0.15, series, tl.where(x < 0, exp - 1, 1 - exp) / (1 + exp))


@triton.jit
def attend(
    query_rows,
    row_mask,
    first_seen,
    last_seen,
    first_key,
    end_key,
    key_cache,
    value_cache,
    block_table,
    kv_head,
    scale,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT: tl.constexpr,
):
    """Runs an online softmax over the keys [first_key, end_key), of which each row sees [first_seen, last_seen].

    `query_rows` point to the rows. Returns each row's largest score, its sum of weights, and its
    weighted values, which are not yet normalized.
    """
    key_dims = tl.arange(0, KEY_PAD)
    value_dims = tl.arange(0, VALUE_PAD)
    query_ptrs = query_rows[:, None] + key_dims[None, :]
    query = tl.load(query_ptrs, row_mask[:, None] & (key_dims < KEY)[None, :], 0.0)
    if LATENT:
        latent_ptrs = query_rows[:, None] + KEY + value_dims[None, :]
        latent_query = tl.load(latent_ptrs, row_mask[:, None] & (value_dims < VALUE)[None, :], 0.0)
    max_score = tl.full([ROWS], float("-inf"), tl.float32)
    weight_sum = tl.zeros([ROWS], tl.float32)
    value_sums = tl.zeros([ROWS, VALUE_PAD], tl.float32)
    for step in range(first_key // KEYS, tl.cdiv(end_key, KEYS)):
        positions = step * KEYS + tl.arange(0, KEYS)
        # Keys are loaded in whole blocks, which vectorizes. An unwritten slot may hold anything, so
        # scores are selected below, never added to.
        blocks = positions // BLOCK
        in_table = (blocks >= first_key // BLOCK) & (blocks * BLOCK < end_key)
        pages = tl.load(block_table + blocks, in_table, 0) * KV_HEADS + kv_head
        key_pages = page_start(key_cache, pages, KEY)
        value_pages = page_start(value_cache, pages, VALUE)

        key_ptrs = (key_pages + positions % BLOCK)[None, :] + key_dims[:, None] * BLOCK
        keys = levels_of(tl.load(key_ptrs, in_table[None, :] & (key_dims < KEY)[:, None], 0.0))
        scores = tl.dot(query, keys.to(query.dtype), input_precision="ieee") * scale
        in_range = (positions >= first_key) & (positions < end_key)
        if key_cache.dtype.element_ty.primitive_bitwidth == 8:
            scores *= load_scales(key_pages, positions, in_range, KEY)[None, :]

        value_ptrs = (value_pages + positions % BLOCK * VALUE)[:, None] + value_dims[None, :]
        values = tl.load(value_ptrs, in_range[:, None] & (value_dims < VALUE)[None, :], 0.0)
        if value_cache.dtype.element_ty.primitive_bitwidth == 8:
            values = levels_of(values).to(tl.float32)
            values *= load_scales(value_pages, positions, in_range, VALUE)[:, None]
        if LATENT:
            scores += tl.dot(latent_query, tl.trans(values.to(query.dtype)), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = _tanh(scores / SOFTCAP) * SOFTCAP

        is_seen = in_range[None, :] & (positions[None, :] >= first_seen[:, None])
        is_seen &= positions[None, :] <= last_seen[:, None]
        scores = tl.where(is_seen, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights = tl.exp(scores - shift[:, None])
        rescale = tl.exp(max_score - shift)
        value_sums = tl.dot(
            weights.to(query.dtype), values.to(query.dtype), value_sums * rescale[:, None], input_precision="ieee"
        )
        max_score = new_max
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
    return max_score, weight_sum, value_sums


@triton.jit
def store_rows(
    out, tokens, heads, row_mask, max_score, weight_sum, value_sums, sinks, HEADS: tl.constexpr, VALUE: tl.constexpr
):
    """Normalizes what `attend` returned, with the attention sinks, and stores it."""
    if sinks is not None:
        sink_scores = tl.load(sinks + heads).to(tl.float32)
        weight_sum += tl.exp(sink_scores - tl.where(row_mask, max_score, 0.0))
    value_dims = tl.arange(0, value_sums.shape[1])
    result = value_sums / tl.where(row_mask, weight_sum, 1.0)[:, None]
    out_ptrs = out + ((tokens * HEADS + heads) * VALUE)[:, None] + value_dims[None, :]
    tl.store(out_ptrs, result.to(out.dtype.element_ty), row_mask[:, None] & (value_dims < VALUE)[None, :])


@triton.jit(do_not_specialize=["table_stride", "first_sequence", "end_sequence"])
def prefill_kernel(
    bidirectional_span,
    out,
    query,
    key_cache,
    value_cache,
    block_tables,
    query_starts,
    seq_lens,
    sinks,
    token_stride,
    head_stride,
    table_stride,
    first_sequence,
    end_sequence,
    scale,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    SHORT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT: tl.constexpr,
):
    """Attends for the chunks of more than SHORT tokens. The grid is (tiles, KV heads)."""
    # Late tiles see the most keys, so they go first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    sequence, first_row = find_tile(query_starts, first_sequence, end_sequence, tile, GROUP, ROWS)
    start = tl.load(query_starts + sequence)
    query_len = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    if (first_row < query_len * GROUP) & (query_len > SHORT):
        context_len = tl.load(seq_lens + sequence).to(tl.int32) - query_len
        rows = first_row + tl.arange(0, ROWS)
        tokens = rows // GROUP  # in the chunk
        heads = kv_head * GROUP + rows % GROUP
        row_mask = rows < query_len * GROUP
        query_rows = query + (start + tokens) * token_stride + heads * head_stride

        first_key = first_visible(context_len + first_row // GROUP, WINDOW, CHUNK)
        # An encoder's rows, whose CHUNK is negative, see later keys too.
        if CHUNK >= 0:
            later_keys = 0
        elif WINDOW > 0:
            later_keys = WINDOW - 1
        else:
            later_keys = 2**30
        last_token = (first_row + ROWS - 1) // GROUP
        end_key = context_len + tl.minimum(last_token + 1 + later_keys, query_len)
        if bidirectional_span is not None:
            later_keys = tl.load(bidirectional_span + start + tokens, row_mask, 0).to(tl.int32)
            end_key = context_len + tl.max(tl.where(row_mask, tokens + later_keys, 0), 0) + 1

        positions = context_len + tokens
        max_score, weight_sum, value_sums = attend(
            query_rows=query_rows,
            row_mask=row_mask,
            first_seen=first_visible(positions, WINDOW, CHUNK),
            last_seen=positions + later_keys,
            first_key=first_key,
            end_key=end_key,
            key_cache=key_cache,
            value_cache=value_cache,
            block_table=block_tables + sequence * table_stride,
            kv_head=kv_head,
            scale=scale,
            SOFTCAP=SOFTCAP,
            KV_HEADS=KV_HEADS,
            KEY=KEY,
            VALUE=VALUE,
            KEY_PAD=KEY_PAD,
            VALUE_PAD=VALUE_PAD,
            ROWS=ROWS,
            KEYS=KEYS,
            LATENT=LATENT,
        )
        HEADS: tl.constexpr = KV_HEADS * GROUP
        store_rows(out, start + tokens, heads, row_mask, max_score, weight_sum, value_sums, sinks, HEADS, VALUE)
