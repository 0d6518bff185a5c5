"""This module quantizes 16-bit weights as they load, for the integer tiles. Scales add about half a bit a weight."""

from dataclasses import replace

import torch
from torch import Tensor

from compile_engine.ops.quantization.layout import STEP
from compile_engine.ops.quantization.weight_format import INT8, SMALLEST_GROUP, WHOLE_ROW, Codes, Factor, WeightFormat
from compile_engine.quant.weight import Matrix, QuantizedWeight, Rows

# The levels lie closer where weights are common. They span less than 64, so AVX2 can add their products in 16 bits.
_LEVELS = (-33, -26, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28)
# Each group tries its largest weight at these places. On SmolLM2's weights, 14 places leave only 1% less error.
_PLACES_OF_LARGEST = (-34.3, -31.7, 28.0)
_SUPER_GROUP = 512  # the weights that share the unit of their scales, which one outlier makes coarser for all
_TINY = 1e-30


def rounded(matrix: Matrix, bits: int) -> Matrix:
    """Returns a matrix whose rows are rounded to so many bits when they are read."""

    def decode(rows: Rows) -> Codes:
        return round_rows(matrix.read(rows).dequantize(matrix.in_features), bits)

    return replace(matrix, decode=decode)


def packed_in_8_bits(values: Tensor) -> Tensor:
    """Rounds `[out, in]` to 8 bits, and returns the bytes that `quantized_linear` takes."""
    weight = QuantizedWeight([[rounded(Matrix.of_floats("A matrix", values), 8)]])
    return weight.pack()


def round_rows(values: Tensor, bits: int) -> Codes:
    """Rounds `[rows, in]` to 4 or 8 bits."""
    codes = _round_to_4_bits(values) if bits == 4 else _round_to_8_bits(values)
    return replace(codes, codes=codes.codes[:, : values.shape[1]])


def _round_to_8_bits(values: Tensor) -> Codes:
    """Gives a group's largest weight the lowest level, and then fits the scale to the levels by least squares."""
    zero = INT8.zero
    groups = _in_groups(values, STEP)
    level_size = _largest(groups, -1)[..., None] / -zero
    levels = (groups * _inverse(level_size)).round_().clamp_(-zero, zero - 1)
    scales = torch.linalg.vecdot(groups, levels) / torch.linalg.vecdot(levels, levels).clamp_(min=1)
    # A float32 scale for each row keeps those of its groups within float16's range.
    row_scales = scales.abs().amax(1, keepdim=True).clamp_(min=_TINY)
    return Codes(
        format=INT8,
        codes=levels.add_(zero).to(torch.uint8).flatten(1),
        scale=Factor((scales / row_scales).half(), STEP),
        super_scale=Factor(row_scales, WHOLE_ROW),
    )


def _round_to_4_bits(values: Tensor) -> Codes:
    """Gives each group of 16 the scale with the least error, as a byte, and each weight the nearest level."""
    # With each group along the first dimension, its sums are additions of whole vectors.
    weights = _in_groups(values, SMALLEST_GROUP).permute(2, 0, 1).contiguous()
    scales = _least_error_scales(weights)

    groups_per_unit = _SUPER_GROUP // SMALLEST_GROUP
    units = (_in_groups(scales, groups_per_unit).abs().amax(-1) / 127).bfloat16()
    unit_of_group = Factor(units, groups_per_unit).spread(scales.shape[1])
    multiples = (scales * _inverse(unit_of_group)).round_().clamp_(-127, 127)
    codes = _nearest(weights, multiples * unit_of_group, torch.arange(len(_LEVELS), dtype=torch.uint8))
    return Codes(
        format=WeightFormat(bits=4, levels=_LEVELS),
        codes=codes.permute(1, 2, 0).flatten(1),
        scale=Factor(multiples.to(torch.int8), SMALLEST_GROUP),
        super_scale=Factor(units, _SUPER_GROUP),
    )


def _least_error_scales(weights: Tensor) -> Tensor:
    """Rounds each group in a few ways, fits a scale to each by least squares, and keeps the best."""
    largest = _largest(weights, 0)
    best_scales = torch.zeros_like(largest)
    most_explained = torch.zeros_like(largest)  # the squared error is the weights' sum of squares less this
    for place in _PLACES_OF_LARGEST:
        levels = _nearest(weights, largest / place, torch.tensor(_LEVELS, dtype=torch.float32))
        products = torch.linalg.vecdot(levels, weights, dim=0)
        scales = products / levels.square_().sum(0).clamp_(min=1)
        explained = scales * products
        best_scales = torch.where(explained < most_explained, best_scales, scales)  # which keeps a NaN
        most_explained = torch.maximum(explained, most_explained)
    return best_scales


def _nearest(weights: Tensor, scales: Tensor, by_code: Tensor) -> Tensor:
    """Returns, for each weight, the entry of `by_code` for the level that is nearest to it at its group's scale."""
    # Levels are integers, so the nearest can change only at each half. A table by halves is quicker than a search.
    levels = torch.tensor(_LEVELS)
    halves = torch.arange(2 * _LEVELS[0], 2 * _LEVELS[-1])
    by_half = by_code[torch.bucketize(halves, levels[:-1] + levels[1:], right=True)]
    places = torch.addcmul(torch.tensor(-2.0 * _LEVELS[0]), weights, 2 * _inverse(scales))
    indices = places.long().clamp_(0, len(halves) - 1)
    return by_half.expand(*weights.shape[:2], -1).gather(2, indices)  # index_select would use only one thread


def _in_groups(matrix: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))


def _largest(groups: Tensor, dim: int) -> Tensor:
    """Returns the weight of each group that is farthest from zero, with its sign."""
    minimum = groups.amin(dim)
    maximum = groups.amax(dim)
    return torch.where(-minimum > maximum, minimum, maximum)


def _inverse(divisors: Tensor) -> Tensor:
    """Returns the reciprocals, and 0 for a divisor of 0."""
    return divisors.reciprocal().nan_to_num_(posinf=0, neginf=0)
