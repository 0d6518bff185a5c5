# mypy: disable-error-code="no-untyped-def"
"""The grouped matmul of an MoE layer. The (token, choice) pairs are sorted by expert on the device, then tiled."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.experts import result_dtype
from compile_engine.ops.gpu.attention import dense_rows
from compile_engine.ops.gpu.matmul import tile_rows, tiles, tuned

# By the rows of a tile, which follow the tokens that an expert gets on average.
_TILES = {
    16: [tiles(64, 4, 3, STEP=128), tiles(32, 4, 4, STEP=128), tiles(128, 4, 4, STEP=64)],
    64: [tiles(128, 4, 3, STEP=64), tiles(64, 4, 4, STEP=64)],
    128: [tiles(128, 8, 3, STEP=64), tiles(128, 8, 4, STEP=32)],
}


@triton.jit
def tile_of_experts(starts, EXPERTS: tl.constexpr, EXPERTS_PAD: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, or EXPERTS or more for none, and its places among the sorted pairs."""
    e = tl.arange(0, EXPERTS_PAD)
    counts = tl.cdiv(tl.load(starts + e + 1, e < EXPERTS, 0) - tl.load(starts + e, e < EXPERTS, 0), ROWS)
    before = tl.cumsum(counts, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int64), 0)
    first = tl.load(starts + expert, expert < EXPERTS, 0)
    return expert, first + (tl.program_id(0) - tl.sum(tl.where(before, counts, 0), 0)) * ROWS + tl.arange(0, ROWS)


def num_expert_tiles(pairs: int, experts: int, rows: int) -> int:
    """As many as any routing can need."""
    return min(pairs // rows + experts, pairs)


def sorted_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The (token, choice) pairs, and where each expert's begin."""
    ordered, pairs = ids.flatten().sort()
    return pairs, torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device))


@tuned(_TILES, tiles(64, 8, 2, STEP=32), ["EXPERTS", "IN", "OUT"])
@triton.jit
def experts_kernel(
    out, x, weight, pairs, starts, token_stride, choice_stride,
    EXPERTS: tl.constexpr, EXPERTS_PAD: tl.constexpr, CHOICES: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of the sorted pairs, tiles of the columns). Each finds its own expert."""
    expert, at = tile_of_experts(starts, EXPERTS, EXPERTS_PAD, ROWS)
    if expert < EXPERTS:
        real = at < tl.load(starts + expert + 1)
        c = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        pair = tl.load(pairs + at, real, 0)
        rows = x + pair // CHOICES * token_stride + pair % CHOICES * choice_stride
        columns = weight + (expert * OUT + c) * IN
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for base in range(0, IN, STEP):
            k = base + tl.arange(0, STEP)
            left = tl.load(rows[:, None] + k[None, :], real[:, None] & (k < IN)[None, :], 0.0)
            right = tl.load(columns[None, :] + k[:, None], (c < OUT)[None, :] & (k < IN)[:, None], 0)
            sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
        to = out + pair[:, None] * OUT + c[None, :]
        tl.store(to, sums.to(out.dtype.element_ty), real[:, None] & (c < OUT)[None, :])


def expert_linear(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    experts, width, depth = weight.shape
    out = x.new_empty(*ids.shape, width, dtype=result_dtype(x, weight))
    rows = dense_rows(x).to(weight.dtype if weight.is_floating_point() else x.dtype)
    pairs, starts = sorted_by_expert(ids, experts)
    height = tile_rows(ids.numel() / experts, rows, [*_TILES])
    row_tiles = num_expert_tiles(ids.numel(), experts, height)
    strides = (rows.stride(0), rows.stride(1) if rows.shape[1] > 1 else 0)
    sizes = (experts, triton.next_power_of_2(experts), ids.shape[1], depth, width)
    launch = experts_kernel[lambda tile: (row_tiles, triton.cdiv(width, tile["COLUMNS"]))]
    launch(out, rows, weight.contiguous(), pairs, starts, *strides, *sizes, ROWS=height)
    return out
