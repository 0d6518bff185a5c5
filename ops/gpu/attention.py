"""Launches the attention kernels. See ops/attention.py for what the ops mean."""

from typing import Any

import torch
import triton
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE, WHOLE
from compile_engine.metadata.step import Counts
from compile_engine.ops.attention import value_size_of
from compile_engine.ops.gpu import split_kv_kernels as split_kv
from compile_engine.ops.gpu.attention_kernels import prefill_kernel, write_kv_kernel
from compile_engine.ops.gpu.ragged import num_tiles
from compile_engine.ops.quantization.kv_cache import hadamard, scale_features

# Split-KV (flash-decoding) aims at about this many programs, which is four for each SM of an H100.
_PROGRAMS = 512
# A chunk with no more rows for each KV head has too few tiles to fill a GPU, and is split along its keys.
_SHORT_ROWS = 128


def _padded(size: int) -> int:
    """Tiles are powers of two, and a matmul needs at least 16."""
    return max(triton.next_power_of_2(size), 16)


def _key_size(key_cache: Tensor) -> int:
    return key_cache.shape[2] - scale_features(key_cache.dtype)


def _sizes(key_cache: Tensor, value_cache: Tensor) -> dict[str, Any]:
    assert key_cache.is_contiguous() and value_cache.is_contiguous()
    heads = key_cache.shape[1]
    key = _key_size(key_cache)
    value = value_size_of(value_cache)
    return {"KV_HEADS": heads, "KEY": key, "VALUE": value, "KEY_PAD": _padded(key), "VALUE_PAD": _padded(value)}


def _tiles(query: Tensor, key_cache: Tensor, value_cache: Tensor, is_heavy: bool) -> dict[str, Any]:
    """Wider rows get smaller tiles, which keeps shared memory within the 99 kB of the smallest chips since Ampere."""
    nbytes = _padded(max(_key_size(key_cache), value_size_of(value_cache))) * max(query.itemsize, key_cache.itemsize)
    rows, keys = (64, 64) if nbytes <= 256 else (64, 32) if nbytes <= 512 else (32, 16) if nbytes <= 1024 else (16, 16)
    warps = 4 if nbytes <= 256 else 8
    if query.dtype == torch.float32:  # its matmuls use no tensor cores, and larger tiles spill kilobytes of registers
        rows = 32 if nbytes <= 512 else 16
        keys = max(keys // 2, 16)
        warps = 8
    elif key_cache.itemsize == 1 or is_heavy:  # dequantizing, tanh, windows and spans take registers too
        keys = max(keys // 2, 16)
    tiles = {"ROWS": rows, "KEYS": keys, "LATENT": query.shape[2] > _key_size(key_cache)}
    # Without a stated limit, ptxas spills a few registers to gain occupancy.
    return tiles | {"num_warps": warps, "num_stages": 2, "maxnreg": 255}


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _rotated(heads: Tensor, key_cache: Tensor) -> Tensor:
    """Queries or keys, as the cache's keys are."""
    if key_cache.dtype != torch.int8:
        return dense_rows(heads)
    size = _key_size(key_cache)  # a latent query has more
    return torch.cat((hadamard(heads[..., :size]).to(heads.dtype), heads[..., size:]), -1)


def _as_bytes(*caches: Tensor) -> list[Tensor]:
    return [cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache for cache in caches]


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> Tensor:
    key = _rotated(key, key_cache)
    value = dense_rows(value)
    strides = (*key.stride()[:2], *value.stride()[:2])
    caches = _as_bytes(key_cache, value_cache)
    sizes = _sizes(key_cache, value_cache)
    write_kv_kernel[key.shape[:2]](key, value, *caches, slot_mapping.contiguous(), *strides, **sizes)
    return key.new_empty(1, dtype=torch.float32)


def prefill_attention(query: Tensor, key_cache: Tensor, value_cache: Tensor, *arguments: Any) -> Tensor:
    out = query.new_empty(*query.shape[:2], value_size_of(value_cache))
    _attend(False, out, query, key_cache, value_cache, *arguments)
    return out


def decode_attention(*arguments: Any) -> None:
    _attend(True, *arguments)


def _attend(
    decodes: bool,
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    written: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    counts: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
    softcap: float,
    bidirectional_span: Tensor | None = None,
) -> None:
    step = Counts(*counts.tolist())
    first, end = (0, step.decodes) if decodes else (step.decodes, len(seq_lens))
    if first == end:
        return
    assert out.is_contiguous()
    query = _rotated(query, key_cache)
    tables = dense_rows(block_tables)
    starts = query_starts.contiguous()
    lengths = seq_lens.contiguous()
    kv_heads = key_cache.shape[1]
    group = query.shape[1] // kv_heads
    sizes = _sizes(key_cache, value_cache)
    tiles = _tiles(query, key_cache, value_cache, bool(softcap or window) or bidirectional_span is not None)
    short = 1 if chunk == WHOLE or bidirectional_span is not None else max(_SHORT_ROWS // group, 1)
    rows, longest = (end * group, 1) if decodes else ((len(query) - first) * group, step.longest_prefill)
    tensors = (out, query, *_as_bytes(key_cache, value_cache), tables, starts, lengths, sinks)
    numbers = (*query.stride()[:2], tables.stride(0), first, end, scale, window, chunk, softcap, group)
    if longest > short:
        grid = (num_tiles(rows, end - first, tiles["ROWS"]), kv_heads)
        prefill_kernel[grid](bidirectional_span, *tensors, *numbers, short, **sizes, **tiles)
    # These are bounds, from shapes alone, and so hold for every replay of a CUDA graph.
    each = triton.cdiv(min(longest, short) * group, split_kv.ROWS)
    row_tiles = min((end - first) * each, num_tiles(rows, end - first, split_kv.ROWS))
    budget = -(-_PROGRAMS // kv_heads)
    splits = min(triton.cdiv(tables.shape[1] * BLOCK_SIZE, split_kv.KEYS_PER_SPLIT), split_kv.MAX_SPLITS)
    items = min(row_tiles + budget, row_tiles * splits)
    merged = min(2 * budget, row_tiles * splits)
    plan = query.new_empty(end - first, split_kv.PLAN_COLUMNS, dtype=torch.int32)
    partials = query.new_empty(merged, kv_heads, split_kv.ROWS, sizes["VALUE"] + 2, dtype=torch.float32)
    del tiles["ROWS"]
    split_kv.plan_kernel[(1,)](plan, starts, lengths, first, end, budget, window, chunk, group, short)
    split_kv.split_kernel[items, kv_heads](partials, plan, *tensors, *numbers, **sizes, **tiles)
    if splits > 1:
        widths = (sizes["VALUE"], sizes["VALUE_PAD"])
        split_kv.merge_kernel[merged, kv_heads](
            partials, plan, out, starts, sinks, first, end, group, kv_heads, *widths
        )
