# mypy: disable-error-code="no-untyped-def"
"""LoRA shrink and expand in Triton. Triton reads annotations as its own types, so tensors have none.

Tokens stay in their order, in tiles. The `lanes` programs of a tile take its distinct slots round-robin, and each
multiplies all rows of its slot at once. So grouping by adapter needs no sort, and nothing from the host.
"""

import triton
import triton.language as tl

from compile_engine.ops.lora import Entry

ROWS, RANKS, DEPTH, COLUMNS = 16, 16, 64, 128
_ROWS, _RANKS, _DEPTH, _COLUMNS = (tl.constexpr(size) for size in (ROWS, RANKS, DEPTH, COLUMNS))
_FIELDS = tl.constexpr(len(Entry._fields))
_START, _WIDTH, _RANK, _WHOLE, _DOWN, _UP, _SCALE, _BIAS, _SCALING = map(tl.constexpr, range(len(Entry._fields)))
_NO_SLOT = tl.constexpr(2**30)
_VARYING = ["tokens", "lanes", "num_slots", "max_rank", "splits"]


@triton.jit
def _next_slot(slots, slot, skip):
    """The `skip`-th of the distinct `slots` above `slot`."""
    for _ in range(skip):
        slot = tl.min(tl.where(slots > slot, slots, _NO_SLOT), 0)
    return slot


@triton.jit
def _tile(adapter_slots, tokens, lanes):
    """The tile's tokens, their slots, and the first slot of this program."""
    token = (tl.program_id(0) // lanes).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    slots = tl.load(adapter_slots + token, token < tokens, 0).to(tl.int32)
    return token, slots, _next_slot(slots, tl.min(slots * 0, 0), tl.program_id(0) % lanes + 1)


@triton.jit
def _matmul(
    x, in_slot, matrix, columns, wanted, first, end, IN: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The rows at `x` times the rows `columns` of a matrix `[n, IN]`, over the features [first, end)."""
    sums = tl.zeros([_ROWS, WIDTH], tl.float32)
    for base in range(first, end, STEP):
        k = base + tl.arange(0, STEP)
        rows = tl.load(x[:, None] + k[None, :], in_slot[:, None] & (k < IN)[None, :], 0.0)
        weights = tl.load(
            matrix + columns.to(tl.int64)[None, :] * IN + k[:, None], wanted[None, :] & (k < IN)[:, None], 0.0
        )
        sums = tl.dot(rows, weights, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=_VARYING)
def shrink_kernel(
    shrunk, x, arena, index, adapter_slots, x_stride, tokens, lanes, num_slots, max_rank, splits,
    PARTS: tl.constexpr, IN: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles * lanes, parts * tiles of the rank, splits). `shrunk` is `[splits, tokens, parts, rank]`."""
    part, r = tl.program_id(1) % PARTS, tl.program_id(1) // PARTS * _RANKS + tl.arange(0, _RANKS)
    split_size = tl.cdiv(tl.cdiv(IN, _DEPTH), splits) * _DEPTH
    first = tl.program_id(2) * split_size
    token, slots, slot = _tile(adapter_slots, tokens, lanes)
    while slot < _NO_SLOT:
        entry = index + (part * num_slots + slot) * _FIELDS
        in_slot, rank = slots == slot, tl.load(entry + _RANK)
        if tl.min(r, 0) < rank:
            down = arena + tl.multiple_of(tl.load(entry + _DOWN), 16)
            end = tl.minimum(first + split_size, IN)
            sums = _matmul(x + token * x_stride, in_slot, down, r, r < rank, first, end, IN, _RANKS, _DEPTH)
            to = shrunk + ((tl.program_id(2) * tokens + token) * PARTS + part) * max_rank
            tl.store(to[:, None] + r[None, :], sums, in_slot[:, None])
        slot = _next_slot(slots, slot, lanes)


@triton.jit(do_not_specialize=_VARYING)
def expand_kernel(
    out, shrunk, x, arena, index, adapter_slots, out_stride, x_stride, tokens, lanes, num_slots, max_rank, splits,
    PARTS: tl.constexpr, IN: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles * lanes, tiles of the columns, parts). For an embedding, `x` holds ids, `shrunk` is None."""
    part, c = tl.program_id(2), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    token, slots, slot = _tile(adapter_slots, tokens, lanes)
    while slot < _NO_SLOT:
        entry = index + (part * num_slots + slot) * _FIELDS
        width = tl.load(entry + _WIDTH)
        if tl.program_id(1) * _COLUMNS < width:
            in_slot, wanted, rank = slots == slot, c < width, tl.load(entry + _RANK).to(tl.int32)
            both = in_slot[:, None] & wanted[None, :]
            to = out + (token * out_stride + tl.load(entry + _START))[:, None] + c[None, :]
            whole = tl.load(entry + _WHOLE)
            if shrunk is None:
                ids = tl.load(x + token * x_stride, in_slot, 0)
            if whole == 0:
                result = tl.load(to, both, 0.0).to(tl.float32)
            elif shrunk is None:
                result = tl.load(arena + whole + ids[:, None] * width + c[None, :], both, 0.0).to(tl.float32)
            else:  # in the smallest steps, since this rare branch sets the whole kernel's registers
                result = _matmul(x + token * x_stride, in_slot, arena + whole, c, wanted, 0, IN, IN, _COLUMNS, 16)
            for base in range(0, rank, _RANKS):
                r = base + tl.arange(0, _RANKS)
                held = in_slot[:, None] & (r < rank)[None, :]
                if shrunk is None:
                    low = tl.load(arena + tl.load(entry + _DOWN) + ids[:, None] * rank + r[None, :], held, 0.0)
                else:
                    low = tl.zeros([_ROWS, _RANKS], tl.float32)
                    for split in range(splits):
                        at = shrunk + ((split * tokens + token) * PARTS + part) * max_rank
                        low += tl.load(at[:, None] + r[None, :], held, 0.0)
                scaled = low * tl.load(entry + _SCALING).to(tl.int32).to(tl.float32, bitcast=True)
                up = arena + tl.load(entry + _UP) + r[:, None] * width + c[None, :]
                weights = tl.load(up, (r < rank)[:, None] & wanted[None, :], 0.0)
                result = tl.dot(scaled.to(weights.dtype), weights, result, input_precision="ieee")
            scale, bias = tl.load(entry + _SCALE), tl.load(entry + _BIAS)
            result *= tl.load(arena + scale + c, c < tl.where(scale != 0, width, 0), 1.0).to(tl.float32)[None, :]
            result += tl.load(arena + bias + c, c < tl.where(bias != 0, width, 0), 0.0).to(tl.float32)[None, :]
            tl.store(to, result.to(out.dtype.element_ty), both)
        slot = _next_slot(slots, slot, lanes)
