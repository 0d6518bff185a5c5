# mypy: disable-error-code="no-untyped-def"
"""The matmul kernels share this module: tile sizes that are tuned at first use, and split-K for decode steps.

A program computes a tile of ROWS by COLUMNS, and takes STEP input features at a time.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TARGET_PROGRAMS = 512
_NOMINAL_COLUMNS = 64
_MAX_SPLITS = 16
_FEATURES_PER_SPLIT = 256
_SUMS_PER_PROGRAM = 1024
# Matmuls in float32 use no tensor cores, and spill registers in any larger tile.
_FLOAT32_ROWS = 32


def tile_config(columns: int, warps: int, stages: int, step: int | None = None) -> triton.Config:
    constants = {"COLUMNS": columns}
    if step is not None:
        constants["STEP"] = step
    return triton.Config(constants, num_warps=warps, num_stages=stages)


def tuned(by_rows: Mapping[int, Sequence[triton.Config]], float32: triton.Config, key: Sequence[str]) -> Any:
    """Returns a decorator that times the candidates for a launch's ROWS when it first meets `key`.

    A float32 `x` has one candidate. Triton's cache keeps the result on disk.
    """

    def candidates(_configs: Any, _positional: Any, **arguments: Any) -> Sequence[triton.Config]:
        if arguments["x"].dtype == torch.float32:
            return [float32]
        return by_rows[arguments["ROWS"]]

    def skip_timing(*args: Any, **kwargs: Any) -> list[float]:
        return [0.0]

    all_configs = [float32]
    for configs in by_rows.values():
        all_configs += configs
    return triton.autotune(
        configs=all_configs,
        key=[*key, "ROWS"],
        prune_configs_by={"early_config_prune": candidates},
        do_bench=skip_timing if triton.knobs.runtime.interpret else None,
        cache_results=True,
    )


def choose_tile_rows(num_rows: float, dtype: torch.dtype, sizes: Sequence[int]) -> int:
    """Returns the least of `sizes`, which ascend, that takes so many rows in two tiles, or else the largest."""
    size = next((size for size in sizes if num_rows <= 2 * size), sizes[-1])
    if dtype == torch.float32:
        return min(size, _FLOAT32_ROWS)
    return size


def split_k_output(out: Tensor, row_tiles: int, depth: int) -> Tensor:
    """Returns what a matmul kernel writes to, `[splits, *out.shape]`.

    That is `out` itself, or room for partial sums if the tiles are too few to saturate the
    bandwidth.
    """
    programs = row_tiles * triton.cdiv(out.shape[-1], _NOMINAL_COLUMNS)
    splits = min(_TARGET_PROGRAMS // programs, depth // _FEATURES_PER_SPLIT, _MAX_SPLITS)
    if splits > 1:
        return out.new_empty(splits, *out.shape, dtype=torch.float32)
    return out[None]


@triton.jit
def split_k_range(DEPTH: tl.constexpr, STEP: tl.constexpr):
    """Returns the input features at which this program's split begins and ends."""
    split_size = tl.cdiv(tl.cdiv(DEPTH, STEP), tl.num_programs(2)) * STEP
    split = tl.program_id(2)
    return split * split_size, tl.minimum((split + 1) * split_size, DEPTH)


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(out, partials, numel, splits, BLOCK: tl.constexpr):
    """Adds the partial sums in a fixed order, which atomics would not keep."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        sums += tl.load(partials + split * numel + offsets, offsets < numel, 0.0)
    tl.store(out + offsets, sums.to(out.dtype.element_ty), offsets < numel)


def sum_splits(out: Tensor, partials: Tensor) -> Tensor:
    """Completes `out` from what `split_k_output` returned, once the kernel has filled that."""
    if len(partials) > 1:
        grid = (triton.cdiv(out.numel(), _SUMS_PER_PROGRAM),)
        sum_splits_kernel[grid](out, partials, numel=out.numel(), splits=len(partials), BLOCK=_SUMS_PER_PROGRAM)
    return out
