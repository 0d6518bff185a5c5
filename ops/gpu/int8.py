# mypy: disable-error-code="no-untyped-def"
"""Matmul with int8 weights, which are upcast in registers."""

import triton
import triton.language as tl
from torch import Tensor

from compile_engine.ops.gpu.matmul import own_depth, split_result, sum_splits, tile_rows, tiles, tuned
from compile_engine.ops.linear import PANEL

_TILES = {
    16: [tiles(64, 4, 3, STEP=128), tiles(32, 4, 4, STEP=128), tiles(128, 4, 4, STEP=64)],
    64: [tiles(128, 4, 3, STEP=64), tiles(64, 4, 4, STEP=64)],
    128: [tiles(128, 8, 3, STEP=64), tiles(64, 4, 3, STEP=64)],
}


@tuned(_TILES, tiles(64, 8, 2, STEP=32), ["IN", "OUT"])
@triton.jit(do_not_specialize=["rows"])
def int8_kernel(
    out, x, weight, scales, rows,
    IN: tl.constexpr, OUT: tl.constexpr, PANEL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of the rows, tiles of the columns, splits)."""
    r = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    c = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    columns = weight + c // PANEL * (IN * PANEL) + c % PANEL
    first, end = own_depth(IN, STEP)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for base in range(first, end, STEP):
        k = base + tl.arange(0, STEP)
        left = tl.load(x + r[:, None] * IN + k[None, :], (r < rows)[:, None] & (k < IN)[None, :], 0.0)
        right = tl.load(columns[None, :] + k[:, None] * PANEL, (c < OUT)[None, :] & (k < IN)[:, None], 0)
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
    result = (sums * tl.load(scales + c, c < OUT, 0.0)[None, :]).to(out.dtype.element_ty)
    to = out + (tl.program_id(2) * rows + r)[:, None] * OUT + c[None, :]
    tl.store(to, result, (r < rows)[:, None] & (c < OUT)[None, :])


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    (count, depth) = x.shape
    width = scales.shape[0]
    out = x.new_empty(count, width)
    rows = tile_rows(count, x, [*_TILES])
    result = split_result(out, row_tiles := triton.cdiv(count, rows), depth)
    launch = int8_kernel[lambda tile: (row_tiles, triton.cdiv(width, tile["COLUMNS"]), len(result))]
    launch(result, x.contiguous(), weight, scales, count, depth, width, PANEL, ROWS=rows)
    return sum_splits(out, result)
