"""This module decodes the block types of GGUF files. Each decoder takes `[rows, blocks, bytes of a block]`.

A plain type has a float16 scale for each block of 32 weights. A K-quant has super-blocks of 256
weights, in which each group has a scale of a few bits, and a float16 super-scale multiplies those.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.ops.quantization.weight_format import FLOATS, FP4, INT8, WHOLE_ROW, Codes, Factor, WeightFormat
from compile_engine.quant import ggml_codebooks
from compile_engine.quant.bits import fields

_IQ4 = WeightFormat(4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_TERNARY = WeightFormat(bits=2, zero=1)
_BLOCK = 32
_SUPER_BLOCK = 256


def _float16_factor(data: Tensor, span: int = _BLOCK, sign: int = 1) -> Factor:
    # The clone is contiguous and aligned, as a view with a wider dtype needs.
    values = data.flatten(1).clone().view(torch.float16)
    return Factor(values * sign, span)


def _nibbles(data: Tensor) -> Tensor:
    return fields(data, bits=4, run_bytes=16).flatten(1)


def _five_bit_codes(low: Tensor, high: Tensor) -> Tensor:
    return _nibbles(low) | (fields(high, bits=1).flatten(1) << 4)


def _q4_0(blocks: Tensor) -> Codes:
    scale, codes = blocks.split([2, 16], -1)
    return Codes(WeightFormat(bits=4, zero=8), _nibbles(codes), scale=_float16_factor(scale))


def _q4_1(blocks: Tensor) -> Codes:
    scale, offset, codes = blocks.split([2, 2, 16], -1)
    return Codes(WeightFormat(bits=4), _nibbles(codes), scale=_float16_factor(scale), offset=_float16_factor(offset))


def _q5_0(blocks: Tensor) -> Codes:
    scale, high, low = blocks.split([2, 4, 16], -1)
    codes = _five_bit_codes(low, high)
    return Codes(WeightFormat(bits=5, zero=16), codes, scale=_float16_factor(scale))


def _q5_1(blocks: Tensor) -> Codes:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = _five_bit_codes(low, high)
    return Codes(WeightFormat(bits=5), codes, scale=_float16_factor(scale), offset=_float16_factor(offset))


def _q8_0(blocks: Tensor) -> Codes:
    scale, signed_codes = blocks.split([2, 32], -1)
    return Codes(INT8, (signed_codes ^ 128).flatten(1), scale=_float16_factor(scale))


def _with_minimums(bits: int, codes: Tensor, scales: Tensor, minimums: Tensor, super_factors: Tensor) -> Codes:
    """Returns a K-quant whose groups each subtract a minimum. `super_factors` has a float16 for either kind."""
    span = _SUPER_BLOCK // scales.shape[-1]
    return Codes(
        format=WeightFormat(bits),
        codes=codes.flatten(1),
        scale=Factor(scales.flatten(1), span),
        super_scale=_float16_factor(super_factors[..., :2], _SUPER_BLOCK),
        offset=Factor(minimums.flatten(1), span),
        super_offset=_float16_factor(super_factors[..., 2:], _SUPER_BLOCK, sign=-1),
    )


def _with_signed_scales(weight_format: WeightFormat, codes: Tensor, scales: Tensor, super_scale: Tensor) -> Codes:
    span = _SUPER_BLOCK // scales.shape[-1]
    return Codes(
        format=weight_format,
        codes=codes.flatten(1),
        scale=Factor(scales.flatten(1).view(torch.int8), span),
        super_scale=_float16_factor(super_scale, _SUPER_BLOCK),
    )


def _q2_k(blocks: Tensor) -> Codes:
    scales_and_minimums, packed_codes, super_factors = blocks.split([16, 64, 4], -1)
    codes = fields(packed_codes, bits=2, run_bytes=32)
    scales = scales_and_minimums & 15
    minimums = scales_and_minimums >> 4
    return _with_minimums(2, codes, scales, minimums, super_factors)


def _q3_k(blocks: Tensor) -> Codes:
    high, low, low_scales, high_scales, super_scale = blocks.split([32, 64, 8, 4, 2], -1)
    codes = fields(low, bits=2, run_bytes=32) | (fields(high, bits=1, run_bytes=32) << 2)
    scales = fields(low_scales, bits=4, run_bytes=8) | (fields(high_scales, bits=2, run_bytes=4) << 4)
    return _with_signed_scales(WeightFormat(bits=3, zero=4), codes, scales - 32, super_scale)


def _six_bit_scales_and_minimums(data: Tensor) -> tuple[Tensor, Tensor]:
    """Unpacks eight scales and eight minimums from 12 bytes.

    The first four of each kind have a byte each. The last four keep their top two bits in those
    bytes too, and their low nibbles in the last four bytes.
    """
    scale_bytes, minimum_bytes, nibbles = data.split(4, -1)

    def unpack(first_four: Tensor, low_nibbles: Tensor) -> Tensor:
        last_four = low_nibbles | ((first_four >> 6) << 4)
        return torch.cat([first_four & 63, last_four], -1)

    return unpack(scale_bytes, nibbles & 15), unpack(minimum_bytes, nibbles >> 4)


def _q4_k(blocks: Tensor) -> Codes:
    super_factors, scales_and_minimums, packed_codes = blocks.split([4, 12, 128], -1)
    codes = fields(packed_codes, bits=4, run_bytes=32)
    scales, minimums = _six_bit_scales_and_minimums(scales_and_minimums)
    return _with_minimums(4, codes, scales, minimums, super_factors)


def _q5_k(blocks: Tensor) -> Codes:
    super_factors, scales_and_minimums, high, low = blocks.split([4, 12, 32, 128], -1)
    codes = fields(low, bits=4, run_bytes=32) | (fields(high, bits=1, run_bytes=32) << 4)
    scales, minimums = _six_bit_scales_and_minimums(scales_and_minimums)
    return _with_minimums(5, codes, scales, minimums, super_factors)


def _q6_k(blocks: Tensor) -> Codes:
    low, high, scales, super_scale = blocks.split([128, 64, 16, 2], -1)
    codes = fields(low, bits=4, run_bytes=64) | (fields(high, bits=2, run_bytes=32) << 4)
    return _with_signed_scales(WeightFormat(bits=6, zero=32), codes, scales, super_scale)


def _iq4_nl(blocks: Tensor) -> Codes:
    scale, codes = blocks.split([2, 16], -1)
    return Codes(_IQ4, _nibbles(codes), scale=_float16_factor(scale))


def _iq4_xs(blocks: Tensor) -> Codes:
    super_scale, high_scales, low_scales, packed_codes = blocks.split([2, 2, 4, 128], -1)
    codes = fields(packed_codes, bits=4, run_bytes=16)
    scales = fields(low_scales, bits=4) | (fields(high_scales, bits=2) << 4)
    return _with_signed_scales(_IQ4, codes, scales - 32, super_scale)


def mxfp4(codes: Tensor, exponents: Tensor) -> Codes:
    """Returns 4-bit floats with a power of two for each block. The super-scale undoes the doubling of FP4's levels."""
    scale = Factor(exponents.contiguous().view(torch.float8_e8m0fnu), _BLOCK)
    half = Factor(torch.full((len(codes), 1), 0.5, dtype=torch.float16), WHOLE_ROW)
    return Codes(FP4, codes, scale=scale, super_scale=half)


def _mxfp4_blocks(blocks: Tensor) -> Codes:
    return mxfp4(codes=_nibbles(blocks[..., 1:]), exponents=blocks[..., 0])


def _nvfp4(blocks: Tensor) -> Codes:
    """A scale is an E4M3 without a sign, whose NaN counts as zero."""
    scale_bytes, packed_codes = blocks.split([4, 32], -1)
    magnitudes = scale_bytes.flatten(1) & 0x7F
    scale = Factor(magnitudes.masked_fill(magnitudes == 0x7F, 0).view(torch.float8_e4m3fn), 16)
    half = Factor(torch.full((len(blocks), 1), 0.5), WHOLE_ROW)
    return Codes(FP4, fields(packed_codes, bits=4, run_bytes=8).flatten(1), scale=scale, super_scale=half)


def _f8_e4m3(blocks: Tensor) -> Codes:
    return Codes(FLOATS, blocks.flatten(1).view(torch.float8_e4m3fn))


def _q1_0(blocks: Tensor) -> Codes:
    scale, bits = blocks.split([2, 16], -1)
    signs = WeightFormat(bits=1, levels=(-1, 1, *[0] * 14))
    return Codes(signs, fields(bits, bits=1).flatten(1), scale=_float16_factor(scale, span=128))


def _q2_0(blocks: Tensor) -> Codes:
    scale, codes = blocks.split([2, 16], -1)
    return Codes(_TERNARY, fields(codes, bits=2).flatten(1), scale=_float16_factor(scale, span=64))


def _tq1_0(blocks: Tensor) -> Codes:
    """A byte is a fraction of 256 whose first five digits in base 3, or four, are codes, a digit at a time."""
    *runs, scale = blocks.split([32, 16, 4, 2], -1)
    digits = []
    for run, num_digits in zip(runs, (5, 5, 4), strict=True):
        digits += [((run.int() * 3**place) % 256 * 3) >> 8 for place in range(num_digits)]
    codes = torch.cat(digits, -1).flatten(1).to(torch.uint8)
    return Codes(_TERNARY, codes, scale=_float16_factor(scale, _SUPER_BLOCK))


def _tq2_0(blocks: Tensor) -> Codes:
    packed_codes, scale = blocks.split([64, 2], -1)
    codes = fields(packed_codes, bits=2, run_bytes=32).flatten(1)
    return Codes(_TERNARY, codes, scale=_float16_factor(scale, _SUPER_BLOCK))


class BlockType(NamedTuple):
    name: str
    weights: int  # in a block
    nbytes: int  # of a block
    decode: Callable[[Tensor], Codes]
    dtype: torch.dtype | None = None  # only if the type is not quantized
    takes_scale: bool = False  # a file may have a factor for the whole matrix, in a tensor beside it


def _floats(name: str, dtype: torch.dtype) -> BlockType:
    def decode(blocks: Tensor) -> Codes:
        return Codes(FLOATS, blocks.flatten(1).view(dtype))

    return BlockType(name, weights=1, nbytes=dtype.itemsize, decode=decode, dtype=dtype)


# The keys of both tables are ggml's numbers for the types.
TYPES = {
    0: _floats("F32", torch.float32),
    1: _floats("F16", torch.float16),
    30: _floats("BF16", torch.bfloat16),
    2: BlockType("Q4_0", weights=_BLOCK, nbytes=18, decode=_q4_0),
    3: BlockType("Q4_1", weights=_BLOCK, nbytes=20, decode=_q4_1),
    6: BlockType("Q5_0", weights=_BLOCK, nbytes=22, decode=_q5_0),
    7: BlockType("Q5_1", weights=_BLOCK, nbytes=24, decode=_q5_1),
    8: BlockType("Q8_0", weights=_BLOCK, nbytes=34, decode=_q8_0),
    10: BlockType("Q2_K", weights=_SUPER_BLOCK, nbytes=84, decode=_q2_k),
    11: BlockType("Q3_K", weights=_SUPER_BLOCK, nbytes=110, decode=_q3_k),
    12: BlockType("Q4_K", weights=_SUPER_BLOCK, nbytes=144, decode=_q4_k),
    13: BlockType("Q5_K", weights=_SUPER_BLOCK, nbytes=176, decode=_q5_k),
    14: BlockType("Q6_K", weights=_SUPER_BLOCK, nbytes=210, decode=_q6_k),
    20: BlockType("IQ4_NL", weights=_BLOCK, nbytes=18, decode=_iq4_nl),
    23: BlockType("IQ4_XS", weights=_SUPER_BLOCK, nbytes=136, decode=_iq4_xs),
    39: BlockType("MXFP4", weights=_BLOCK, nbytes=17, decode=_mxfp4_blocks),
    19: BlockType("IQ1_S", weights=_SUPER_BLOCK, nbytes=50, decode=ggml_codebooks.iq1_s),
    29: BlockType("IQ1_M", weights=_SUPER_BLOCK, nbytes=56, decode=ggml_codebooks.iq1_m),
    16: BlockType("IQ2_XXS", weights=_SUPER_BLOCK, nbytes=66, decode=ggml_codebooks.iq2_xxs),
    17: BlockType("IQ2_XS", weights=_SUPER_BLOCK, nbytes=74, decode=ggml_codebooks.iq2_xs),
    22: BlockType("IQ2_S", weights=_SUPER_BLOCK, nbytes=82, decode=ggml_codebooks.iq2_s),
    18: BlockType("IQ3_XXS", weights=_SUPER_BLOCK, nbytes=98, decode=ggml_codebooks.iq3_xxs),
    21: BlockType("IQ3_S", weights=_SUPER_BLOCK, nbytes=110, decode=ggml_codebooks.iq3_s),
    34: BlockType("TQ1_0", weights=_SUPER_BLOCK, nbytes=54, decode=_tq1_0),
    35: BlockType("TQ2_0", weights=_SUPER_BLOCK, nbytes=66, decode=_tq2_0),
    41: BlockType("Q1_0", weights=128, nbytes=18, decode=_q1_0),
    42: BlockType("Q2_0", weights=64, nbytes=18, decode=_q2_0),
    40: BlockType("NVFP4", weights=64, nbytes=36, decode=_nvfp4, takes_scale=True),
    43: BlockType("F8_E4M3", weights=1, nbytes=1, decode=_f8_e4m3, takes_scale=True),
}
# llama.cpp writes no weights in these.
REFUSED_TYPES = {9: "Q8_1", 15: "Q8_K", 28: "F64"}
