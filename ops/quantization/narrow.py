"""Codes of fewer than four bits are held in their own size, and the kernels widen them to nibbles as they read them.

The kernels' unit is a word of eight nibbles (see layout.py). A panel of such codes has up to three
sections of words, each `[words, 32]`:

- **Low.** Two bits of each code, so that a stored word holds those of two words. Or the low byte of each index into a
  codebook, whose entries are whole words or half words.
- **High.** The further bits of each index.
- **Top.** One more bit of each code, such as its sign, so that a stored word holds those of four words.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.ops.quantization.weight_format import Codebook, Codes

WORD_CODES = 8
_WORD_BITS = 32
_NO_BIT = -1
_SIGN_BIT = 3


class Narrowing(NamedTuple):
    """A Narrowing says which sections a segment has. csrc/matmul/narrow.h has the same fields."""

    low_bits: int = 0  # of a code, or of an index if there is a codebook
    high_bits: int = 0  # of an index
    top_bit: int = _NO_BIT  # the place in a code of the bit that the top section holds
    entry_codes: int = 0  # of the codebook: 4 or 8, or 0 without one

    @property
    def is_used(self) -> bool:
        return self != Narrowing()

    def section_words(self, depth: int) -> list[int]:
        """Returns how many words a row has in each section."""
        num_fields = depth // (self.entry_codes or 1)
        num_top_bits = 0 if self.top_bit == _NO_BIT else depth
        bits = (num_fields * self.low_bits, num_fields * self.high_bits, num_top_bits)
        return [-(-each // _WORD_BITS) for each in bits]


def narrowing_of(rows: Codes) -> Narrowing:
    codebook = rows.format.codebook
    if codebook and rows.indices is not None:
        return Narrowing(
            low_bits=8,
            high_bits={256: 0, 512: 1, 1024: 2, 4096: 4}[len(codebook.entries)],
            top_bit=_SIGN_BIT if codebook.has_signs else _NO_BIT,
            entry_codes=codebook.entries.shape[1],
        )
    by_bits = {1: Narrowing(top_bit=0), 2: Narrowing(low_bits=2), 3: Narrowing(low_bits=2, top_bit=2)}
    return by_bits.get(rows.format.bits, Narrowing())


def codebook_words(codebook: Codebook) -> Tensor:
    """Returns each entry as a word, or as the low nibbles of one."""
    quads = codebook.entries.contiguous().view(torch.int32)
    return quads[:, 0] | quads[:, 1] << 4 if quads.shape[1] == 2 else quads[:, 0]


def narrowed(words: Tensor, indices: Tensor | None, narrowing: Narrowing) -> Tensor:
    """Returns the sections of some rows, one after another. `words` has their nibbles, in whole steps."""
    depth = words.shape[1] * WORD_CODES
    sections = []
    if narrowing.entry_codes:
        assert indices is not None
        padded = torch.nn.functional.pad(indices.int(), (0, depth // narrowing.entry_codes - indices.shape[1]))
        sections.append(_joined(padded & 0xFF, 8, _WORD_BITS // 8))
        if narrowing.high_bits:
            sections.append(_joined(padded >> 8, narrowing.high_bits, _WORD_BITS // narrowing.high_bits))
    elif narrowing.low_bits:
        sections.append(_joined(words & 0x33333333, 2, 2))
    if narrowing.top_bit != _NO_BIT:
        sections.append(_joined(words >> narrowing.top_bit & 0x11111111, 1, 4))
    return torch.cat(sections, 1)


def widened(stored: Tensor, narrowing: Narrowing, depth: int, codebook: Tensor) -> Tensor:
    """Undoes `narrowed`, and returns the words. `codebook` is as `codebook_words` gives it."""
    low, high, top = stored.split(narrowing.section_words(depth), 1)
    words = stored.new_zeros(len(stored), depth // WORD_CODES)
    if narrowing.entry_codes:
        indices = _split(low, 8, _WORD_BITS // 8) & 0xFF
        if narrowing.high_bits:
            high_fields = _split(high, narrowing.high_bits, _WORD_BITS // narrowing.high_bits)
            indices |= (high_fields[:, : indices.shape[1]] & (2**narrowing.high_bits - 1)) << 8
        words = _joined(codebook[indices], 4, WORD_CODES // narrowing.entry_codes)
    elif narrowing.low_bits:
        words = _split(low, 2, 2) & 0x33333333
    if narrowing.top_bit != _NO_BIT:
        words = words | (_split(top, 1, 4) & 0x11111111) << narrowing.top_bit
    return words


def _joined(fields: Tensor, shift: int, count: int) -> Tensor:
    """Joins each `count` adjacent words into one, in which each lies `shift` bits above the one before."""
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[1] % count))
    first, *others = padded.unflatten(1, (-1, count)).unbind(-1)
    for number, field in enumerate(others, 1):
        first = first | field << (number * shift)
    return first


def _split(words: Tensor, shift: int, count: int) -> Tensor:
    """Undoes `_joined`, but leaves the bits of the later fields for the caller to mask."""
    return torch.stack([words >> (number * shift) for number in range(count)], -1).flatten(1)
