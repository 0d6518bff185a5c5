# mypy: disable-error-code="no-untyped-def"
"""This module tiles sequences of different lengths, in a grid that depends only on the step's shapes."""

import triton
import triton.language as tl

SEQUENCES_AT_ONCE = tl.constexpr(256)


def num_tiles(rows: int, sequences: int, tile_rows: int) -> int:
    """Returns enough tiles, however the rows divide among the sequences. Each sequence has at most one empty tile."""
    return rows // tile_rows + sequences


@triton.jit
def find_tile(query_starts, first_sequence, end_sequence, tile, ROWS_PER_TOKEN: tl.constexpr, ROWS: tl.constexpr):
    """Returns the sequence that has this one of the `num_tiles` tiles, and the tile's first row in that sequence.

    A sequence's first tile is numbered by the rows before it, in whole tiles, plus the sequences
    before it.
    """
    first_token = tl.load(query_starts + first_sequence)
    sequences_before = first_sequence * 0
    for base in range(first_sequence + 1, end_sequence, SEQUENCES_AT_ONCE):
        sequences = base + tl.arange(0, SEQUENCES_AT_ONCE)
        starts = tl.load(query_starts + sequences, sequences < end_sequence, 0)
        rows_before = (starts - first_token).to(tl.int32) * ROWS_PER_TOKEN
        first_tiles = rows_before // ROWS + sequences - first_sequence
        has_begun = (sequences < end_sequence) & (first_tiles <= tile)
        sequences_before += tl.sum(has_begun.to(tl.int32), 0)
    tile_in_sequence = tile - sequences_before
    start = tl.load(query_starts + first_sequence + sequences_before)
    tile_in_sequence -= (start - first_token).to(tl.int32) * ROWS_PER_TOKEN // ROWS
    return (first_sequence + sequences_before).to(tl.int64), tile_in_sequence * ROWS
