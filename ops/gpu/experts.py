# mypy: disable-error-code="no-untyped-def"
"""This kernel is the grouped matmul of an MoE layer.

A pair is one choice of one token. The pairs are sorted by expert on the device, and then tiled.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.experts import result_dtype
from compile_engine.ops.gpu.matmul import choose_tile_rows, tile_config, tuned
from compile_engine.ops.gpu.strides import choice_stride, dense_rows

# The rows of a tile follow the tokens that an expert gets on average.
_CONFIGS_BY_ROWS = {
    16: [
        tile_config(columns=64, warps=4, stages=3, step=128),
        tile_config(columns=32, warps=4, stages=4, step=128),
        tile_config(columns=128, warps=4, stages=4, step=64),
    ],
    64: [
        tile_config(columns=128, warps=4, stages=3, step=64),
        tile_config(columns=64, warps=4, stages=4, step=64),
    ],
    128: [
        tile_config(columns=128, warps=8, stages=3, step=64),
        tile_config(columns=128, warps=8, stages=4, step=32),
    ],
}
_FLOAT32_CONFIG = tile_config(columns=64, warps=8, stages=2, step=32)


def num_expert_tiles(num_pairs: int, num_experts: int, tile_rows: int) -> int:
    """Returns as many tiles as any routing can need."""
    return min(num_pairs // tile_rows + num_experts, num_pairs)


def sorted_by_expert(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns the pairs in the order of their experts, and where each expert's pairs begin."""
    sorted_ids, pairs = ids.flatten().sort()
    expert_starts = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=ids.device))
    return pairs, expert_starts


@triton.jit
def find_expert_tile(expert_starts, EXPERTS: tl.constexpr, EXPERTS_PAD: tl.constexpr, ROWS: tl.constexpr):
    """Returns this program's expert, which is EXPERTS or more for none, and its places among the sorted pairs."""
    experts = tl.arange(0, EXPERTS_PAD)
    ends = tl.load(expert_starts + experts + 1, experts < EXPERTS, 0)
    starts = tl.load(expert_starts + experts, experts < EXPERTS, 0)
    tiles_per_expert = tl.cdiv(ends - starts, ROWS)
    is_earlier = tl.cumsum(tiles_per_expert, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    start = tl.load(expert_starts + expert, expert < EXPERTS, 0)
    tile_of_expert = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles_per_expert, 0), 0)
    return expert, start + tile_of_expert * ROWS + tl.arange(0, ROWS)


@tuned(_CONFIGS_BY_ROWS, _FLOAT32_CONFIG, key=["EXPERTS", "IN", "OUT"])
@triton.jit
def experts_kernel(
    out,
    x,
    weight,
    sorted_pairs,
    expert_starts,
    token_stride,
    choice_stride,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    CHOICES: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Multiplies a tile of one expert's pairs. The grid is (tiles of the pairs, tiles of the columns)."""
    expert, places = find_expert_tile(expert_starts, EXPERTS, EXPERTS_PAD, ROWS)
    if expert < EXPERTS:
        row_mask = places < tl.load(expert_starts + expert + 1)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        pairs = tl.load(sorted_pairs + places, row_mask, 0)
        x_rows = x + pairs // CHOICES * token_stride + pairs % CHOICES * choice_stride
        weight_columns = weight + (expert * OUT + columns) * IN
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for base in range(0, IN, STEP):
            features = base + tl.arange(0, STEP)
            x_ptrs = x_rows[:, None] + features[None, :]
            inputs = tl.load(x_ptrs, row_mask[:, None] & (features < IN)[None, :], 0.0)
            weight_ptrs = weight_columns[None, :] + features[:, None]
            weights = tl.load(weight_ptrs, (columns < OUT)[None, :] & (features < IN)[:, None], 0)
            sums = tl.dot(inputs, weights.to(inputs.dtype), sums, input_precision="ieee")
        out_ptrs = out + pairs[:, None] * OUT + columns[None, :]
        tl.store(out_ptrs, sums.to(out.dtype.element_ty), row_mask[:, None] & (columns < OUT)[None, :])


def expert_linear(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    num_experts, out_features, in_features = weight.shape
    out = x.new_empty(*ids.shape, out_features, dtype=result_dtype(x, weight))
    x = dense_rows(x)
    if weight.is_floating_point():
        x = x.to(weight.dtype)
    sorted_pairs, expert_starts = sorted_by_expert(ids, num_experts)
    tile_rows = choose_tile_rows(ids.numel() / num_experts, x.dtype, list(_CONFIGS_BY_ROWS))
    row_tiles = num_expert_tiles(ids.numel(), num_experts, tile_rows)

    def grid(constants: Mapping[str, int]) -> tuple[int, int]:
        return row_tiles, triton.cdiv(out_features, constants["COLUMNS"])

    experts_kernel[grid](
        out=out,
        x=x,
        weight=weight.contiguous(),
        sorted_pairs=sorted_pairs,
        expert_starts=expert_starts,
        token_stride=x.stride(0),
        choice_stride=choice_stride(x),
        EXPERTS=num_experts,
        EXPERTS_PAD=triton.next_power_of_2(num_experts),
        CHOICES=ids.shape[1],
        IN=in_features,
        OUT=out_features,
        ROWS=tile_rows,
    )
    return out
