# mypy: disable-error-code="no-untyped-def"
"""These kernels are LoRA's shrink and expand.

Both work on the tiles of `sort_by_slot`, each of which has one adapter, as Punica's SGMV does. A
program takes every so many of the tiles, so a grid of any size is right.
"""

import triton
import triton.language as tl

from compile_engine.metadata.lora_weights import ALIGNMENT
from compile_engine.ops.lora import Entry

RANKS = 16  # in a tile
COLUMNS = 128  # in a tile

# A kernel can read only those globals that are constexpr.
_RANKS = tl.constexpr(RANKS)
_COLUMNS = tl.constexpr(COLUMNS)
_NARROW_COLUMNS = tl.constexpr(16)
_ALIGNMENT = tl.constexpr(ALIGNMENT)

# These are the places of an Entry's fields in a site's index.
_NUM_FIELDS = tl.constexpr(len(Entry._fields))
_START = tl.constexpr(Entry._fields.index("start"))
_WIDTH = tl.constexpr(Entry._fields.index("width"))
_RANK = tl.constexpr(Entry._fields.index("rank"))
_WHOLE = tl.constexpr(Entry._fields.index("whole"))
_DOWN = tl.constexpr(Entry._fields.index("down"))
_UP = tl.constexpr(Entry._fields.index("up"))
_SCALE = tl.constexpr(Entry._fields.index("scale"))
_BIAS = tl.constexpr(Entry._fields.index("bias"))
_SCALING = tl.constexpr(Entry._fields.index("scaling"))

_VARYING = ["num_tokens", "num_slots", "max_rank", "splits"]


@triton.jit
def _tile_start(tiles, tile, num_tokens):
    """Returns where a tile begins among the sorted tokens, which is `num_tokens` after the last tile."""
    return tl.load(tiles + tile * 3 + 2, tile < num_tokens, num_tokens).to(tl.int32)


@triton.jit
def _load_tile(tiles, tile_start, num_tokens, ROWS: tl.constexpr):
    """Returns a tile's tokens, a mask of the rows that it has, and its slot."""
    places = tile_start + tl.arange(0, ROWS)
    slot = tl.load(tiles + tile_start * 3 + 1)
    row_mask = tl.load(tiles + places * 3 + 1, places < num_tokens, 0) == slot
    tokens = tl.load(tiles + places * 3, places < num_tokens, 0)
    return tokens, row_mask, slot


@triton.jit
def _known_multiple(number, DIVISOR: tl.constexpr):
    """Returns the same number, in a form from which Triton sees that it may use vector loads."""
    return number // DIVISOR * DIVISOR


@triton.jit
def _matmul(
    x_rows, row_mask, matrix, columns, column_mask, first_feature, end_feature, IN: tl.constexpr, STEP: tl.constexpr
):
    """Multiplies the rows at `x_rows` by the rows `columns` of a matrix `[n, IN]`, over a range of the features."""
    sums = tl.zeros([x_rows.shape[0], columns.shape[0]], tl.float32)
    for base in range(first_feature, end_feature, STEP):
        features = base + tl.arange(0, STEP)
        x_ptrs = x_rows[:, None] + features[None, :]
        inputs = tl.load(x_ptrs, row_mask[:, None] & (features < IN)[None, :], 0.0)
        weight_ptrs = matrix + columns.to(tl.int64)[None, :] * IN + features[:, None]
        weights = tl.load(weight_ptrs, column_mask[None, :] & (features < IN)[:, None], 0.0)
        sums = tl.dot(inputs, weights, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=_VARYING)
def shrink_kernel(
    shrunk,
    x,
    arena,
    index,
    tiles,
    x_stride,
    num_tokens,
    num_slots,
    max_rank,
    splits,
    PARTS: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Multiplies the inputs by LoRA's A, into `shrunk`, which is `[splits, tokens, parts, rank]`.

    The grid is (tiles, parts * tiles of the rank, splits).
    """
    STEP: tl.constexpr = 32 if arena.dtype.element_ty == tl.float32 else 128
    part = tl.program_id(1) % PARTS
    first_rank = tl.program_id(1) // PARTS * _RANKS
    ranks = first_rank + tl.arange(0, _RANKS)
    split_size = tl.cdiv(tl.cdiv(IN, STEP), splits) * STEP
    tile = tl.program_id(0)
    split = tl.program_id(2)
    split_start = split * split_size
    tile_start = _tile_start(tiles, tile, num_tokens)
    while tile_start < num_tokens:
        tokens, row_mask, slot = _load_tile(tiles, tile_start, num_tokens, ROWS)
        entry = index + (part * num_slots + slot) * _NUM_FIELDS
        rank = tl.load(entry + _RANK)
        if first_rank < rank:
            down = arena + _known_multiple(tl.load(entry + _DOWN), _ALIGNMENT)
            split_end = tl.minimum(split_start + split_size, IN)
            x_rows = x + tokens * x_stride
            sums = _matmul(x_rows, row_mask, down, ranks, ranks < rank, split_start, split_end, IN, STEP)
            shrunk_rows = (split * num_tokens + tokens) * PARTS + part
            shrunk_ptrs = shrunk + shrunk_rows * _known_multiple(max_rank, _RANKS)
            tl.store(shrunk_ptrs[:, None] + ranks[None, :], sums, row_mask[:, None])
        tile += tl.num_programs(0)
        tile_start = _tile_start(tiles, tile, num_tokens)


@triton.jit
def _expand(
    out_rows,
    shrunk_rows,
    x_rows,
    row_mask,
    arena,
    entry,
    columns,
    split_stride,
    splits,
    IN: tl.constexpr,
    IS_PLAIN: tl.constexpr,
):
    """Applies an entry to some columns of its part, for one tile. For an embedding, `shrunk_rows` is None.

    IS_PLAIN promises that the part's start and width are multiples of 8, and that no matrix
    replaces the base model's.
    """
    start = tl.load(entry + _START).to(tl.int32)
    width = tl.load(entry + _WIDTH).to(tl.int32)
    if IS_PLAIN:
        start = _known_multiple(start, 8)
        width = _known_multiple(width, 8)
    rank = tl.load(entry + _RANK).to(tl.int32)
    out_mask = row_mask[:, None] & (columns < width)[None, :]
    out_ptrs = (out_rows + start)[:, None] + columns[None, :]
    if shrunk_rows is None:
        token_ids = tl.load(x_rows, row_mask, 0)

    result = tl.zeros(out_mask.shape, tl.float32)
    for base in range(0, rank, _RANKS):
        ranks = base + tl.arange(0, _RANKS)
        if shrunk_rows is None:
            down_ptrs = arena + tl.load(entry + _DOWN) + token_ids[:, None] * rank + ranks[None, :]
            shrunk = tl.load(down_ptrs, row_mask[:, None] & (ranks < rank)[None, :], 0.0)
        else:
            shrunk = tl.zeros([row_mask.shape[0], _RANKS], tl.float32)
            for split in range(splits):
                split_rows = shrunk_rows + split * split_stride
                shrunk += tl.load(split_rows[:, None] + ranks[None, :], row_mask[:, None], 0.0)
        scaling = tl.load(entry + _SCALING).to(tl.int32).to(tl.float32, bitcast=True)
        scaled = shrunk * scaling
        up = arena + _known_multiple(tl.load(entry + _UP), _ALIGNMENT)
        up_ptrs = up + ranks[:, None] * width + columns[None, :]
        weights = tl.load(up_ptrs, (ranks < rank)[:, None] & (columns < width)[None, :], 0.0)
        result = tl.dot(scaled.to(weights.dtype), weights, result, input_precision="ieee")

    if IS_PLAIN:
        result += tl.load(out_ptrs, out_mask, 0.0).to(tl.float32)
    else:
        replacement = _known_multiple(tl.load(entry + _WHOLE), _ALIGNMENT)
        if replacement == 0:
            result += tl.load(out_ptrs, out_mask, 0.0).to(tl.float32)
        elif shrunk_rows is None:
            embedding_ptrs = arena + replacement + token_ids[:, None] * width + columns[None, :]
            result += tl.load(embedding_ptrs, out_mask, 0.0).to(tl.float32)
        else:
            result += _matmul(x_rows, row_mask, arena + replacement, columns, columns < width, 0, IN, IN, 32)

    scale = _known_multiple(tl.load(entry + _SCALE), _ALIGNMENT)
    bias = _known_multiple(tl.load(entry + _BIAS), _ALIGNMENT)
    if scale != 0:
        result *= tl.load(arena + scale + columns, columns < width, 1.0).to(tl.float32)[None, :]
    if bias != 0:
        result += tl.load(arena + bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
    tl.store(out_ptrs, result.to(out_rows.dtype.element_ty), out_mask)


@triton.jit(do_not_specialize=_VARYING)
def expand_kernel(
    out,
    out_stride,
    shrunk,
    x,
    arena,
    index,
    tiles,
    x_stride,
    num_tokens,
    num_slots,
    max_rank,
    splits,
    PARTS: tl.constexpr,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Multiplies `shrunk` by LoRA's B, and applies the rest of each entry to `out`.

    The grid is (tiles, tiles of the columns of all parts). For an embedding, `x` holds ids and
    `shrunk` is None.
    """
    tile = tl.program_id(0)
    shrunk_stride = _known_multiple(max_rank, _RANKS)
    tile_start = _tile_start(tiles, tile, num_tokens)
    while tile_start < num_tokens:
        tokens, row_mask, slot = _load_tile(tiles, tile_start, num_tokens, ROWS)

        # This finds the program's part, and its first column there, by skipping the tiles of the
        # earlier parts.
        part = tile * 0
        first_column = tl.program_id(1) * _COLUMNS
        for earlier in tl.static_range(PARTS - 1):
            earlier_width = tl.load(index + (earlier * num_slots + slot) * _NUM_FIELDS + _WIDTH)
            earlier_tiles = tl.cdiv(earlier_width, _COLUMNS).to(tl.int32)
            num_skipped = ((part == earlier) & (first_column >= earlier_tiles * _COLUMNS)).to(tl.int32)
            part += num_skipped
            first_column -= num_skipped * earlier_tiles * _COLUMNS

        entry = index + (part * num_slots + slot) * _NUM_FIELDS
        width = tl.load(entry + _WIDTH).to(tl.int32)
        if first_column < width:
            out_rows = out + tokens * out_stride
            x_rows = x + tokens * x_stride
            split_stride = num_tokens * PARTS * shrunk_stride
            shrunk_rows = None if shrunk is None else shrunk + (tokens * PARTS + part) * shrunk_stride
            is_aligned = (tl.load(entry + _START) | width) % 8 == 0
            if is_aligned & (tl.load(entry + _WHOLE) == 0):
                columns = first_column + tl.arange(0, _COLUMNS)
                _expand(out_rows, shrunk_rows, x_rows, row_mask, arena, entry, columns, split_stride, splits, IN, True)
            else:
                # This rare branch takes narrow tiles, or it would set the whole kernel's number of
                # registers.
                for base in range(first_column, tl.minimum(first_column + _COLUMNS, width), _NARROW_COLUMNS):
                    narrow_columns = base + tl.arange(0, _NARROW_COLUMNS)
                    _expand(
                        out_rows,
                        shrunk_rows,
                        x_rows,
                        row_mask,
                        arena,
                        entry,
                        narrow_columns,
                        split_stride,
                        splits,
                        IN,
                        False,
                    )
        tile += tl.num_programs(0)
        tile_start = _tile_start(tiles, tile, num_tokens)
