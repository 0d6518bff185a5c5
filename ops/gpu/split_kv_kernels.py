# mypy: disable-error-code="no-untyped-def"
"""These kernels compute split-KV attention (flash-decoding), for decodes and chunks of up to SHORT tokens, like drafts.

Each sequence gets splits by its share of the step's keys. An item is one split of one tile of a
sequence's rows. The device plans the items, so the same launches serve any lengths.
"""

import triton
import triton.language as tl

from compile_engine.ops.gpu.attention_kernels import attend, first_visible, store_rows
from compile_engine.ops.gpu.ragged import SEQUENCES_AT_ONCE

ROWS = 16
MAX_SPLITS = 32
KEYS_PER_SPLIT = 128
PLAN_COLUMNS = 3

# A kernel can read only those globals that are constexpr.
_ROWS = tl.constexpr(ROWS)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_KEYS_PER_SPLIT = tl.constexpr(KEYS_PER_SPLIT)
_PLAN_COLUMNS = tl.constexpr(PLAN_COLUMNS)

# The plan has a row for each sequence, with these columns.
_ITEMS_END = tl.constexpr(0)  # where its items end
_MERGED_END = tl.constexpr(1)  # where they end among the items that need a merge
_SPLITS = tl.constexpr(2)


@triton.jit
def _tiles_and_keys(
    query_starts,
    seq_lens,
    sequences,
    end_sequence,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    SHORT: tl.constexpr,
):
    """Returns how many tiles of rows each of these sequences has here, and how many keys it sees."""
    ends = tl.load(query_starts + sequences + 1, sequences < end_sequence, 0)
    starts = tl.load(query_starts + sequences, sequences < end_sequence, 0)
    query_len = (ends - starts).to(tl.int32)
    seq_len = tl.load(seq_lens + sequences, sequences < end_sequence, 0).to(tl.int32)
    num_tiles = tl.where(query_len <= SHORT, tl.cdiv(query_len * GROUP, _ROWS), 0)
    num_keys = seq_len - first_visible(seq_len - query_len, WINDOW, CHUNK)
    return num_tiles, num_keys


@triton.jit(do_not_specialize=["first_sequence", "end_sequence", "budget"])
def plan_kernel(
    plan,
    query_starts,
    seq_lens,
    first_sequence,
    end_sequence,
    budget,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    SHORT: tl.constexpr,
):
    """Fills the plan, in one program.

    There are at most `budget` more items than tiles, and at most twice `budget` items that need a
    merge.
    """
    total_keys = tl.zeros([], tl.int64)
    for base in range(first_sequence, end_sequence, SEQUENCES_AT_ONCE):
        sequences = base + tl.arange(0, SEQUENCES_AT_ONCE)
        tiles, keys = _tiles_and_keys(query_starts, seq_lens, sequences, end_sequence, WINDOW, CHUNK, GROUP, SHORT)
        total_keys += tl.sum(tiles.to(tl.int64) * keys, 0)
    keys_per_split = tl.maximum(tl.cdiv(total_keys, budget), _KEYS_PER_SPLIT)

    items_before = first_sequence * 0
    merged_before = first_sequence * 0
    for base in range(first_sequence, end_sequence, SEQUENCES_AT_ONCE):
        sequences = base + tl.arange(0, SEQUENCES_AT_ONCE)
        tiles, keys = _tiles_and_keys(query_starts, seq_lens, sequences, end_sequence, WINDOW, CHUNK, GROUP, SHORT)
        splits = tl.minimum(tl.cdiv(keys, keys_per_split), _MAX_SPLITS).to(tl.int32)
        plan_rows = plan + (sequences - first_sequence) * _PLAN_COLUMNS
        items = tiles * splits
        merged = tl.where(splits > 1, items, 0)
        tl.store(plan_rows + _ITEMS_END, items_before + tl.cumsum(items, 0), sequences < end_sequence)
        tl.store(plan_rows + _MERGED_END, merged_before + tl.cumsum(merged, 0), sequences < end_sequence)
        tl.store(plan_rows + _SPLITS, splits, sequences < end_sequence)
        items_before += tl.sum(items, 0)
        merged_before += tl.sum(merged, 0)


@triton.jit
def _find_plan_row(ends_column, num_sequences):
    """Returns the row of the plan whose items, by this column, include the program's."""
    rows_before = num_sequences * 0
    for base in range(0, num_sequences, SEQUENCES_AT_ONCE):
        rows = base + tl.arange(0, SEQUENCES_AT_ONCE)
        ends = tl.load(ends_column + rows * _PLAN_COLUMNS, rows < num_sequences, 2**30)
        rows_before += tl.sum((ends <= tl.program_id(0)).to(tl.int32), 0)
    return rows_before


@triton.jit(do_not_specialize=["table_stride", "first_sequence", "end_sequence"])
def split_kernel(
    partials,
    plan,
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
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_PAD: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT: tl.constexpr,
):
    """Attends for one item. The grid is (items, KV heads). A sequence of one split goes straight to `out`.

    `partials` is `[items to merge, KV heads, ROWS, VALUE + 2]`: weighted values, the largest score,
    the weights' sum.
    """
    program = tl.program_id(0)
    num_sequences = end_sequence - first_sequence
    num_items = tl.load(plan + (num_sequences - 1) * _PLAN_COLUMNS + _ITEMS_END)
    if program < num_items:
        plan_index = _find_plan_row(plan + _ITEMS_END, num_sequences)
        kv_head = tl.program_id(1)
        sequence = (first_sequence + plan_index).to(tl.int64)
        plan_row = plan + plan_index * _PLAN_COLUMNS
        start = tl.load(query_starts + sequence)
        seq_len = tl.load(seq_lens + sequence).to(tl.int32)
        query_len = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
        splits = tl.load(plan_row + _SPLITS)
        items_left = tl.load(plan_row + _ITEMS_END) - program
        item = tl.cdiv(query_len * GROUP, _ROWS) * splits - items_left  # in the sequence

        rows = item // splits * _ROWS + tl.arange(0, _ROWS)
        tokens = rows // GROUP  # in the chunk
        heads = kv_head * GROUP + rows % GROUP
        row_mask = rows < query_len * GROUP
        context_len = seq_len - query_len
        first_key = first_visible(context_len, WINDOW, CHUNK)
        positions = context_len + tokens
        split_size = tl.cdiv(tl.cdiv(seq_len, KEYS) - first_key // KEYS, splits) * KEYS
        split_start = first_key // KEYS * KEYS + item % splits * split_size
        max_score, weight_sum, value_sums = attend(
            query_rows=query + (start + tokens) * token_stride + heads * head_stride,
            row_mask=row_mask,
            first_seen=first_visible(positions, WINDOW, CHUNK),
            last_seen=positions,
            first_key=tl.maximum(split_start, first_key),
            end_key=tl.minimum(split_start + split_size, seq_len),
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
            ROWS=_ROWS,
            KEYS=KEYS,
            LATENT=LATENT,
        )

        if splits == 1:
            HEADS: tl.constexpr = KV_HEADS * GROUP
            store_rows(out, start + tokens, heads, row_mask, max_score, weight_sum, value_sums, sinks, HEADS, VALUE)
        else:
            value_dims = tl.arange(0, VALUE_PAD)
            merged_item = tl.load(plan_row + _MERGED_END) - items_left
            partial_rows = (merged_item * KV_HEADS + kv_head) * _ROWS + tl.arange(0, _ROWS)
            partial_ptrs = partials + partial_rows * (VALUE + 2)
            sum_ptrs = partial_ptrs[:, None] + value_dims[None, :]
            tl.store(sum_ptrs, value_sums, row_mask[:, None] & (value_dims < VALUE)[None, :])
            tl.store(partial_ptrs + VALUE, max_score, row_mask)
            tl.store(partial_ptrs + VALUE + 1, weight_sum, row_mask)


@triton.jit(do_not_specialize=["first_sequence", "end_sequence"])
def merge_kernel(
    partials,
    plan,
    out,
    query_starts,
    sinks,
    first_sequence,
    end_sequence,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PAD: tl.constexpr,
):
    """Merges the partial softmaxes. The grid is (items to merge, KV heads), and a tile's items share out its rows."""
    program = tl.program_id(0)
    num_sequences = end_sequence - first_sequence
    num_merged = tl.load(plan + (num_sequences - 1) * _PLAN_COLUMNS + _MERGED_END)
    if program < num_merged:
        plan_index = _find_plan_row(plan + _MERGED_END, num_sequences)
        kv_head = tl.program_id(1)
        sequence = first_sequence + plan_index
        plan_row = plan + plan_index * _PLAN_COLUMNS
        start = tl.load(query_starts + sequence)
        num_splits = tl.load(plan_row + _SPLITS)
        num_rows = (tl.load(query_starts + sequence + 1) - start).to(tl.int32) * GROUP
        num_items = tl.cdiv(num_rows, _ROWS) * num_splits
        item = num_items - (tl.load(plan_row + _MERGED_END) - program)  # in the sequence

        splits = tl.arange(0, _MAX_SPLITS)
        value_dims = tl.arange(0, VALUE_PAD)
        first_row = item // num_splits * _ROWS
        split = item % num_splits
        # These are the first rows, in `partials`, of each split of this tile.
        partial_starts = ((program - split + splits) * KV_HEADS + kv_head) * _ROWS
        for row in range(first_row + split, tl.minimum(first_row + _ROWS, num_rows), num_splits):
            partial_ptrs = partials + (partial_starts + row - first_row) * (VALUE + 2)
            head = kv_head * GROUP + row % GROUP
            max_scores = tl.load(partial_ptrs + VALUE, splits < num_splits, float("-inf"))
            max_score = tl.max(max_scores, 0)
            rescales = tl.exp(max_scores - max_score)
            weight_sums = tl.load(partial_ptrs + VALUE + 1, splits < num_splits, 0.0)
            weight_sum = tl.sum(rescales * weight_sums, 0)
            if sinks is not None:
                weight_sum += tl.exp(tl.load(sinks + head).to(tl.float32) - max_score)
            sum_ptrs = partial_ptrs[:, None] + value_dims[None, :]
            value_sums = tl.load(sum_ptrs, (splits < num_splits)[:, None] & (value_dims < VALUE)[None, :], 0.0)
            result = (tl.sum(value_sums * rescales[:, None], 0) / weight_sum).to(out.dtype.element_ty)
            out_row = (start + row // GROUP) * (KV_HEADS * GROUP) + head
            tl.store(out + out_row * VALUE + value_dims, result, value_dims < VALUE)
