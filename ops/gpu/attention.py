"""Launches the attention kernels. See ops/attention.py for what the ops mean."""

from typing import Any

import torch
import triton
from torch import Tensor

from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.metadata.step import Counts
from compile_engine.ops.attention import value_size_of
from compile_engine.ops.gpu.attention_kernels import decode_kernel, merge_kernel, prefill_kernel, write_kv_kernel
from compile_engine.ops.int8_kv import hadamard, scale_features

# Split-KV (flash-decoding) aims at about this many programs, which is four for each SM of an H100.
_PROGRAMS = 512
_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 128


def _padded(size: int) -> int:
    """Tiles are powers of two, and a matmul needs at least 16."""
    return max(triton.next_power_of_2(size), 16)


def _key_size(key_cache: Tensor) -> int:
    return key_cache.shape[2] - scale_features(key_cache.dtype)


def _sizes(key_cache: Tensor, value_cache: Tensor) -> dict[str, Any]:
    assert key_cache.is_contiguous() and value_cache.is_contiguous()
    heads, key, value = key_cache.shape[1], _key_size(key_cache), value_size_of(value_cache)
    return {"KV_HEADS": heads, "KEY": key, "VALUE": value, "KEY_PAD": _padded(key), "VALUE_PAD": _padded(value)}


def _tiles(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> dict[str, Any]:
    """Wider rows get smaller tiles, which keeps shared memory within the 99 kB of the smallest chips since Ampere."""
    nbytes = _padded(max(_key_size(key_cache), value_size_of(value_cache))) * max(query.itemsize, key_cache.itemsize)
    rows, keys = (64, 64) if nbytes <= 256 else (64, 32) if nbytes <= 512 else (32, 16) if nbytes <= 1024 else (16, 16)
    warps = 4 if nbytes <= 256 else 8
    if query.dtype == torch.float32:  # its matmuls use no tensor cores, and larger tiles spill kilobytes of registers
        rows, keys, warps = min(rows, 32), max(keys // 2, 16), 8
    tiles = {"ROWS": rows, "KEYS": keys, "LATENT": query.shape[2] > _key_size(key_cache)}
    return tiles | {"num_warps": warps, "num_stages": 2}


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _rotated(heads: Tensor, key_cache: Tensor) -> Tensor:
    """Queries or keys, as the cache's keys are."""
    if key_cache.dtype != torch.int8:
        return dense_rows(heads)
    size = _key_size(key_cache)  # a latent query has more
    return torch.cat((hadamard(heads[..., :size]).to(heads.dtype), heads[..., size:]), -1)


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> Tensor:
    key, value = _rotated(key, key_cache), dense_rows(value)
    strides = (*key.stride()[:2], *value.stride()[:2])
    write_kv_kernel[key.shape[:2]](
        key, value, key_cache, value_cache, slot_mapping.contiguous(), *strides, **_sizes(key_cache, value_cache)
    )
    return key.new_empty(1, dtype=torch.float32)


def prefill_attention(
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
) -> Tensor:
    step, out = Counts(*counts.tolist()), query.new_empty(*query.shape[:2], value_size_of(value_cache))
    if prefills := len(seq_lens) - step.decodes:
        query, tables = _rotated(query, key_cache), dense_rows(block_tables)
        kv_heads, tiles = key_cache.shape[1], _tiles(query, key_cache, value_cache)
        group = query.shape[1] // kv_heads
        tensors = (out, query, key_cache, value_cache, tables, query_starts.contiguous(), seq_lens.contiguous(), sinks)
        numbers = (*query.stride()[:2], tables.stride(0), step.decodes, scale, window, chunk, softcap, group)
        grid = (triton.cdiv(step.longest_prefill * group, tiles["ROWS"]), prefills, kv_heads)
        prefill_kernel[grid](*tensors, *numbers, **_sizes(key_cache, value_cache), **tiles)
    return out


def decode_attention(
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
) -> None:
    decodes = Counts(*counts.tolist()).decodes
    if not decodes:
        return
    assert out.is_contiguous()
    query, tables, sizes = _rotated(query, key_cache), dense_rows(block_tables), _sizes(key_cache, value_cache)
    heads, kv_heads, tiles = query.shape[1], key_cache.shape[1], _tiles(query, key_cache, value_cache) | {"ROWS": 16}
    columns = kv_heads * triton.cdiv(heads // kv_heads, tiles["ROWS"])
    # From the table's width, not from the lengths: any number is right, and this one holds for a whole CUDA graph.
    keys = min(limit for limit in (tables.shape[1] * BLOCK_SIZE, window, chunk) if limit > 0)
    splits = min(triton.cdiv(_PROGRAMS, decodes * columns), triton.cdiv(keys, _KEYS_PER_SPLIT), _MAX_SPLITS)
    partials = query.new_empty(decodes, heads, splits, sizes["VALUE"] + 2, dtype=torch.float32)
    tensors = (partials, query, key_cache, value_cache, tables, seq_lens.contiguous())
    numbers = (*query.stride()[:2], tables.stride(0), scale, window, chunk, softcap, heads // kv_heads)
    decode_kernel[decodes, columns, splits](*tensors, *numbers, **sizes, **tiles)
    merge_kernel[decodes, heads](out, partials, sinks, splits, sizes["VALUE"], sizes["VALUE_PAD"], _MAX_SPLITS)
