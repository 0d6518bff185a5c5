"""This module launches the attention kernels. See ops/attention.py for what the ops mean."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE, WHOLE
from compile_engine.metadata.step import Counts
from compile_engine.ops.attention import AttentionArguments, key_size_of, new_output, value_size_of
from compile_engine.ops.gpu import split_kv_kernels as split_kv
from compile_engine.ops.gpu.attention_kernels import prefill_kernel
from compile_engine.ops.gpu.kv_cache_kernels import write_kv_kernel
from compile_engine.ops.gpu.ragged import num_tiles
from compile_engine.ops.gpu.strides import dense_rows
from compile_engine.ops.quantization.kv_cache import hadamard

# Split-KV (flash-decoding) aims at about this many programs, which is four for each SM of an H100.
_TARGET_PROGRAMS = 512
# A chunk with no more rows for each KV head has too few tiles to fill a GPU, and is split along its
# keys.
_SHORT_ROWS = 128


class _Tile(NamedTuple):
    rows: int
    keys: int
    num_warps: int


class _Chunks(NamedTuple):
    """A _Chunks describes the chunks that one op attends for: the step's decodes, or its prefills."""

    first_sequence: int
    end_sequence: int
    num_tokens: int  # an upper bound
    max_query_len: int


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> Tensor:
    key = _rotated(key, key_cache)
    value = dense_rows(value)
    write_kv_kernel[key.shape[:2]](
        key=key,
        value=value,
        key_cache=_fp8_as_bytes(key_cache),
        value_cache=_fp8_as_bytes(value_cache),
        slots=slot_mapping.contiguous(),
        key_token_stride=key.stride(0),
        key_head_stride=key.stride(1),
        value_token_stride=value.stride(0),
        value_head_stride=value.stride(1),
        **_cache_sizes(key_cache, value_cache),
    )
    return key.new_empty(1, dtype=torch.float32)


def prefill_attention(*arguments: Any) -> Tensor:
    args = AttentionArguments(*arguments)
    out = new_output(args.query, args.key_cache, args.value_cache)
    counts = Counts(*args.counts.tolist())
    prefills = _Chunks(
        first_sequence=counts.decodes,
        end_sequence=len(args.seq_lens),
        num_tokens=len(args.query) - counts.decodes,
        max_query_len=counts.longest_prefill,
    )
    _attend(out, args, prefills)
    return out


def decode_attention(out: Tensor, *arguments: Any) -> None:
    args = AttentionArguments(*arguments)
    num_decodes = Counts(*args.counts.tolist()).decodes
    decodes = _Chunks(first_sequence=0, end_sequence=num_decodes, num_tokens=num_decodes, max_query_len=1)
    _attend(out, args, decodes)


def _attend(out: Tensor, args: AttentionArguments, chunks: _Chunks) -> None:
    """Gives the long chunks to the prefill kernel, and the short ones to split-KV. Each kernel skips the others."""
    num_sequences = chunks.end_sequence - chunks.first_sequence
    if not num_sequences:
        return
    assert out.is_contiguous()
    tile = _choose_tile(args)
    shared = _shared_arguments(out, args, chunks, tile)
    group = shared["GROUP"]
    # Split-KV is causal, so it takes no bidirectional chunk of several tokens.
    is_bidirectional = args.chunk == WHOLE or args.bidirectional_span is not None
    max_short_len = 1 if is_bidirectional else max(_SHORT_ROWS // group, 1)
    if chunks.max_query_len > max_short_len:
        row_tiles = num_tiles(chunks.num_tokens * group, num_sequences, tile.rows)
        prefill_kernel[row_tiles, shared["KV_HEADS"]](
            bidirectional_span=args.bidirectional_span,
            SHORT=max_short_len,
            ROWS=tile.rows,
            **shared,
        )
    _attend_split_kv(shared, chunks, max_short_len)


def _shared_arguments(out: Tensor, args: AttentionArguments, chunks: _Chunks, tile: _Tile) -> dict[str, Any]:
    """Returns the arguments that `prefill_kernel` and `split_kernel` both take."""
    query = _rotated(args.query, args.key_cache)
    block_tables = dense_rows(args.block_tables)
    return {
        "out": out,
        "query": query,
        "key_cache": _fp8_as_bytes(args.key_cache),
        "value_cache": _fp8_as_bytes(args.value_cache),
        "block_tables": block_tables,
        "query_starts": args.query_starts.contiguous(),
        "seq_lens": args.seq_lens.contiguous(),
        "sinks": args.sinks,
        "token_stride": query.stride(0),
        "head_stride": query.stride(1),
        "table_stride": block_tables.stride(0),
        "first_sequence": chunks.first_sequence,
        "end_sequence": chunks.end_sequence,
        "scale": args.scale,
        "WINDOW": args.window,
        "CHUNK": args.chunk,
        "SOFTCAP": args.softcap,
        "GROUP": query.shape[1] // args.key_cache.shape[1],
        **_cache_sizes(args.key_cache, args.value_cache),
        "KEYS": tile.keys,
        "LATENT": query.shape[2] > key_size_of(args.key_cache),
        "num_warps": tile.num_warps,
        "num_stages": 2,
        "maxnreg": 255,  # Without a stated limit, ptxas spills a few registers to gain occupancy.
    }


def _attend_split_kv(shared: dict[str, Any], chunks: _Chunks, max_short_len: int) -> None:
    """Plans the splits, attends for each, and merges them.

    The grids are bounds, from shapes alone, and so hold for every replay of a CUDA graph.
    """
    num_sequences = chunks.end_sequence - chunks.first_sequence
    kv_heads = shared["KV_HEADS"]
    group = shared["GROUP"]
    tiles_per_sequence = triton.cdiv(min(chunks.max_query_len, max_short_len) * group, split_kv.ROWS)
    ragged_tiles = num_tiles(chunks.num_tokens * group, num_sequences, split_kv.ROWS)
    row_tiles = min(num_sequences * tiles_per_sequence, ragged_tiles)
    budget = -(-_TARGET_PROGRAMS // kv_heads)
    max_seq_len = shared["block_tables"].shape[1] * BLOCK_SIZE
    max_splits = min(triton.cdiv(max_seq_len, split_kv.KEYS_PER_SPLIT), split_kv.MAX_SPLITS)
    max_items = min(row_tiles + budget, row_tiles * max_splits)
    max_merged = min(2 * budget, row_tiles * max_splits)

    query = shared["query"]
    plan = query.new_empty(num_sequences, split_kv.PLAN_COLUMNS, dtype=torch.int32)
    partials = query.new_empty(max_merged, kv_heads, split_kv.ROWS, shared["VALUE"] + 2, dtype=torch.float32)
    split_kv.plan_kernel[(1,)](
        plan=plan,
        query_starts=shared["query_starts"],
        seq_lens=shared["seq_lens"],
        first_sequence=chunks.first_sequence,
        end_sequence=chunks.end_sequence,
        budget=budget,
        WINDOW=shared["WINDOW"],
        CHUNK=shared["CHUNK"],
        GROUP=group,
        SHORT=max_short_len,
    )
    split_kv.split_kernel[max_items, kv_heads](partials=partials, plan=plan, **shared)
    if max_splits > 1:
        split_kv.merge_kernel[max_merged, kv_heads](
            partials=partials,
            plan=plan,
            out=shared["out"],
            query_starts=shared["query_starts"],
            sinks=shared["sinks"],
            first_sequence=chunks.first_sequence,
            end_sequence=chunks.end_sequence,
            GROUP=group,
            KV_HEADS=kv_heads,
            VALUE=shared["VALUE"],
            VALUE_PAD=shared["VALUE_PAD"],
        )


def _choose_tile(args: AttentionArguments) -> _Tile:
    """Gives wider rows smaller tiles, to keep shared memory within the 99 kB of the smallest chips since Ampere."""
    head_size = max(key_size_of(args.key_cache), value_size_of(args.value_cache))
    row_bytes = _padded(head_size) * max(args.query.itemsize, args.key_cache.itemsize)
    if row_bytes <= 256:
        tile = _Tile(rows=64, keys=64, num_warps=4)
    elif row_bytes <= 512:
        tile = _Tile(rows=64, keys=32, num_warps=8)
    elif row_bytes <= 1024:
        tile = _Tile(rows=32, keys=16, num_warps=8)
    else:
        tile = _Tile(rows=16, keys=16, num_warps=8)

    fewer_keys = max(tile.keys // 2, 16)
    if args.query.dtype == torch.float32:
        # Its matmuls use no tensor cores, and larger tiles spill kilobytes of registers.
        return _Tile(rows=32 if row_bytes <= 512 else 16, keys=fewer_keys, num_warps=8)
    if args.key_cache.itemsize == 1 or args.softcap or args.window or args.bidirectional_span is not None:
        # Dequantizing, tanh, windows and spans take registers too.
        return tile._replace(keys=fewer_keys)
    return tile


def _cache_sizes(key_cache: Tensor, value_cache: Tensor) -> dict[str, int]:
    assert key_cache.is_contiguous() and value_cache.is_contiguous()
    key_size = key_size_of(key_cache)
    value_size = value_size_of(value_cache)
    return {
        "KV_HEADS": key_cache.shape[1],
        "KEY": key_size,
        "VALUE": value_size,
        "KEY_PAD": _padded(key_size),
        "VALUE_PAD": _padded(value_size),
    }


def _padded(size: int) -> int:
    """Returns a tile's extent for this size. It is a power of two, and a matmul needs at least 16."""
    return max(triton.next_power_of_2(size), 16)


def _rotated(heads: Tensor, key_cache: Tensor) -> Tensor:
    """Returns queries or keys with dense rows, and Hadamard-rotated if the cache's keys are."""
    if key_cache.dtype != torch.int8:
        return dense_rows(heads)
    key_size = key_size_of(key_cache)  # a latent query has more features
    rotated = hadamard(heads[..., :key_size]).to(heads.dtype)
    return torch.cat((rotated, heads[..., key_size:]), -1)


def _fp8_as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache
