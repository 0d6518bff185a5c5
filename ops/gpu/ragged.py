# mypy: disable-error-code="no-untyped-def"
"""Tiles over sequences of different lengths, in a grid that depends only on the step's shapes."""

import triton
import triton.language as tl

SCANNED = tl.constexpr(256)  # sequences at a time


def num_tiles(rows: int, sequences: int, tile_rows: int) -> int:
    """Enough, however the rows divide among the sequences. At most one of each sequence's is empty."""
    return rows // tile_rows + sequences


@triton.jit
def find_tile(starts, first, end, tile, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr):
    """Which of the sequences [first, end) has this one of `num_tiles`, and its first row within the sequence."""
    origin = tl.load(starts + first)
    passed = first * 0
    for base in range(first + 1, end, SCANNED):
        i = base + tl.arange(0, SCANNED)
        begins = (tl.load(starts + i, i < end, 0) - origin).to(tl.int32) * PER_TOKEN // ROWS + i - first
        passed += tl.sum(((i < end) & (begins <= tile)).to(tl.int32), 0)
    own = tile - passed - (tl.load(starts + first + passed) - origin).to(tl.int32) * PER_TOKEN // ROWS
    return (first + passed).to(tl.int64), own * ROWS
