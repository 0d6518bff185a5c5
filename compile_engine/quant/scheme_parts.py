"""The schemes of schemes.py share these checks and decoders. A ValueError says what is wrong with a module."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.ops.quantization.weight_format import (
    FP4,
    WHOLE_ROW,
    Codes,
    Factor,
    WeightFormat,
    grouped_order,
    take_columns,
)
from compile_engine.quant.bits import fields
from compile_engine.quant.ggml import mxfp4
from compile_engine.quant.weight import Rows

_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu)
_CODE_BITS = (4, 8, 2, 3, 5, 6)  # the likeliest first


class Decoder(NamedTuple):
    out_features: int
    decode: Callable[[Rows], Codes]


def infer_bits(num_words: int, num_codes: int, stated: Iterable[Any] = ()) -> int:
    """Returns the width at which so many codes fill so many 32-bit words. The config's `stated` widths come first."""
    for bits in (*stated, *_CODE_BITS):
        if bits in _CODE_BITS and -(-num_codes * bits // 32) == num_words:
            return int(bits)
    raise ValueError(f"{num_words} words do not hold {num_codes} codes of 2 to 6 or 8 bits")


def infer_span(num_groups: int, num_weights: int, stated: Iterable[Any] = ()) -> int:
    """Returns the group size at which so many weights make so many groups. The config's `stated` sizes come first."""
    if num_groups == 1:
        return WHOLE_ROW
    for span in (*stated, num_weights // num_groups):
        if type(span) is int and span > 0 and -(-num_weights // span) == num_groups:
            return span
    raise ValueError(f"{num_groups} scales do not fit {num_weights} weights")


def checked_scales(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _SCALE_DTYPES:
        raise ValueError(f"its scales are {tensor.dtype}")
    return tensor


def checked_words(tensor: Tensor) -> Tensor:
    if tensor.dim() != 2 or tensor.dtype not in (torch.int32, torch.uint32):
        raise ValueError("its packed codes are no matrix of 32-bit words")
    return tensor.view(torch.int32)


def take_rows(matrix: Tensor, rows: Rows) -> Tensor:
    """Returns `matrix[rows]`, even in a float8 dtype that torch cannot index by a tensor."""
    if isinstance(rows, Tensor):
        return take_columns(matrix.T, rows).T
    return matrix[rows]


def zero_point_decoder(
    *,
    bits: int,
    read_codes: Callable[[Rows], Tensor],
    scales: Tensor,
    zero_points: Tensor,
    span: int,
    group_of_feature: Tensor | None = None,
) -> Decoder:
    """Returns the decoder of `(code - zero_point) * scale`, where `scales` and `zero_points` are `[out, groups]`.

    `group_of_feature` is act-order's g_idx. A zero point that all groups share becomes part of the
    format.
    """
    if zero_points.shape != scales.shape:
        raise ValueError("its zero points do not fit its scales")
    if (zero_points == zero_points[0, 0]).all():
        weight_format = WeightFormat(bits, zero=int(zero_points[0, 0]))
    else:
        weight_format = WeightFormat(bits, zero_points=True)
    order = None
    old_groups = None
    if group_of_feature is not None:
        if group_of_feature.dim() != 1 or group_of_feature.min() < 0 or group_of_feature.max() >= scales.shape[1]:
            raise ValueError("its g_idx names groups that it does not have")
        order, old_groups, span = grouped_order(group_of_feature.long(), span)

    def factor(values: Tensor) -> Factor:
        if old_groups is not None:
            values = values[:, old_groups]
        return Factor(values, span)

    def decode(rows: Rows) -> Codes:
        codes = read_codes(rows)
        offset = factor(zero_points[rows]) if weight_format.zero_points else None
        if group_of_feature is not None and codes.shape[1] != len(group_of_feature):
            raise ValueError("its g_idx does not fit its codes")
        if order is not None:
            codes = codes[:, order]
        return Codes(weight_format, codes, scale=factor(scales[rows]), offset=offset, order=order)

    return Decoder(len(scales), decode)


def fp4_decoder(packed: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Decoder:
    """Returns the decoder of MXFP4, or, with a global scale that divides all weights, of NVFP4."""
    has_valid_scales = global_scale is not None or scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if packed.dtype != torch.uint8 or len(scales) != len(packed) or not has_valid_scales:
        raise ValueError("its 4-bit floats or their scales have the wrong dtype or shape")

    def decode_mxfp4(rows: Rows) -> Codes:
        return mxfp4(fields(packed[rows], bits=4), take_rows(scales, rows))

    if global_scale is None:
        return Decoder(len(packed), decode_mxfp4)
    # The half undoes the doubling of FP4's levels.
    row_scales = (0.5 / global_scale.double()).float().reshape(1, 1).expand(len(packed), 1)

    def decode_nvfp4(rows: Rows) -> Codes:
        scale = Factor(take_rows(checked_scales(scales), rows), span=16)
        codes = fields(packed[rows], bits=4)
        return Codes(FP4, codes, scale=scale, super_scale=Factor(row_scales[rows], WHOLE_ROW))

    return Decoder(len(packed), decode_nvfp4)
