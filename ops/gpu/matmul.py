# mypy: disable-error-code="no-untyped-def"
"""What the matmul kernels share: tile sizes that are tuned at first use, and split-K for decode steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512
_NOMINAL_COLUMNS = 64
_MAX_SPLITS = 16
_FEATURES_PER_SPLIT = 256
_SUMMED = 1024
# Matmuls in float32 use no tensor cores, and spill registers in any larger tile.
_FLOAT32_ROWS = 32


def tiles(columns: int, warps: int, stages: int, **constants: int) -> triton.Config:
    return triton.Config({"COLUMNS": columns, **constants}, num_warps=warps, num_stages=stages)


def tuned(by_rows: Mapping[int, Sequence[triton.Config]], float32: triton.Config, key: Sequence[str]) -> Any:
    """Times the candidates for a launch's ROWS when it first meets `key`. Triton's cache keeps the result on disk."""

    def candidates(_: Any, arguments: Mapping[str, Any], **named: Any) -> Sequence[triton.Config]:
        return [float32] if arguments["x"].dtype == torch.float32 else by_rows[named["ROWS"]]

    return triton.autotune(
        [float32, *(config for configs in by_rows.values() for config in configs)],
        [*key, "ROWS"],
        {"early_config_prune": candidates},
        do_bench=(lambda *_, **__: [0.0]) if triton.knobs.runtime.interpret else None,
        cache_results=True,
    )


def tile_rows(rows: float, x: Tensor, sizes: Sequence[int]) -> int:
    """Of `sizes`, which ascend, the least that takes so many rows in two tiles."""
    size = next((size for size in sizes if rows <= 2 * size), sizes[-1])
    return min(size, _FLOAT32_ROWS) if x.dtype == torch.float32 else size


def split_result(out: Tensor, row_tiles: int, depth: int) -> Tensor:
    """`[splits, *out.shape]`: `out` itself, or partial sums if its tiles are too few to saturate the bandwidth."""
    programs = row_tiles * triton.cdiv(out.shape[-1], _NOMINAL_COLUMNS)
    splits = min(_PROGRAMS // programs, depth // _FEATURES_PER_SPLIT, _MAX_SPLITS)
    return out.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out[None]


@triton.jit
def own_depth(DEPTH: tl.constexpr, STEP: tl.constexpr):
    """Where this program's split begins and ends."""
    size = tl.cdiv(tl.cdiv(DEPTH, STEP), tl.num_programs(2)) * STEP
    return tl.program_id(2) * size, tl.minimum((tl.program_id(2) + 1) * size, DEPTH)


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(out, partials, count, splits, BLOCK: tl.constexpr):
    """In a fixed order, which atomics would not keep."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        sums += tl.load(partials + split * count + i, i < count, 0.0)
    tl.store(out + i, sums.to(out.dtype.element_ty), i < count)


def sum_splits(out: Tensor, result: Tensor) -> Tensor:
    if len(result) > 1:
        sum_splits_kernel[(triton.cdiv(out.numel(), _SUMMED),)](out, result, out.numel(), len(result), _SUMMED)
    return out
