"""Launches the LoRA shrink and expand kernels. See ops/lora.py for what the ops mean."""

import torch
import triton
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.gpu.attention import dense_rows
from compile_engine.ops.gpu.lora_kernels import COLUMNS, RANKS, ROWS, expand_kernel, shrink_kernel
from compile_engine.ops.lora import by_expert_and_slot

# Up to here a step is mostly decodes, whose tiles hold many adapters and are too few to fill a GPU.
_FEW_TOKENS = 512
_FEATURES_PER_SPLIT = 512
_MAX_SPLITS = 8


def add_lora(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor) -> None:
    if rank := Counts(*counts.tolist()).adapter_rank:
        _launch(out, dense_rows(x).to(arena.dtype), arena, index, adapter_slots.contiguous(), rank)


def add_embedding_lora(
    out: Tensor, ids: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor
) -> None:
    if rank := Counts(*counts.tolist()).adapter_rank:
        _launch(out, ids, arena, index, adapter_slots.contiguous(), rank)


def add_expert_lora(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor
) -> None:
    if Counts(*counts.tolist()).adapter_rank:
        add_lora(*by_expert_and_slot(out, x, ids, arena, index, adapter_slots), counts)


def _launch(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, slots: Tensor, rank: int) -> None:
    assert out.stride(1) == 1 and index.is_contiguous()
    (tokens, columns), (parts, num_slots, _), depth = out.shape, index.shape, x.shape[1] if x.dim() > 1 else 0
    few = tokens <= _FEW_TOKENS
    lanes = min(tokens, num_slots - 1, ROWS if few else 2)
    splits = min(triton.cdiv(depth, _FEATURES_PER_SPLIT), _MAX_SPLITS) if few else 1
    programs, rank_tiles = triton.cdiv(tokens, ROWS) * lanes, triton.cdiv(rank, RANKS)
    numbers = (x.stride(0), tokens, lanes, num_slots, rank_tiles * RANKS, splits, parts, depth)
    shrunk = None
    if depth:
        shrunk = out.new_empty(splits, tokens, parts, rank_tiles * RANKS, dtype=torch.float32)
        shrink_kernel[programs, parts * rank_tiles, splits](shrunk, x, arena, index, slots, *numbers)
    grid = (programs, triton.cdiv(columns, COLUMNS), parts)
    expand_kernel[grid](out, shrunk, x, arena, index, slots, out.stride(0), *numbers, num_stages=2)
