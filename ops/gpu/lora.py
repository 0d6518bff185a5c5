"""This module launches the LoRA shrink and expand kernels. See ops/lora.py for what the ops mean."""

import torch
import triton
from torch import Tensor

from compile_engine.metadata.step import Counts
from compile_engine.ops.gpu.lora_kernels import COLUMNS, RANKS, expand_kernel, shrink_kernel
from compile_engine.ops.gpu.strides import dense_rows
from compile_engine.ops.lora import as_plain_site, sort_by_slot_reference, tile_rows

# Up to here a step has too few tiles to fill a GPU, and the shrink is split along its depth
# (split-K).
_FEW_TOKENS = 1024
_FEATURES_PER_SPLIT = 512
_MAX_SPLITS = 8


def add_sorted_lora(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, tiles: Tensor, counts: Tensor) -> None:
    step = Counts(*counts.tolist())
    if step.adapter_rank:
        _launch(out, x, arena, index, tiles.contiguous(), max_rank=step.adapter_rank, num_adapters=step.adapters)


def add_lora(out: Tensor, x: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor) -> None:
    """Sorts the tokens itself. It serves embeddings, and sites whose slots are not the step's, such as an LM head's."""
    if max_rank := Counts(*counts.tolist()).adapter_rank:
        tiles = sort_by_slot_reference(adapter_slots, counts)
        _launch(out, x, arena, index, tiles, max_rank=max_rank, num_adapters=index.shape[1] - 1)


def add_expert_lora(
    out: Tensor, x: Tensor, ids: Tensor, arena: Tensor, index: Tensor, adapter_slots: Tensor, counts: Tensor
) -> None:
    if Counts(*counts.tolist()).adapter_rank:
        add_lora(*as_plain_site(out, x, ids, arena, index, adapter_slots), counts)


def _launch(
    out: Tensor, x: Tensor, arena: Tensor, index: Tensor, tiles: Tensor, max_rank: int, num_adapters: int
) -> None:
    """Shrinks and expands. For an embedding, `x` holds token ids, and nothing is shrunk.

    `num_adapters` only sizes the grid. If the step has more, programs take several tiles each.
    """
    assert out.stride(1) == 1 and index.is_contiguous()
    num_tokens, out_features = out.shape
    num_parts, num_slots, _ = index.shape
    in_features = x.shape[1] if x.dim() > 1 else 0
    if in_features:
        x = dense_rows(x).to(arena.dtype)
    rows = tile_rows(num_tokens)
    rank_tiles = triton.cdiv(max_rank, RANKS)
    splits = 1
    if num_tokens <= _FEW_TOKENS:
        splits = min(triton.cdiv(in_features, _FEATURES_PER_SPLIT), _MAX_SPLITS)
    row_tiles = min(triton.cdiv(num_tokens, rows) + max(num_adapters - 1, 0), num_tokens)
    shared = {
        "x": x,
        "arena": arena,
        "index": index,
        "tiles": tiles,
        "x_stride": x.stride(0),
        "num_tokens": num_tokens,
        "num_slots": num_slots,
        "max_rank": rank_tiles * RANKS,
        "splits": splits,
        "PARTS": num_parts,
        "IN": in_features,
        "ROWS": rows,
    }

    shrunk = None
    if in_features:
        shrunk = out.new_empty(splits, num_tokens, num_parts, rank_tiles * RANKS, dtype=torch.float32)
        shrink_kernel[row_tiles, num_parts * rank_tiles, splits](shrunk=shrunk, **shared)
    # Each part is padded to whole tiles.
    column_tiles = triton.cdiv(out_features, COLUMNS) + num_parts - 1
    expand_kernel[row_tiles, column_tiles](
        out=out,
        out_stride=out.stride(0),
        shrunk=shrunk,
        **shared,
        num_warps=4 if rows == 16 else 8,
        num_stages=1,
        maxnreg=128,
    )
