# mypy: disable-error-code="no-untyped-def"
"""These kernels run the ops of ops/quantization/matmul.py.

Weights are dequantized in registers, and activations keep their dtype. A segment's format is a
compile-time constant, which the host reads from the weight's header once, in the warm-up.
"""

import weakref
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from compile_engine.errors import UnsupportedModelError
from compile_engine.ops.gpu.dequantize_kernels import features_of_step, format_of, weights_of_step
from compile_engine.ops.gpu.experts import find_expert_tile, num_expert_tiles, sorted_by_expert
from compile_engine.ops.gpu.matmul import (
    choose_tile_rows,
    split_k_output,
    split_k_range,
    sum_splits,
    tile_config,
    tuned,
)
from compile_engine.ops.gpu.strides import choice_stride, dense_rows
from compile_engine.ops.quantization.layout import STEP, Header, Segment, read_header

_CONFIGS_BY_ROWS = {
    16: [
        tile_config(columns=64, warps=4, stages=3),
        tile_config(columns=32, warps=2, stages=3),
        tile_config(columns=128, warps=8, stages=3),
    ],
    64: [
        tile_config(columns=64, warps=4, stages=3),
        tile_config(columns=128, warps=8, stages=3),
    ],
    128: [
        tile_config(columns=64, warps=8, stages=3),
        tile_config(columns=128, warps=8, stages=3),
    ],
}
_FLOAT32_CONFIG = tile_config(columns=64, warps=8, stages=2)
# The key is a weight's device and address. An entry goes when the weight's memory does.
_headers: dict[tuple[torch.device, int], tuple[Header, list[Segment]]] = {}


@tuned(_CONFIGS_BY_ROWS, _FLOAT32_CONFIG, key=["EXPERTS", "WIDTH", "DEPTH", "FORMAT"])
@triton.jit(
    do_not_specialize=["num_rows", "levels_offset", "order_offset", "panels_offset", "expert_bytes", "first_column"]
)
def quantized_kernel(
    out,
    x,
    weight,
    sorted_pairs,
    expert_starts,
    num_rows,
    levels_offset: tl.int64,
    order_offset: tl.int64,
    panels_offset: tl.int64,
    expert_bytes: tl.int64,
    first_column,
    token_stride,
    choice_stride,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    CHOICES: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL_BYTES: tl.constexpr,
    HAS_ORDER: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Multiplies by one segment. The grid is (tiles of the rows, tiles of the columns, splits).

    A row is a pair of a token and a choice, as in experts.py. For a plain layer, EXPERTS is 0 and
    CHOICES is 1.
    """
    levels = weight + levels_offset  # all experts share them
    if EXPERTS:
        expert, places = find_expert_tile(expert_starts, EXPERTS, EXPERTS_PAD, ROWS)
        row_mask = places < tl.load(expert_starts + expert + 1, expert < EXPERTS, 0)
        rows = tl.load(sorted_pairs + places, row_mask, 0)
        has_work = expert < EXPERTS
        weight += expert * expert_bytes
    else:
        rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        row_mask = rows < num_rows
        has_work = num_rows > 0
    if has_work:
        columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        # Columns past the end read the last one, so that loads of weights need no mask.
        read_columns = tl.minimum(columns, WIDTH - 1)[None, :]
        panels = weight + panels_offset + read_columns // 32 * PANEL_BYTES
        x_rows = x + rows // CHOICES * token_stride + rows % CHOICES * choice_stride
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        split_start, split_end = split_k_range(DEPTH, 32)
        for step_start in range(split_start, split_end, 32):
            features = features_of_step(weight + order_offset, step_start, HAS_ORDER)[None, :]
            x_ptrs = x_rows[:, None] + features
            inputs = tl.load(x_ptrs, row_mask[:, None] & (features >= 0) & (features < IN), 0.0)
            weights = weights_of_step(levels, panels, read_columns % 32, step_start, FORMAT)
            sums = tl.dot(inputs, weights.to(inputs.dtype), sums, input_precision="ieee")
        out_rows = tl.program_id(2) * num_rows + rows
        out_ptrs = out + out_rows[:, None] * OUT + first_column + columns[None, :]
        tl.store(out_ptrs, sums.to(out.dtype.element_ty), row_mask[:, None] & (columns < WIDTH)[None, :])


@triton.jit(do_not_specialize=["levels_offset", "order_offset", "panels_offset"])
def embedding_kernel(
    out,
    ids,
    weight,
    levels_offset: tl.int64,
    order_offset: tl.int64,
    panels_offset: tl.int64,
    IN: tl.constexpr,
    PANEL_BYTES: tl.constexpr,
    HAS_ORDER: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Dequantizes one step of one token's row. The grid is (tokens, steps)."""
    token = tl.program_id(0).to(tl.int64)
    step_start = tl.program_id(1) * 32
    token_id = tl.load(ids + token + tl.zeros([1, 1], tl.int64))
    levels = weight + levels_offset
    panel = weight + panels_offset + token_id // 32 * PANEL_BYTES
    values = weights_of_step(levels, panel, token_id % 32, step_start, FORMAT)
    features = features_of_step(weight + order_offset, step_start, HAS_ORDER)[:, None]
    tl.store(out + token * IN + features, values, (features >= 0) & (features < IN))


def quantized_linear(x: Tensor, weight: Tensor, out_features: int, int8: int) -> Tensor:
    out = x.new_empty(len(x), out_features)
    return _multiply(out, x.contiguous()[:, None], weight, ids=None)


def quantized_expert_linear(x: Tensor, weight: Tensor, ids: Tensor, out_features: int, int8: int) -> Tensor:
    out = x.new_empty(*ids.shape, out_features)
    return _multiply(out, dense_rows(x), weight, ids)


def quantized_embedding(ids: Tensor, weight: Tensor, in_features: int) -> Tensor:
    _, segments = _cached_header(weight)
    (segment,) = segments
    out = weight.new_empty(len(ids), in_features, dtype=torch.float32)
    embedding_kernel[len(ids), segment.depth // STEP](
        out=out,
        ids=ids.contiguous(),
        weight=weight,
        levels_offset=segment.levels,
        order_offset=segment.order,
        panels_offset=segment.panels,
        IN=in_features,
        PANEL_BYTES=segment.panel_bytes,
        HAS_ORDER=segment.order > 0,
        FORMAT=format_of(segment),
    )
    return out


def _multiply(out: Tensor, x: Tensor, weight: Tensor, ids: Tensor | None) -> Tensor:
    """Fills `out` with a launch for each segment. `x` is `[tokens, choices or 1, in]`, and a plain layer has no ids."""
    header, segments = _cached_header(weight)
    num_rows = out.shape[:-1].numel()
    if ids is None:
        num_experts = 0
        sorted_pairs = expert_starts = out  # The kernel takes a pointer, but does not read it.
        tile_rows = choose_tile_rows(num_rows, x.dtype, list(_CONFIGS_BY_ROWS))
        row_tiles = triton.cdiv(num_rows, tile_rows)
    else:
        num_experts = header.experts
        sorted_pairs, expert_starts = sorted_by_expert(ids, num_experts)
        tile_rows = choose_tile_rows(num_rows / num_experts, x.dtype, list(_CONFIGS_BY_ROWS))
        row_tiles = num_expert_tiles(num_rows, num_experts, tile_rows)
    partials = split_k_output(out, row_tiles, header.in_features)
    expert_bytes = 0
    if header.experts > 1:
        expert_bytes = segments[header.segments].panels - segments[0].panels

    def grid(constants: Mapping[str, int]) -> tuple[int, int, int]:
        return row_tiles, triton.cdiv(constants["WIDTH"], constants["COLUMNS"]), len(partials)

    for segment in segments[: header.segments]:
        quantized_kernel[grid](
            out=partials,
            x=x,
            weight=weight,
            sorted_pairs=sorted_pairs,
            expert_starts=expert_starts,
            num_rows=num_rows,
            levels_offset=segment.levels,
            order_offset=segment.order,
            panels_offset=segment.panels,
            expert_bytes=expert_bytes,
            first_column=segment.start,
            token_stride=x.stride(0),
            choice_stride=choice_stride(x),
            EXPERTS=num_experts,
            EXPERTS_PAD=triton.next_power_of_2(max(num_experts, 1)),
            CHOICES=1 if ids is None else ids.shape[1],
            IN=header.in_features,
            OUT=header.out_features,
            WIDTH=segment.width,
            DEPTH=segment.depth,
            PANEL_BYTES=segment.panel_bytes,
            HAS_ORDER=segment.order > 0,
            FORMAT=format_of(segment),
            ROWS=tile_rows,
        )
    return sum_splits(out, partials)


def _cached_header(weight: Tensor) -> tuple[Header, list[Segment]]:
    """Returns `read_header(weight)`. Only the first call for a weight reads from the device."""
    key = (weight.device, weight.data_ptr())
    if key not in _headers:
        header, segments = read_header(weight)
        formats = [(segment.depth, segment.order > 0, format_of(segment)) for segment in segments]
        first_expert = formats[: header.segments]
        if formats != first_expert * header.experts:
            raise UnsupportedModelError(
                "On a GPU, the experts of one layer must all have the same quantization format."
            )
        _headers[key] = header, segments
        weakref.finalize(weight.untyped_storage(), _headers.pop, key).atexit = False
    return _headers[key]
