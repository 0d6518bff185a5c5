"""Quantized matrices as the kernels read them: one tensor of bytes that describes itself.

The format is data, so layers of different formats share one compiled subgraph. The bytes are a `Header`, a `Segment`
for each concatenated matrix of each expert, and then the segments' panels. A panel has 32 output features: first its
four factors, each `[groups, 32]`, and then its codes. Floats are `[depth, 32]`. Integers come in steps of 32 along the
depth, or eight quads. A quad is `[32, 4]` bytes, so that a 32-bit lane holds one output's next four codes. Below 8
bits, two quads share their bytes as nibbles, and the fifth and sixth bits follow, packed in the same way.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.ops.linear import PANEL
from compile_engine.ops.quantization.weight_format import Codes, Factor, WeightFormat, as_integers

STEP = 32
ALIGNMENT = 64
# By their numbers in csrc/matmul/quantized.h.
DTYPES = (
    *(None, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu),
)
_LEVELS_BYTES = 128  # 16 floats, and the same as bytes


class Header(NamedTuple):
    experts: int
    segments: int  # of each expert
    out_features: int
    in_features: int


class Plane(NamedTuple):
    dtype: int = 0
    span: int = 0
    offset: int = 0  # in the panel


class Segment(NamedTuple):
    """Offsets are in bytes, and 0 means none. csrc/matmul/quantized.h has the same fields."""

    start: int  # its first output feature
    width: int
    depth: int  # padded to whole steps
    dtype: int  # of the codes
    bits: int
    zero: int
    zero_points: int
    largest: int  # of the unsigned integer levels; -1 if the levels are floats
    group: int  # the factors may change every so many codes: 16 or 32
    levels: int
    order: int
    panels: int
    panel_bytes: int
    codes: int  # in the panel
    planes: tuple[Plane, ...]

    @property
    def end(self) -> int:
        return self.panels + -(-self.width // PANEL) * self.panel_bytes

    def numbers(self) -> list[int]:
        return [*self[:-1], *(number for plane in self.planes for number in plane)]


_SEGMENT_NUMBERS = len(Segment._fields) - 1 + 4 * len(Plane._fields)


def _aligned(size: int, to: int = ALIGNMENT) -> int:
    return -(-size // to) * to


def plan(experts: Sequence[Sequence[tuple[Codes, int]]]) -> list[Segment]:
    """From one row of each matrix, and its number of rows."""
    segments = []
    at = _aligned(8 * (len(Header._fields) + _SEGMENT_NUMBERS * sum(map(len, experts))))
    for parts in experts:
        start = 0
        for sample, width in parts:
            segments.append(_segment(sample, start, width, at))
            start = start + width
            at = segments[-1].end
    return segments


def _segment(sample: Codes, start: int, width: int, at: int) -> Segment:
    form = sample.format
    depth = _aligned(sample.codes.shape[1], STEP)
    planes = []
    size = 0
    for factor in sample.factors:
        planes.append(Plane(DTYPES.index(factor.values.dtype), factor.span, size) if factor else Plane())
        size += _aligned(-(-depth // factor.span) * PANEL * factor.values.itemsize) if factor else 0
    zero = -int(min(form.levels)) if form.levels and form.is_integer else form.zero
    largest = -1 if not form.is_integer else int(max(form.levels)) + zero if form.levels else 2**form.bits - 1
    order = at + _LEVELS_BYTES * bool(form.levels)
    return Segment(
        *(start, width, depth, DTYPES.index(sample.codes.dtype), form.bits, zero, form.zero_points, largest),
        group=16 if any(plane.span % STEP for plane in planes) else STEP,
        levels=at if form.levels else 0,
        order=0 if sample.order is None else order,
        panels=order + 4 * depth * (sample.order is not None),
        panel_bytes=size + depth * PANEL * (form.bits or 8 * sample.codes.itemsize) // 8,
        codes=size,
        planes=tuple(planes),
    )


def write_header(packed: Tensor, header: Header, segments: Sequence[Segment]) -> None:
    numbers = torch.tensor([*header, *(number for segment in segments for number in segment.numbers())])
    packed[: numbers.nbytes] = numbers.view(torch.uint8)


def read_header(packed: Tensor) -> tuple[Header, list[Segment]]:
    header = Header(*packed[: 8 * len(Header._fields)].view(torch.int64).tolist())
    table = packed[8 * len(header) :][: 8 * _SEGMENT_NUMBERS * header.experts * header.segments].view(torch.int64)
    own = len(Segment._fields) - 1
    rows = table.view(-1, _SEGMENT_NUMBERS).tolist()
    planes = (tuple(Plane(*row[at : at + 3]) for at in range(own, len(row), 3)) for row in rows)
    return header, [Segment._make([*row[:own], four]) for row, four in zip(rows, planes, strict=True)]


def write_rows(packed: Tensor, segment: Segment, first: int, rows: Codes) -> None:
    """`first` is the start of a panel."""
    panels = _panels(packed, segment)[first // PANEL :][: -(-len(rows.codes) // PANEL)]

    def put(offset: int, values: Tensor, columns: int) -> None:
        """From [rows, n] to [panels, n, PANEL], padded with zeros."""
        bits = as_integers(values)
        padded = _padded(bits, len(panels) * PANEL, columns).view(-1, PANEL, columns)
        panels[:, offset:][:, : padded[0].nbytes].view(bits.dtype).unflatten(1, (-1, PANEL)).copy_(padded.mT)

    for factor, plane in zip(rows.factors, segment.planes, strict=True):
        if factor:
            put(plane.offset, factor.values, -(-segment.depth // plane.span))
    if segment.bits:
        quads = _padded(rows.codes, len(rows.codes), segment.depth).view(torch.int32).unflatten(1, (-1, 8))
        put(segment.codes, _narrowed(quads, segment.bits).flatten(1), segment.depth // STEP * segment.bits)
    else:
        put(segment.codes, rows.codes, segment.depth)
    if segment.levels and not first:
        levels = torch.tensor(rows.format.levels, dtype=torch.float32) + segment.zero
        packed[segment.levels :][:80] = torch.cat([levels.view(torch.uint8), levels.clamp(min=0).to(torch.uint8)])
    if rows.order is not None and not first:
        order = packed[segment.order :][: 4 * segment.depth].view(torch.int32)
        order.fill_(-1)[: len(rows.order)] = rows.order


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()


def _panels(packed: Tensor, segment: Segment) -> Tensor:
    return packed[segment.panels : segment.end].view(-1, segment.panel_bytes)


def _narrowed(quads: Tensor, bits: int) -> Tensor:
    """From [..., 8] to [..., bits], on four bytes at once."""

    def joined(fields: Tensor, width: int) -> Tensor:
        first, *others = fields.unflatten(-1, (-1, 8 // width)).unbind(-1)
        for number, field in enumerate(others, 1):
            first = first | field << number * width
        return first

    if bits in (4, 8):
        return joined(quads, bits)
    return torch.cat([joined(quads & 0x0F0F0F0F, 4), joined(quads >> 4 & 0x03030303, bits - 4)], -1)


def _widened(words: Tensor, bits: int) -> Tensor:
    def split(some: Tensor, width: int) -> Tensor:
        fields = [some >> shift & (2**width - 1) * 0x01010101 for shift in range(0, 8, width)]
        return torch.stack(fields, -1).flatten(-2)

    if bits == 8:
        return words
    return split(words[..., :4], 4) | (split(words[..., 4:], bits - 4) << 4 if bits > 4 else 0)


def read_rows(packed: Tensor, segment: Segment, panel_numbers: Tensor | slice = slice(None)) -> Codes:
    """Of whole panels, with their padding."""
    panels = _panels(packed, segment)[panel_numbers]

    def get(offset: int, dtype: torch.dtype, columns: int) -> Tensor:
        values = panels[:, offset:][:, : columns * PANEL * dtype.itemsize].view(dtype).unflatten(1, (-1, PANEL))
        return values.mT.flatten(0, 1).contiguous()

    if segment.bits:
        words = get(segment.codes, torch.int32, segment.depth // STEP * segment.bits).unflatten(1, (-1, segment.bits))
        codes = _widened(words, segment.bits).flatten(1).view(torch.uint8)
    else:
        codes = get(segment.codes, dtype_of(segment.dtype), segment.depth)
    factors = [
        Factor(get(plane.offset, dtype_of(plane.dtype), -(-segment.depth // plane.span)), plane.span)
        if plane.dtype
        else None
        for plane in segment.planes
    ]
    levels = (packed[segment.levels :][:64].view(torch.float32) - segment.zero).tolist() if segment.levels else ()
    form = WeightFormat(segment.bits, 0 if levels else segment.zero, tuple(levels), bool(segment.zero_points))
    order = packed[segment.order :][: 4 * segment.depth].view(torch.int32) if segment.order else None
    return Codes(form, codes, factors[0], factors[1], factors[2], factors[3], order)


def dtype_of(number: int) -> torch.dtype:
    dtype = DTYPES[number]
    assert dtype
    return dtype


def segments_of(packed: Tensor, expert: int = 0) -> Iterator[Segment]:
    header, segments = read_header(packed)
    return iter(segments[expert * header.segments :][: header.segments])


def dequantize(packed: Tensor, expert: int = 0) -> Tensor:
    """`[out, in]`, in float32."""
    in_features = read_header(packed)[0].in_features
    return torch.cat([read_rows(packed, s).dequantize(in_features)[: s.width] for s in segments_of(packed, expert)])
