# mypy: disable-error-code="no-untyped-def"
"""The ops of quantized.py. Weights are dequantized in registers, and activations keep their dtype.

A segment's format is a compile-time constant, which the host reads from the weight's header once, in the warm-up.
"""

import weakref
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile_engine.errors import UnsupportedModelError
from compile_engine.ops.gpu.attention import dense_rows
from compile_engine.ops.gpu.experts import num_expert_tiles, sorted_by_expert, tile_of_experts
from compile_engine.ops.gpu.matmul import own_depth, split_result, sum_splits, tile_rows, tiles, tuned
from compile_engine.ops.quantization.layout import STEP, Header, Segment, read_header

_TILES = {
    16: [tiles(64, 4, 3), tiles(32, 2, 3), tiles(128, 8, 3)],
    64: [tiles(64, 4, 3), tiles(128, 8, 3)],
    128: [tiles(64, 8, 3), tiles(128, 8, 3)],
}
_headers: dict[tuple[Any, int], tuple[Header, list[Segment]]] = {}


@triton.jit
def load_floats(address, index, DTYPE: tl.constexpr):
    """By the numbers of layout.DTYPES. Float8 is widened by its bits, since sm_80 cannot convert it."""
    if DTYPE == 1:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + index)
    elif DTYPE == 2:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)
    elif DTYPE == 3:
        values = (tl.load(address.to(tl.pointer_type(tl.int16)) + index).to(tl.int32) << 16).to(
            tl.float32, bitcast=True
        )
    else:
        bits = tl.load(address + index).to(tl.int32)
        if DTYPE == 4:
            values = ((bits ^ 128) - 128).to(tl.float32)
        elif DTYPE == 5:
            values = bits.to(tl.float32)
        elif DTYPE == 6:
            size = bits & 127
            normal = ((size << 20) + (120 << 23)).to(tl.float32, bitcast=True)
            values = tl.where(size < 8, size.to(tl.float32) / 512, tl.where(size == 127, float("nan"), normal))
            values = tl.where(bits < 128, values, -values)
        else:
            values = (bits << 23).to(tl.float32, bitcast=True)
    return values


@triton.jit
def factor(panel, lane, k, F: tl.constexpr, AT: tl.constexpr):
    """For the step that begins at `k`: one row if the factor holds for all of it, or else a row for each depth."""
    depth = k + tl.arange(0, 32 if F[AT + 1] % 32 else 1)[:, None]
    return load_floats(panel + F[AT + 2], depth // F[AT + 1] * 32 + lane, F[AT])


@triton.jit
def weights_of_step(weight, panel, lane, k, F: tl.constexpr):
    """[32, columns], in float32. `F` is `_format` of the segment, and `weight` points to its levels."""
    i = tl.arange(0, 32)[:, None]
    if F[1] == 0:
        values = load_floats(panel + F[5], (k + i) * 32 + lane, F[0])
    else:
        step = panel + F[5] + k * (F[1] * 4) + lane * 4 + i % 4
        quad = i // 4
        if F[1] == 8:
            codes = tl.load(step + quad * 128).to(tl.int32)
        else:
            codes = tl.load(step + quad // 2 * 128).to(tl.int32) >> (quad % 2 * 4) & 15
            if F[1] > 4:
                place = quad * (F[1] - 4)
                high = tl.load(step + (4 + place // 8) * 128).to(tl.int32) >> (place % 8)
                codes |= (high & ((1 << (F[1] - 4)) - 1)) << 4
        values = (tl.load(weight.to(tl.pointer_type(tl.float32)) + codes) if F[4] else codes.to(tl.float32)) - F[2]
    if F[3]:
        values -= factor(panel, lane, k, F, 12)
    if F[6]:
        scale = factor(panel, lane, k, F, 6)
        values *= scale * factor(panel, lane, k, F, 9) if F[9] else scale
    if F[12] and not F[3]:
        offset = factor(panel, lane, k, F, 12)
        values += offset * factor(panel, lane, k, F, 15) if F[15] else offset
    return values


@triton.jit
def features_of_step(order, k, ORDERED: tl.constexpr):
    features = k + tl.arange(0, 32)
    return tl.load(order.to(tl.pointer_type(tl.int32)) + features) if ORDERED else features


@tuned(_TILES, tiles(64, 8, 2), ["EXPERTS", "WIDTH", "DEPTH", "F"])
@triton.jit(do_not_specialize=["count", "levels", "order", "panels", "expert_bytes", "start"])
def quantized_kernel(
    out, x, weight, pairs, starts, count, levels: tl.int64, order: tl.int64, panels: tl.int64, expert_bytes: tl.int64,
    start, token_stride, choice_stride,
    EXPERTS: tl.constexpr, EXPERTS_PAD: tl.constexpr, CHOICES: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PANEL_BYTES: tl.constexpr, ORDERED: tl.constexpr, F: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One segment. The grid is (tiles of the rows, tiles of the columns, splits). Without experts, EXPERTS is 0."""
    if EXPERTS:
        expert, at = tile_of_experts(starts, EXPERTS, EXPERTS_PAD, ROWS)
        real = at < tl.load(starts + expert + 1, expert < EXPERTS, 0)
        pair = tl.load(pairs + at, real, 0)
        has_work = expert < EXPERTS
        weight += expert * expert_bytes
    else:
        pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        real = pair < count
        has_work = count > 0
    if has_work:
        c = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        inside = tl.minimum(c, WIDTH - 1)[None, :]
        panel = weight + panels + inside // 32 * PANEL_BYTES
        rows = x + pair // CHOICES * token_stride + pair % CHOICES * choice_stride
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        begin, end = own_depth(DEPTH, 32)
        for k in range(begin, end, 32):
            features = features_of_step(weight + order, k, ORDERED)[None, :]
            left = tl.load(rows[:, None] + features, real[:, None] & (features >= 0) & (features < IN), 0.0)
            right = weights_of_step(weight + levels, panel, inside % 32, k, F)
            sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
        to = out + (tl.program_id(2) * count + pair)[:, None] * OUT + start + c[None, :]
        tl.store(to, sums.to(out.dtype.element_ty), real[:, None] & (c < WIDTH)[None, :])


@triton.jit(do_not_specialize=["levels", "order", "panels"])
def embedding_kernel(
    out, ids, weight, levels: tl.int64, order: tl.int64, panels: tl.int64,
    IN: tl.constexpr, PANEL_BYTES: tl.constexpr, ORDERED: tl.constexpr, F: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, steps)."""
    token = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * 32
    row = tl.load(ids + token + tl.zeros([1, 1], tl.int64))
    values = weights_of_step(weight + levels, weight + panels + row // 32 * PANEL_BYTES, row % 32, k, F)
    features = features_of_step(weight + order, k, ORDERED)[:, None]
    tl.store(out + token * IN + features, values, (features >= 0) & (features < IN))


def _format(segment: Segment) -> tuple[int, ...]:
    """Six numbers, and then each plane's three."""
    own = (segment.dtype, segment.bits, segment.zero, segment.zero_points, int(segment.levels > 0), segment.codes)
    return own + tuple(number for plane in segment.planes for number in plane)


def _header(weight: Tensor) -> tuple[Header, list[Segment]]:
    key = (weight.device, weight.data_ptr())
    if key not in _headers:
        header, segments = read_header(weight)
        forms = [(segment.depth, segment.order > 0, _format(segment)) for segment in segments]
        if forms != forms[: header.segments] * header.experts:
            raise UnsupportedModelError(
                "On a GPU, the experts of one layer must all have the same quantization format."
            )
        _headers[key] = header, segments
        weakref.finalize(weight.untyped_storage(), _headers.pop, key).atexit = False
    return _headers[key]


def _multiply(out: Tensor, x: Tensor, weight: Tensor, ids: Tensor | None) -> Tensor:
    """`x` is [tokens, choices or 1, in]."""
    (header, segments) = _header(weight)
    count = out.shape[:-1].numel()
    routing, experts = ((out, out), 0) if ids is None else (sorted_by_expert(ids, header.experts), header.experts)
    rows = tile_rows(count / (experts or 1), x, [*_TILES])
    row_tiles = num_expert_tiles(count, experts, rows) if experts else triton.cdiv(count, rows)
    result = split_result(out, row_tiles, header.in_features)
    strides = (x.stride(0), x.stride(1) if x.shape[1] > 1 else 0)
    choices = 1 if ids is None else ids.shape[1]
    expert_bytes = segments[header.segments].panels - segments[0].panels if header.experts > 1 else 0
    for one in segments[: header.segments]:
        quantized_kernel[lambda tile: (row_tiles, triton.cdiv(tile["WIDTH"], tile["COLUMNS"]), len(result))](
            *(result, x, weight, *routing, count, one.levels, one.order, one.panels, expert_bytes, one.start, *strides),
            *(experts, triton.next_power_of_2(experts or 1), choices, header.in_features, header.out_features),
            *(one.width, one.depth, one.panel_bytes, one.order > 0, _format(one)),
            ROWS=rows,
        )
    return sum_splits(out, result)


def quantized_linear(x: Tensor, weight: Tensor, out_features: int, int8: int) -> Tensor:
    return _multiply(x.new_empty(len(x), out_features), x.contiguous()[:, None], weight, None)


def quantized_expert_linear(x: Tensor, weight: Tensor, ids: Tensor, out_features: int, int8: int) -> Tensor:
    return _multiply(x.new_empty(*ids.shape, out_features), dense_rows(x), weight, ids)


def quantized_embedding(ids: Tensor, weight: Tensor, in_features: int) -> Tensor:
    (one,) = _header(weight)[1]
    out = weight.new_empty(len(ids), in_features, dtype=torch.float32)
    places = (one.levels, one.order, one.panels)
    constants = (in_features, one.panel_bytes, one.order > 0, _format(one))
    embedding_kernel[len(ids), one.depth // STEP](out, ids.contiguous(), weight, *places, *constants)
    return out
