"""Quantizes 16-bit weights as they load, for the integer tiles: in groups of 32, with a float16 scale each."""

from dataclasses import replace

import torch
from torch import Tensor

from compile_engine.ops.quantization.layout import STEP
from compile_engine.ops.quantization.weight_format import WHOLE_ROW, Codes, Factor, WeightFormat
from compile_engine.quant.weight import Matrix


def rounded(matrix: Matrix, bits: int) -> Matrix:
    return replace(matrix, decode=lambda rows: round_rows(matrix.read(rows).dequantize(matrix.in_features), bits))


def round_rows(values: Tensor, bits: int) -> Codes:
    """A group's largest weight gets the lowest level, and the scale is then fitted to the levels by least squares."""
    zero = 2 ** (bits - 1)
    depth = values.shape[1]
    groups = torch.nn.functional.pad(values, (0, -depth % STEP)).unflatten(1, (-1, STEP))
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    step = torch.where(-low > high, low, high) / -zero
    levels = (groups * step.reciprocal().nan_to_num_(posinf=0, neginf=0)).round_().clamp_(-zero, zero - 1)
    scale = torch.linalg.vecdot(groups, levels) / torch.linalg.vecdot(levels, levels).clamp_(min=1)
    row_scale = scale.abs().amax(1, keepdim=True).clamp_(min=1e-30)  # which keeps the others in float16's range
    codes = levels.add_(zero).to(torch.uint8).flatten(1)[:, :depth]
    return Codes(
        WeightFormat(bits, zero), codes, Factor((scale / row_scale).half(), STEP), Factor(row_scale, WHOLE_ROW)
    )
