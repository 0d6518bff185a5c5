# mypy: disable-error-code="no-untyped-def"
"""LoRA shrink and expand in Triton. Triton reads annotations as its own types, so tensors have none.

Both work on the tiles of `sort_by_slot`, each of which has one adapter, as Punica's SGMV does. A program takes every
so many of them, so a grid of any size is right.
"""

import triton
import triton.language as tl

from compile_engine.metadata.lora_weights import ALIGNMENT
from compile_engine.ops.lora import Entry

RANKS = 16
COLUMNS = 128
_RANKS, _COLUMNS, _ALIGNMENT, _DEPTH, _NARROW = map(tl.constexpr, (RANKS, COLUMNS, ALIGNMENT, 128, 16))
_FIELDS = tl.constexpr(len(Entry._fields))
_START, _WIDTH, _RANK, _WHOLE, _DOWN, _UP, _SCALE, _BIAS, _SCALING = map(tl.constexpr, range(len(Entry._fields)))
_VARYING = ["tokens", "num_slots", "max_rank", "splits"]


@triton.jit
def _first_place(tiles, tile, tokens):
    return tl.load(tiles + tile * 3 + 2, tile < tokens, tokens).to(tl.int32)


@triton.jit
def _tile(tiles, first, tokens, ROWS: tl.constexpr):
    """Its tokens, which of them are real, and its slot."""
    place = first + tl.arange(0, ROWS)
    slot = tl.load(tiles + first * 3 + 1)
    real = tl.load(tiles + place * 3 + 1, place < tokens, 0) == slot
    return tl.load(tiles + place * 3, place < tokens, 0), real, slot


@triton.jit
def _multiple(number, OF: tl.constexpr):
    """The same number, in a form from which Triton sees that it may use vector loads."""
    return number // OF * OF


@triton.jit
def _matmul(x, real, matrix, columns, wanted, first, end, IN: tl.constexpr, STEP: tl.constexpr):
    """The rows at `x` times the rows `columns` of a matrix `[n, IN]`, over the features [first, end)."""
    sums = tl.zeros([x.shape[0], columns.shape[0]], tl.float32)
    for base in range(first, end, STEP):
        k = base + tl.arange(0, STEP)
        rows = tl.load(x[:, None] + k[None, :], real[:, None] & (k < IN)[None, :], 0.0)
        at = matrix + columns.to(tl.int64)[None, :] * IN + k[:, None]
        sums = tl.dot(rows, tl.load(at, wanted[None, :] & (k < IN)[:, None], 0.0), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=_VARYING)
def shrink_kernel(
    shrunk, x, arena, index, tiles, x_stride, tokens, num_slots, max_rank, splits,
    PARTS: tl.constexpr, IN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, parts * tiles of the rank, splits). `shrunk` is `[splits, tokens, parts, rank]`."""
    STEP: tl.constexpr = 32 if arena.dtype.element_ty == tl.float32 else _DEPTH
    part = tl.program_id(1) % PARTS
    first_rank = tl.program_id(1) // PARTS * _RANKS
    r = first_rank + tl.arange(0, _RANKS)
    split_size = tl.cdiv(tl.cdiv(IN, STEP), splits) * STEP
    tile = tl.program_id(0)
    begin = tl.program_id(2) * split_size
    first = _first_place(tiles, tile, tokens)
    while first < tokens:
        token, real, slot = _tile(tiles, first, tokens, ROWS)
        entry = index + (part * num_slots + slot) * _FIELDS
        rank = tl.load(entry + _RANK)
        if first_rank < rank:
            down = arena + _multiple(tl.load(entry + _DOWN), _ALIGNMENT)
            end = tl.minimum(begin + split_size, IN)
            sums = _matmul(x + token * x_stride, real, down, r, r < rank, begin, end, IN, STEP)
            to = shrunk + ((tl.program_id(2) * tokens + token) * PARTS + part) * _multiple(max_rank, _RANKS)
            tl.store(to[:, None] + r[None, :], sums, real[:, None])
        tile += tl.num_programs(0)
        first = _first_place(tiles, tile, tokens)


@triton.jit
def _expand(
    out, shrunk, x, real, arena, entry, c, split_stride, splits, IN: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """The columns `c` of one part. `out`, `shrunk` and `x` point to the tile's rows. ALIGNED rules out a `whole`."""
    start = tl.load(entry + _START).to(tl.int32)
    width = tl.load(entry + _WIDTH).to(tl.int32)
    if ALIGNED:
        start = _multiple(start, 8)
        width = _multiple(width, 8)
    rank = tl.load(entry + _RANK).to(tl.int32)
    both = real[:, None] & (c < width)[None, :]
    to = (out + start)[:, None] + c[None, :]
    if shrunk is None:
        ids = tl.load(x, real, 0)
    result = tl.zeros(both.shape, tl.float32)
    for base in range(0, rank, _RANKS):
        r = base + tl.arange(0, _RANKS)
        if shrunk is None:
            at = arena + tl.load(entry + _DOWN) + ids[:, None] * rank + r[None, :]
            low = tl.load(at, real[:, None] & (r < rank)[None, :], 0.0)
        else:
            low = tl.zeros([real.shape[0], _RANKS], tl.float32)
            for split in range(splits):
                low += tl.load((shrunk + split * split_stride)[:, None] + r[None, :], real[:, None], 0.0)
        scaled = low * tl.load(entry + _SCALING).to(tl.int32).to(tl.float32, bitcast=True)
        up = arena + _multiple(tl.load(entry + _UP), _ALIGNMENT) + r[:, None] * width + c[None, :]
        weights = tl.load(up, (r < rank)[:, None] & (c < width)[None, :], 0.0)
        result = tl.dot(scaled.to(weights.dtype), weights, result, input_precision="ieee")
    if ALIGNED:
        result += tl.load(to, both, 0.0).to(tl.float32)
    else:
        whole = _multiple(tl.load(entry + _WHOLE), _ALIGNMENT)
        if whole == 0:
            result += tl.load(to, both, 0.0).to(tl.float32)
        elif shrunk is None:
            result += tl.load(arena + whole + ids[:, None] * width + c[None, :], both, 0.0).to(tl.float32)
        else:
            result += _matmul(x, real, arena + whole, c, c < width, 0, IN, IN, 32)
    scale = _multiple(tl.load(entry + _SCALE), _ALIGNMENT)
    bias = _multiple(tl.load(entry + _BIAS), _ALIGNMENT)
    if scale != 0:
        result *= tl.load(arena + scale + c, c < width, 1.0).to(tl.float32)[None, :]
    if bias != 0:
        result += tl.load(arena + bias + c, c < width, 0.0).to(tl.float32)[None, :]
    tl.store(to, result.to(out.dtype.element_ty), both)


@triton.jit(do_not_specialize=_VARYING)
def expand_kernel(
    out, out_stride, shrunk, x, arena, index, tiles, x_stride, tokens, num_slots, max_rank, splits,
    PARTS: tl.constexpr, IN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, tiles of the columns of all parts). For an embedding, `x` holds ids and `shrunk` is None."""
    tile = tl.program_id(0)
    row_size = _multiple(max_rank, _RANKS)
    first = _first_place(tiles, tile, tokens)
    while first < tokens:
        token, real, slot = _tile(tiles, first, tokens, ROWS)
        part = tile * 0
        column = tl.program_id(1) * _COLUMNS
        for earlier in tl.static_range(PARTS - 1):
            padded = tl.cdiv(tl.load(index + (earlier * num_slots + slot) * _FIELDS + _WIDTH), _COLUMNS).to(tl.int32)
            is_past = ((part == earlier) & (column >= padded * _COLUMNS)).to(tl.int32)
            part = part + is_past
            column = column - is_past * padded * _COLUMNS
        entry = index + (part * num_slots + slot) * _FIELDS
        width = tl.load(entry + _WIDTH).to(tl.int32)
        if column < width:
            to = out + token * out_stride
            rows = x + token * x_stride
            stride = tokens * PARTS * row_size
            low = None if shrunk is None else shrunk + (token * PARTS + part) * row_size
            if ((tl.load(entry + _START) | width) % 8 == 0) & (tl.load(entry + _WHOLE) == 0):
                _expand(to, low, rows, real, arena, entry, column + tl.arange(0, _COLUMNS), stride, splits, IN, True)
            else:  # in narrow tiles, since this rare branch would set the whole kernel's registers
                for base in range(column, tl.minimum(column + _COLUMNS, width), _NARROW):
                    _expand(to, low, rows, real, arena, entry, base + tl.arange(0, _NARROW), stride, splits, IN, False)
        tile += tl.num_programs(0)
        first = _first_place(tiles, tile, tokens)
