"""This module decodes GGUF's IQ1, IQ2 and IQ3 types, in which an index picks four or eight weights from a grid.

The grids come from the `gguf` package. In IQ2 and IQ3 they hold magnitudes, and each weight has a
sign of its own. A group's scale is an odd number times a fraction of the block's float16.
"""

import functools

import torch
from torch import Tensor

from compile_engine.ops.quantization.weight_format import Codebook, Codes, Factor, WeightFormat
from compile_engine.quant.bits import fields

_BLOCK = 256


def _grid(type_name: str) -> Tensor:
    from gguf import quants

    block_type = getattr(quants, type_name)
    block_type.init_grid()
    return torch.tensor(block_type.grid).view(block_type.grid_shape)


@functools.cache
def _signed_format(type_name: str) -> WeightFormat:
    magnitudes, entries = _grid(type_name).unique(return_inverse=True)
    positive = [*magnitudes.tolist(), *[0.0] * (8 - len(magnitudes))]
    levels = (*positive, *(-level for level in positive))
    return WeightFormat(4, levels=levels, codebook=Codebook(entries.to(torch.uint8), has_signs=True))


@functools.cache
def _shifted_format() -> WeightFormat:
    """Returns IQ1's format. Its grid of -1, 0 and 1 is there twice: an eighth higher, and then an eighth lower."""
    grid = _grid("IQ1_S")
    eighths, entries = torch.cat([8 * grid + 1, 8 * grid - 1]).unique(return_inverse=True)
    levels = (*eighths.tolist(), *[0.0] * (16 - len(eighths)))
    return WeightFormat(4, levels=levels, codebook=Codebook(entries.to(torch.uint8), has_signs=False))


def _codes(
    weight_format: WeightFormat, indices: Tensor, signs: Tensor | None, scales: Tensor, unit: Tensor, fraction: float
) -> Codes:
    """Makes the codes from fields that are `[rows, blocks, ...]`.

    A sign is a bit of a byte, `scales` count odd numbers, and `unit` has a float16's bytes.
    """
    assert weight_format.codebook
    indices = indices.flatten(1).int()
    codes = weight_format.codebook.entries[indices].flatten(1)
    if signs is not None:
        codes |= fields(signs.flatten(1).to(torch.uint8), bits=1) << 3
    scales = (2 * scales.flatten(1) + 1).to(torch.uint8)
    # In float16 the fraction could fall among the subnormals, and lose bits.
    units = _as(unit, torch.float16).flatten(1).float() * fraction
    return Codes(
        weight_format,
        codes,
        scale=Factor(scales, codes.shape[1] // scales.shape[1]),
        super_scale=Factor(units, _BLOCK),
        indices=indices,
    )


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    # The clone is contiguous and aligned, as a view with a wider dtype needs.
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _bit_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the lowest `count` fields of each word, in a new last dimension."""
    return (words[..., None].int() >> torch.arange(0, bits * count, bits, dtype=torch.int32)) & (2**bits - 1)


def _with_parity(seven_signs: Tensor) -> Tensor:
    """Adds the eighth sign, which makes the number of negative weights even."""
    parity = seven_signs ^ (seven_signs >> 4)
    parity ^= parity >> 2
    parity ^= parity >> 1
    return seven_signs | (parity & 1) << 7


def _signs_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    """Reads 32-bit words that have four times seven signs, and a scale above them."""
    return _with_parity(_bit_fields(words, 7, 4)), (words >> 28) & 15


def iq2_xxs(blocks: Tensor) -> Codes:
    unit, groups = blocks.split([2, 64], -1)
    indices, words = groups.unflatten(-1, (8, 8)).split(4, -1)
    signs, scales = _signs_and_scales(_as(words, torch.int32))
    return _codes(_signed_format("IQ2_XXS"), indices, signs, scales, unit, 1 / 8)


def iq2_xs(blocks: Tensor) -> Codes:
    unit, indices_and_signs, scales = blocks.split([2, 64, 8], -1)
    words = _as(indices_and_signs, torch.int16).int()
    signs = _with_parity((words >> 9) & 127)
    return _codes(_signed_format("IQ2_XS"), words & 511, signs, fields(scales, bits=4), unit, 1 / 8)


def iq2_s(blocks: Tensor) -> Codes:
    unit, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], -1)
    indices = low | fields(high, bits=2).int() << 8
    return _codes(_signed_format("IQ2_S"), indices, signs, fields(scales, bits=4), unit, 1 / 8)


def iq3_xxs(blocks: Tensor) -> Codes:
    unit, indices, words = blocks.split([2, 64, 32], -1)
    signs, scales = _signs_and_scales(_as(words, torch.int32))
    return _codes(_signed_format("IQ3_XXS"), indices, signs, scales, unit, 1 / 4)


def iq3_s(blocks: Tensor) -> Codes:
    unit, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], -1)
    indices = low | fields(high, bits=1).int() << 8
    return _codes(_signed_format("IQ3_S"), indices, signs, fields(scales, bits=4), unit, 1)


def iq1_s(blocks: Tensor) -> Codes:
    """A group's word has three more bits for each of its four indices, then its scale, and then its shift."""
    unit, low, word_bytes = blocks.split([2, 32, 16], -1)
    words = _as(word_bytes, torch.int16).int()
    high = _bit_fields(words, 3, 4) | ((words[..., None] >> 15) & 1) << 3
    return _codes(_shifted_format(), low | high.flatten(-2) << 8, None, (words >> 12) & 7, unit, 1 / 8)


def iq1_m(blocks: Tensor) -> Codes:
    """Each index has its own shift. Four words have four scales each, and above them a nibble of the float16."""
    low, high, word_bytes = blocks.split([32, 16, 8], -1)
    words = _as(word_bytes, torch.int16).int()
    nibbles = (words >> 12) & 15
    unit = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).to(torch.uint8)
    indices = low | fields(high, bits=4).int() << 8
    return _codes(_shifted_format(), indices, None, _bit_fields(words, 3, 4), unit, 1 / 8)
