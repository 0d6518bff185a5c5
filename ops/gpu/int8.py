# mypy: disable-error-code="no-untyped-def"
"""This kernel multiplies by per-channel int8 weights, which it upcasts in registers."""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.gpu.matmul import (
    choose_tile_rows,
    split_k_output,
    split_k_range,
    sum_splits,
    tile_config,
    tuned,
)
from compile_engine.ops.linear import PANEL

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
        tile_config(columns=64, warps=4, stages=3, step=64),
    ],
}
_FLOAT32_CONFIG = tile_config(columns=64, warps=8, stages=2, step=32)


@tuned(_CONFIGS_BY_ROWS, _FLOAT32_CONFIG, key=["IN", "OUT"])
@triton.jit(do_not_specialize=["num_rows"])
def int8_kernel(
    out,
    x,
    weight,
    scales,
    num_rows,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Multiplies one tile. The grid is (tiles of the rows, tiles of the columns, splits)."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    weight_columns = weight + columns // PANEL * (IN * PANEL) + columns % PANEL
    first_feature, end_feature = split_k_range(IN, STEP)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for base in range(first_feature, end_feature, STEP):
        features = base + tl.arange(0, STEP)
        x_ptrs = x + rows[:, None] * IN + features[None, :]
        inputs = tl.load(x_ptrs, (rows < num_rows)[:, None] & (features < IN)[None, :], 0.0)
        weight_ptrs = weight_columns[None, :] + features[:, None] * PANEL
        codes = tl.load(weight_ptrs, (columns < OUT)[None, :] & (features < IN)[:, None], 0)
        sums = tl.dot(inputs, codes.to(inputs.dtype), sums, input_precision="ieee")
    column_scales = tl.load(scales + columns, columns < OUT, 0.0)
    result = (sums * column_scales[None, :]).to(out.dtype.element_ty)
    out_ptrs = out + (tl.program_id(2) * num_rows + rows)[:, None] * OUT + columns[None, :]
    tl.store(out_ptrs, result, (rows < num_rows)[:, None] & (columns < OUT)[None, :])


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    num_rows, in_features = x.shape
    out_features = scales.shape[0]
    out = x.new_empty(num_rows, out_features)
    tile_rows = choose_tile_rows(num_rows, x.dtype, list(_CONFIGS_BY_ROWS))
    row_tiles = triton.cdiv(num_rows, tile_rows)
    partials = split_k_output(out, row_tiles, in_features)

    def grid(constants: Mapping[str, int]) -> tuple[int, int, int]:
        return row_tiles, triton.cdiv(out_features, constants["COLUMNS"]), len(partials)

    int8_kernel[grid](
        out=partials,
        x=x.contiguous(),
        weight=weight,
        scales=scales,
        num_rows=num_rows,
        IN=in_features,
        OUT=out_features,
        PANEL=PANEL,
        ROWS=tile_rows,
    )
    return sum_splits(out, partials)
