"""This module quantizes 16-bit weights as they load, for the integer tiles: groups of 32, each with a float16 scale."""

from dataclasses import replace

import torch
from torch import Tensor

from compile_engine.ops.quantization.layout import STEP
from compile_engine.ops.quantization.weight_format import WHOLE_ROW, Codes, Factor, WeightFormat
from compile_engine.quant.weight import Matrix, Rows


def rounded(matrix: Matrix, bits: int) -> Matrix:
    """Returns a matrix whose rows are rounded to so many bits when they are read."""

    def decode(rows: Rows) -> Codes:
        return round_rows(matrix.read(rows).dequantize(matrix.in_features), bits)

    return replace(matrix, decode=decode)


def round_rows(values: Tensor, bits: int) -> Codes:
    """Rounds `[rows, in]` to levels of so many bits.

    A group's largest weight gets the lowest level, and the scale is then fitted to the levels by
    least squares.
    """
    zero = 2 ** (bits - 1)
    in_features = values.shape[1]
    groups = torch.nn.functional.pad(values, (0, -in_features % STEP)).unflatten(1, (-1, STEP))
    minimum = groups.amin(-1, keepdim=True)
    maximum = groups.amax(-1, keepdim=True)
    level_size = torch.where(-minimum > maximum, minimum, maximum) / -zero
    inverse_size = level_size.reciprocal().nan_to_num_(posinf=0, neginf=0)
    levels = (groups * inverse_size).round_().clamp_(-zero, zero - 1)
    scales = torch.linalg.vecdot(groups, levels) / torch.linalg.vecdot(levels, levels).clamp_(min=1)
    # A float32 scale for each row keeps those of its groups within float16's range.
    row_scales = scales.abs().amax(1, keepdim=True).clamp_(min=1e-30)
    return Codes(
        format=WeightFormat(bits, zero),
        codes=levels.add_(zero).to(torch.uint8).flatten(1)[:, :in_features],
        scale=Factor((scales / row_scales).half(), STEP),
        super_scale=Factor(row_scales, WHOLE_ROW),
    )
