# mypy: disable-error-code="no-untyped-def"
"""The grouped matmul of an MoE layer. The (token, choice) pairs are sorted by expert on the device, then tiled."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.experts import result_dtype
from compile_engine.ops.gpu.attention import dense_rows

_ROWS, _COLUMNS, _DEPTH = 32, 64, 64


@triton.jit
def tile_of_experts(starts, EXPERTS: tl.constexpr, EXPERTS_PAD: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, or EXPERTS or more for none, and its places among the sorted pairs."""
    e = tl.arange(0, EXPERTS_PAD)
    tiles = tl.cdiv(tl.load(starts + e + 1, e < EXPERTS, 0) - tl.load(starts + e, e < EXPERTS, 0), ROWS)
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int64), 0)
    first = tl.load(starts + expert, expert < EXPERTS, 0)
    return expert, first + (tl.program_id(0) - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)


def sorted_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The (token, choice) pairs, and where each expert's begin."""
    ordered, pairs = ids.flatten().sort()
    return pairs, torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device))


@triton.jit
def experts_kernel(
    out, x, weight, pairs, starts, token_stride, choice_stride,
    EXPERTS: tl.constexpr, EXPERTS_PAD: tl.constexpr, CHOICES: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The grid is (as many tiles as any routing can need, tiles of the columns). Each finds its own expert."""
    expert, at = tile_of_experts(starts, EXPERTS, EXPERTS_PAD, ROWS)
    if expert < EXPERTS:
        real, c = at < tl.load(starts + expert + 1), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        pair = tl.load(pairs + at, real, 0)
        rows = x + pair // CHOICES * token_stride + pair % CHOICES * choice_stride
        columns = weight + (expert * OUT + c) * IN
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for base in range(0, IN, DEPTH):
            k = base + tl.arange(0, DEPTH)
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
    grid = (ids.numel() // _ROWS + min(experts, ids.numel()), triton.cdiv(width, _COLUMNS))
    strides = (rows.stride(0), rows.stride(1) if rows.shape[1] > 1 else 0)
    sizes = (experts, triton.next_power_of_2(experts), ids.shape[1], depth, width, _ROWS, _COLUMNS, _DEPTH)
    experts_kernel[grid](out, rows, weight.contiguous(), pairs, starts, *strides, *sizes)
    return out
