"""The block types of GGUF files. Each decoder takes `[rows, blocks, bytes of a block]`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.ops.quantization.weight_format import FLOATS, FP4, INT8, WHOLE_ROW, Codes, Factor, WeightFormat
from compile_engine.quant.bits import fields

_IQ4 = WeightFormat(4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_SUPER = 256


def _halves(data: Tensor, span: int, sign: int = 1) -> Factor:
    return Factor(data.flatten(1).clone().view(torch.float16) * sign, span)


def _nibbles(data: Tensor) -> Tensor:
    return fields(data, 4, 16).flatten(1)


def _q4_0(blocks: Tensor) -> Codes:
    scale, codes = blocks.split([2, 16], -1)
    return Codes(WeightFormat(4, 8), _nibbles(codes), _halves(scale, 32))


def _q4_1(blocks: Tensor) -> Codes:
    scale, offset, codes = blocks.split([2, 2, 16], -1)
    return Codes(WeightFormat(4), _nibbles(codes), _halves(scale, 32), offset=_halves(offset, 32))


def _q5_0(blocks: Tensor) -> Codes:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return Codes(WeightFormat(5, 16), _nibbles(low) | fields(high, 1).flatten(1) << 4, _halves(scale, 32))


def _q5_1(blocks: Tensor) -> Codes:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = _nibbles(low) | fields(high, 1).flatten(1) << 4
    return Codes(WeightFormat(5), codes, _halves(scale, 32), offset=_halves(offset, 32))


def _q8_0(blocks: Tensor) -> Codes:
    scale, codes = blocks.split([2, 32], -1)
    return Codes(INT8, (codes ^ 128).flatten(1), _halves(scale, 32))


def _with_minimums(bits: int, codes: Tensor, scales: Tensor, minimums: Tensor, supers: Tensor) -> Codes:
    span = _SUPER // scales.shape[-1]
    return Codes(
        WeightFormat(bits),
        codes.flatten(1),
        Factor(scales.flatten(1), span),
        _halves(supers[..., :2], _SUPER),
        Factor(minimums.flatten(1), span),
        _halves(supers[..., 2:], _SUPER, sign=-1),
    )


def _with_signed_scales(form: WeightFormat, codes: Tensor, scales: Tensor, supers: Tensor) -> Codes:
    span = _SUPER // scales.shape[-1]
    return Codes(form, codes.flatten(1), Factor(scales.flatten(1).view(torch.int8), span), _halves(supers, _SUPER))


def _q2_k(blocks: Tensor) -> Codes:
    scales, codes, supers = blocks.split([16, 64, 4], -1)
    return _with_minimums(4, fields(codes, 2, 32), scales & 15, scales >> 4, supers)


def _q3_k(blocks: Tensor) -> Codes:
    high, low, low_scales, high_scales, supers = blocks.split([32, 64, 8, 4, 2], -1)
    scales = (fields(low_scales, 4, 8) | fields(high_scales, 2, 4) << 4) - 32
    return _with_signed_scales(WeightFormat(4, 4), fields(low, 2, 32) | fields(high, 1, 32) << 2, scales, supers)


def _six_bit_pairs(data: Tensor) -> list[Tensor]:
    """Eight scales and eight minimums. The last four of each keep their top bits above the first four."""
    scales, minimums, low = data.split(4, -1)
    return [
        torch.cat([first & 63, last | first >> 6 << 4], -1)
        for first, last in ((scales, low & 15), (minimums, low >> 4))
    ]


def _q4_k(blocks: Tensor) -> Codes:
    supers, pairs, codes = blocks.split([4, 12, 128], -1)
    scales, minimums = _six_bit_pairs(pairs)
    return _with_minimums(4, fields(codes, 4, 32), scales, minimums, supers)


def _q5_k(blocks: Tensor) -> Codes:
    supers, pairs, high, low = blocks.split([4, 12, 32, 128], -1)
    scales, minimums = _six_bit_pairs(pairs)
    return _with_minimums(5, fields(low, 4, 32) | fields(high, 1, 32) << 4, scales, minimums, supers)


def _q6_k(blocks: Tensor) -> Codes:
    low, high, scales, supers = blocks.split([128, 64, 16, 2], -1)
    return _with_signed_scales(WeightFormat(6, 32), fields(low, 4, 64) | fields(high, 2, 32) << 4, scales, supers)


def _iq4_nl(blocks: Tensor) -> Codes:
    scale, codes = blocks.split([2, 16], -1)
    return Codes(_IQ4, _nibbles(codes), _halves(scale, 32))


def _iq4_xs(blocks: Tensor) -> Codes:
    supers, high, low, codes = blocks.split([2, 2, 4, 128], -1)
    return _with_signed_scales(_IQ4, fields(codes, 4, 16), (fields(low, 4) | fields(high, 2) << 4) - 32, supers)


def mxfp4(codes: Tensor, exponents: Tensor) -> Codes:
    scale = Factor(exponents.contiguous().view(torch.float8_e8m0fnu), 32)
    return Codes(FP4, codes, scale, Factor(torch.full((len(codes), 1), 0.5, dtype=torch.float16), WHOLE_ROW))


class BlockType(NamedTuple):
    name: str
    weights: int
    nbytes: int
    decode: Callable[[Tensor], Codes]
    dtype: torch.dtype | None = None  # if it is not quantized


def _floats(name: str, dtype: torch.dtype) -> BlockType:
    return BlockType(name, 1, dtype.itemsize, lambda blocks: Codes(FLOATS, blocks.flatten(1).view(dtype)), dtype)


TYPES = {
    0: _floats("F32", torch.float32),
    1: _floats("F16", torch.float16),
    30: _floats("BF16", torch.bfloat16),
    2: BlockType("Q4_0", 32, 18, _q4_0),
    3: BlockType("Q4_1", 32, 20, _q4_1),
    6: BlockType("Q5_0", 32, 22, _q5_0),
    7: BlockType("Q5_1", 32, 24, _q5_1),
    8: BlockType("Q8_0", 32, 34, _q8_0),
    10: BlockType("Q2_K", _SUPER, 84, _q2_k),
    11: BlockType("Q3_K", _SUPER, 110, _q3_k),
    12: BlockType("Q4_K", _SUPER, 144, _q4_k),
    13: BlockType("Q5_K", _SUPER, 176, _q5_k),
    14: BlockType("Q6_K", _SUPER, 210, _q6_k),
    20: BlockType("IQ4_NL", 32, 18, _iq4_nl),
    23: BlockType("IQ4_XS", _SUPER, 136, _iq4_xs),
    39: BlockType("MXFP4", 32, 17, lambda blocks: mxfp4(_nibbles(blocks[..., 1:]), blocks[..., 0])),
}
REFUSED_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
}
