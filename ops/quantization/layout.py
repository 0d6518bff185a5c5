"""The kernels read a quantized matrix as one tensor of bytes that describes itself.

The format is data, so layers of different formats share one compiled subgraph. The bytes are a
`Header`, a `Segment` for each concatenated matrix of each expert, each distinct format's levels
and codebook, and then each segment's order and panels.

A panel has 32 output features: first its four factors, each `[groups, 32]`, and then its codes.
Floats are `[depth, 32]`. Integers come in steps of 32 along the depth, or eight quads. A quad is
`[32, 4]` bytes, so that a 32-bit lane holds one output's next four codes. Below 8 bits, two quads
share their bytes as nibbles, and the fifth and sixth bits follow, packed in the same way.
narrow.py has the layout of codes below 4 bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.ops.linear import PANEL
from compile_engine.ops.quantization.narrow import Narrowing, codebook_words, narrowed, narrowing_of, widened
from compile_engine.ops.quantization.weight_format import Codes, Factor, WeightFormat, as_integers

STEP = 32
ALIGNMENT = 64
# A dtype's index here is its number in csrc/matmul/quantized.h.
DTYPES = (
    None,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
)
LEVELS_BYTES = 128  # room for 16 floats, and for the same as bytes. Any codebook follows
_NUMBER_BYTES = 8  # the header and the segments are int64
_ORDER_ITEM_BYTES = 4
_QUADS_PER_STEP = 8


class Header(NamedTuple):
    experts: int
    segments: int  # of each expert
    out_features: int
    in_features: int


class Plane(NamedTuple):
    """A Plane says where a panel holds one factor. It is all zeros if the matrix has no such factor."""

    dtype: int = 0
    span: int = 0
    offset: int = 0  # in the panel


class Segment(NamedTuple):
    """A Segment describes one matrix. Offsets are in bytes, and 0 means none.

    csrc/matmul/quantized.h has the same fields.
    """

    start: int  # its first output feature
    width: int
    depth: int  # padded to whole steps
    dtype: int  # of the codes
    bits: int  # at least 4, once any narrow codes are widened
    zero: int
    zero_points: int
    largest: int  # of the unsigned integer levels; -1 if the levels are floats
    group: int  # the factors may change every so many codes: 16 or 32
    levels: int  # an offset
    order: int  # an offset
    panels: int  # an offset
    panel_bytes: int
    codes: int  # an offset in the panel
    narrowing: Narrowing
    planes: tuple[Plane, ...]  # in the order of `Codes.factors`

    @property
    def stored_bits(self) -> float:
        """Returns how many bits each code takes."""
        return 8 * (self.panel_bytes - self.codes) / (PANEL * self.depth)

    @property
    def end(self) -> int:
        return self.panels + _ceil_div(self.width, PANEL) * self.panel_bytes

    def numbers(self) -> list[int]:
        """Returns the fields as they are stored."""
        numbers: list[Any] = [*self[:_NARROWING], *self.narrowing]
        for plane in self.planes:
            numbers.extend(plane)
        return numbers


_HEADER_BYTES = _NUMBER_BYTES * len(Header._fields)
_NARROWING = Segment._fields.index("narrowing")
_FIRST_PLANE = _NARROWING + len(Narrowing._fields)
_PLANE_NUMBERS = len(Plane._fields)
_SEGMENT_NUMBERS = _FIRST_PLANE + 4 * _PLANE_NUMBERS


def _ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def _aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return _ceil_div(size, multiple) * multiple


def plan(experts: Sequence[Sequence[tuple[Codes, int]]]) -> list[Segment]:
    """Lays out each expert's matrices, each of which is given as its first row and its number of rows."""
    segments = []
    num_segments = sum(map(len, experts))
    offset = _aligned(_HEADER_BYTES + _NUMBER_BYTES * _SEGMENT_NUMBERS * num_segments)
    levels_offsets: dict[WeightFormat, int] = {}
    for weight_format in dict.fromkeys(first_row.format for matrices in experts for first_row, _ in matrices):
        if weight_format.levels:
            levels_offsets[weight_format] = offset
            offset += LEVELS_BYTES + (4 * len(weight_format.codebook.entries) if weight_format.codebook else 0)
    for matrices in experts:
        start = 0
        for first_row, width in matrices:
            segment = _plan_segment(first_row, start, width, offset, levels_offsets.get(first_row.format, 0))
            segments.append(segment)
            start += width
            offset = segment.end
    return segments


def _plan_segment(first_row: Codes, start: int, width: int, offset: int, levels_offset: int) -> Segment:
    weight_format = first_row.format
    depth = _aligned(first_row.codes.shape[1], STEP)
    planes = []
    factor_bytes = 0
    for factor in first_row.factors:
        if factor is None:
            planes.append(Plane())
            continue
        planes.append(Plane(dtype=DTYPES.index(factor.values.dtype), span=factor.span, offset=factor_bytes))
        factor_bytes += _aligned(_ceil_div(depth, factor.span) * PANEL * factor.values.itemsize)

    order_offset = 0
    if first_row.order is not None:
        order_offset = offset
        offset += _ORDER_ITEM_BYTES * depth

    zero, largest = _zero_and_largest_level(weight_format)
    narrowing = narrowing_of(first_row)
    row_bytes = depth * (weight_format.bits or 8 * first_row.codes.itemsize) // 8
    if narrowing.is_used:
        row_bytes = 4 * sum(narrowing.section_words(depth))
    return Segment(
        start=start,
        width=width,
        depth=depth,
        dtype=DTYPES.index(first_row.codes.dtype),
        bits=weight_format.bits and max(weight_format.bits, 4),
        zero=zero,
        zero_points=weight_format.zero_points,
        largest=largest,
        group=16 if any(plane.span % STEP for plane in planes) else STEP,
        levels=levels_offset,
        order=order_offset,
        panels=offset,
        panel_bytes=factor_bytes + PANEL * row_bytes,
        codes=factor_bytes,
        narrowing=narrowing,
        planes=tuple(planes),
    )


def _zero_and_largest_level(weight_format: WeightFormat) -> tuple[int, int]:
    """Returns a segment's `zero` and `largest`. A table of integer levels is shifted to make them unsigned."""
    if not weight_format.is_integer:
        return weight_format.zero, -1
    if not weight_format.levels:
        return weight_format.zero, 2**weight_format.bits - 1
    zero = -int(min(weight_format.levels))
    return zero, int(max(weight_format.levels)) + zero


def write_header(packed: Tensor, header: Header, segments: Sequence[Segment]) -> None:
    numbers = list(header)
    for segment in segments:
        numbers += segment.numbers()
    data = torch.tensor(numbers).view(torch.uint8)
    packed[: len(data)] = data


def read_header(packed: Tensor) -> tuple[Header, list[Segment]]:
    header = Header(*packed[:_HEADER_BYTES].view(torch.int64).tolist())
    table_bytes = _NUMBER_BYTES * _SEGMENT_NUMBERS * header.experts * header.segments
    table = packed[_HEADER_BYTES:][:table_bytes].view(torch.int64).view(-1, _SEGMENT_NUMBERS)
    segments = []
    for numbers in table.tolist():
        plane_starts = range(_FIRST_PLANE, _SEGMENT_NUMBERS, _PLANE_NUMBERS)
        planes = tuple(Plane(*numbers[start : start + _PLANE_NUMBERS]) for start in plane_starts)
        narrowing = Narrowing(*numbers[_NARROWING:_FIRST_PLANE])
        segments.append(Segment._make([*numbers[:_NARROWING], narrowing, planes]))
    return header, segments


def write_rows(packed: Tensor, segment: Segment, first_row: int, rows: Codes) -> None:
    """Packs some rows of a segment. `first_row` must be the start of a panel."""
    panels = _panels(packed, segment)[first_row // PANEL :][: _ceil_div(len(rows.codes), PANEL)]
    for factor, plane in zip(rows.factors, segment.planes, strict=True):
        if factor:
            _write_columns(panels, plane.offset, factor.values, _ceil_div(segment.depth, plane.span))
    if segment.bits:
        padded_codes = _padded(rows.codes, len(rows.codes), segment.depth)
        quads = padded_codes.view(torch.int32).unflatten(1, (-1, _QUADS_PER_STEP))
        words = _packed_quads(quads, segment.bits).flatten(1)
        if segment.narrowing.is_used:
            words = narrowed(words, rows.indices, segment.narrowing)
        _write_columns(panels, segment.codes, words, words.shape[1])
    else:
        _write_columns(panels, segment.codes, rows.codes, segment.depth)

    # The levels and the order are the same for all rows, and are written with the first.
    if first_row == 0 and segment.levels:
        levels = torch.tensor(rows.format.levels, dtype=torch.float32) + segment.zero
        as_floats_and_bytes = torch.cat([levels.view(torch.uint8), levels.clamp(min=0).to(torch.uint8)])
        packed[segment.levels :][:80] = as_floats_and_bytes
    if first_row == 0 and rows.format.codebook:
        codebook = codebook_words(rows.format.codebook).view(torch.uint8)
        packed[segment.levels + LEVELS_BYTES :][: len(codebook)] = codebook
    if first_row == 0 and rows.order is not None:
        order = _order(packed, segment)
        order.fill_(-1)
        order[: len(rows.order)] = rows.order


def read_rows(packed: Tensor, segment: Segment, panel_numbers: Tensor | slice = slice(None)) -> Codes:
    """Returns the rows of whole panels of a segment, with their padding."""
    panels = _panels(packed, segment)[panel_numbers]
    if segment.bits:
        words = _read_columns(panels, segment.codes, torch.int32, (segment.panel_bytes - segment.codes) // (4 * PANEL))
        if segment.narrowing.is_used:
            codebook = packed[segment.levels + LEVELS_BYTES :].view(torch.int32)
            words = widened(words, segment.narrowing, segment.depth, codebook)
        quads = _unpacked_quads(words.unflatten(1, (-1, segment.bits)), segment.bits)
        codes = quads.flatten(1).view(torch.uint8)
    else:
        codes = _read_columns(panels, segment.codes, _dtype_of(segment.dtype), segment.depth)

    factors: list[Factor | None] = []
    for plane in segment.planes:
        if plane.dtype:
            num_groups = _ceil_div(segment.depth, plane.span)
            values = _read_columns(panels, plane.offset, _dtype_of(plane.dtype), num_groups)
            factors.append(Factor(values, plane.span))
        else:
            factors.append(None)

    zero_points = bool(segment.zero_points)
    if segment.levels:
        levels = packed[segment.levels :][:64].view(torch.float32) - segment.zero
        weight_format = WeightFormat(segment.bits, levels=tuple(levels.tolist()), zero_points=zero_points)
    else:
        weight_format = WeightFormat(segment.bits, zero=segment.zero, zero_points=zero_points)
    order = _order(packed, segment) if segment.order else None
    return Codes.from_factors(weight_format, codes, factors, order)


def _panels(packed: Tensor, segment: Segment) -> Tensor:
    return packed[segment.panels : segment.end].view(-1, segment.panel_bytes)


def _order(packed: Tensor, segment: Segment) -> Tensor:
    return packed[segment.order :][: _ORDER_ITEM_BYTES * segment.depth].view(torch.int32)


def _section(panels: Tensor, offset: int, dtype: torch.dtype, num_columns: int) -> Tensor:
    """Returns a view, `[panels, num_columns, PANEL]`, of what each panel holds at `offset`."""
    data = panels[:, offset:][:, : num_columns * PANEL * dtype.itemsize]
    return data.view(dtype).unflatten(1, (-1, PANEL))


def _write_columns(panels: Tensor, offset: int, values: Tensor, num_columns: int) -> None:
    """Writes `[rows, columns]` to the panels' section at `offset`, transposed and padded with zeros."""
    bits = as_integers(values)
    by_panel = _padded(bits, len(panels) * PANEL, num_columns).view(-1, PANEL, num_columns)
    _section(panels, offset, bits.dtype, num_columns).copy_(by_panel.mT)


def _read_columns(panels: Tensor, offset: int, dtype: torch.dtype, num_columns: int) -> Tensor:
    """Returns the panels' section at `offset` as `[rows, num_columns]`."""
    return _section(panels, offset, dtype, num_columns).mT.flatten(0, 1).contiguous()


def _padded(matrix: Tensor, num_rows: int, num_columns: int) -> Tensor:
    if matrix.shape != (num_rows, num_columns):
        matrix = torch.nn.functional.pad(matrix, (0, num_columns - matrix.shape[1], 0, num_rows - len(matrix)))
    return matrix.contiguous()


def _packed_quads(quads: Tensor, bits: int) -> Tensor:
    """Packs a step's int32 quads, `[..., 8]`, into `[..., bits]`. Each operation works on four codes at once."""
    if bits in (4, 8):
        return _joined(quads, bits)
    low_nibbles = _joined(quads & 0x0F0F0F0F, 4)
    high_bits = _joined(quads >> 4 & 0x03030303, bits - 4)
    return torch.cat([low_nibbles, high_bits], -1)


def _joined(fields: Tensor, field_bits: int) -> Tensor:
    """Joins adjacent words whose bytes use `field_bits` each into words whose bytes are full."""
    words, *others = fields.unflatten(-1, (-1, 8 // field_bits)).unbind(-1)
    for number, field in enumerate(others, 1):
        words = words | (field << (number * field_bits))
    return words


def _unpacked_quads(words: Tensor, bits: int) -> Tensor:
    """Undoes `_packed_quads`."""
    if bits == 8:
        return words
    quads = _split(words[..., :4], 4)
    if bits > 4:
        quads |= _split(words[..., 4:], bits - 4) << 4
    return quads


def _split(words: Tensor, field_bits: int) -> Tensor:
    """Undoes `_joined`."""
    mask = (2**field_bits - 1) * 0x01010101
    fields = [(words >> shift) & mask for shift in range(0, 8, field_bits)]
    return torch.stack(fields, -1).flatten(-2)


def _dtype_of(number: int) -> torch.dtype:
    dtype = DTYPES[number]
    assert dtype
    return dtype


def segments_of(packed: Tensor, expert: int = 0) -> list[Segment]:
    header, segments = read_header(packed)
    return segments[expert * header.segments :][: header.segments]


def dequantize(packed: Tensor, expert: int = 0) -> Tensor:
    """Returns one expert's matrix, `[out, in]`, in float32."""
    header, _ = read_header(packed)
    matrices = []
    for segment in segments_of(packed, expert):
        padded = read_rows(packed, segment).dequantize(header.in_features)
        matrices.append(padded[: segment.width])
    return torch.cat(matrices)
