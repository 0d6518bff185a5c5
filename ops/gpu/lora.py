"""Launches the LoRA shrink and expand kernels. See ops/lora.py for what the ops mean."""

import torch
import triton
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.gpu.attention import dense_rows
from compile_engine.ops.gpu.lora_kernels import COLUMNS, RANKS, expand_kernel, shrink_kernel
from compile_engine.ops.lora import by_expert_and_slot, sort_by_slot_reference, tile_rows

# Up to here a step has too few tiles to fill a GPU, and the shrink is split along its depth (split-K).
_FEW_TOKENS = 1024
_FEATURES_PER_SPLIT = 512
_MAX_SPLITS = 8


def add_sorted_lora(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, tiles: Tensor, counts: Tensor) -> None:
    if (step := Counts(*counts.tolist())).adapter_rank:
        _launch(out, x, arena, index, tiles.contiguous(), step.adapter_rank, step.adapters)


def add_lora(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor) -> None:
    """For an embedding too, and for the sites whose slots are not the step's: an LM head's, experts' and heads'."""
    if rank := Counts(*counts.tolist()).adapter_rank:
        _launch(out, x, arena, index, sort_by_slot_reference(adapter_slots, counts), rank, index.shape[1] - 1)


def add_expert_lora(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor
) -> None:
    if Counts(*counts.tolist()).adapter_rank:
        add_lora(*by_expert_and_slot(out, x, ids, arena, index, adapter_slots), counts)


def _launch(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, tiles: Tensor, rank: int, slots: int) -> None:
    """`slots` only sizes the grid. If the step has more, programs take several tiles each."""
    assert out.stride(1) == 1 and index.is_contiguous()
    (tokens, columns) = out.shape
    (parts, num_slots, _) = index.shape
    depth = x.shape[1] if x.dim() > 1 else 0
    x = dense_rows(x).to(arena.dtype) if depth else x
    rows = tile_rows(tokens)
    rank_tiles = triton.cdiv(rank, RANKS)
    splits = min(triton.cdiv(depth, _FEATURES_PER_SPLIT), _MAX_SPLITS) if tokens <= _FEW_TOKENS else 1
    programs = min(triton.cdiv(tokens, rows) + max(slots - 1, 0), tokens)
    shared = (x, arena, index, tiles, x.stride(0), tokens, num_slots, rank_tiles * RANKS, splits, parts, depth, rows)
    shrunk = None
    if depth:
        shrunk = out.new_empty(splits, tokens, parts, rank_tiles * RANKS, dtype=torch.float32)
        shrink_kernel[programs, parts * rank_tiles, splits](shrunk, *shared)
    grid = (programs, triton.cdiv(columns, COLUMNS) + parts - 1)
    expand_kernel[grid](
        out, out.stride(0), shrunk, *shared, num_warps=4 if rows == 16 else 8, num_stages=1, maxnreg=128
    )
