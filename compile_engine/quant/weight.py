"""A quantized parameter is read some rows at a time. It can be sharded, concatenated, packed and dequantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.ops.linear import PANEL
from compile_engine.ops.quantization.layout import Header, Segment, plan, write_header, write_rows
from compile_engine.ops.quantization.weight_format import FLOATS, Codes, Factor, as_integers

Rows = slice | Tensor
_CHUNK_WEIGHTS = 1 << 19  # decoded at once, so that the intermediates stay in the CPU's caches


@dataclass(frozen=True, eq=False)
class Matrix:
    """A Matrix is `[out, in]`, in one format. Its rows are decoded only when they are read."""

    label: str  # for errors
    out_features: int
    in_features: int
    decode: Callable[[Rows], Codes]
    sources: Sequence[Tensor] = ()  # the checkpoint's mapped tensors

    @classmethod
    def of_floats(cls, label: str, values: Tensor) -> Self:
        dtype = torch.float32 if values.dtype == torch.float64 else values.dtype
        return cls(
            label=label,
            out_features=len(values),
            in_features=values.shape[1],
            decode=lambda rows: Codes(FLOATS, values[rows].to("cpu", dtype)),
            sources=[values],
        )

    def read(self, rows: Rows) -> Codes:
        """Decodes some rows, and names the matrix in any error.

        A file's tensors may have any shapes, and torch notices where they do not fit each other.
        """
        try:
            codes = self.decode(rows)
            num_rows = len(rows) if isinstance(rows, Tensor) else len(range(self.out_features)[rows])
            if len(codes.codes) != num_rows or (codes.order is None and codes.codes.shape[1] != self.in_features):
                raise ValueError(f"its codes are not those of a matrix of {self.out_features} by {self.in_features}")
        except (RuntimeError, ValueError, IndexError) as error:
            raise CompileEngineError(f"{self.label} is inconsistent: {first_line(error)}") from None
        return codes

    def chunks(self) -> list[slice]:
        """Returns ranges of rows that are small enough to decode at once. Each begins a panel."""
        chunk_rows = max(_CHUNK_WEIGHTS // self.in_features // PANEL, 1) * PANEL
        starts = range(0, self.out_features, chunk_rows)
        return [slice(start, min(start + chunk_rows, self.out_features)) for start in starts]

    def rows(self, index: Tensor) -> Self:
        return replace(self, out_features=len(index), decode=lambda rows: self.read(index[rows]))

    def columns(self, index: Tensor) -> Self:
        return replace(self, in_features=len(index), decode=lambda rows: self.read(rows).columns(index))

    def divided(self, divisors: Tensor) -> Self:
        """Returns the matrix in float32, with each column divided by its divisor."""
        return replace(self, decode=lambda rows: Codes(FLOATS, self.read(rows).dequantize(self.in_features) / divisors))

    def interleaved(self, other: "Matrix") -> Self:
        """Returns a matrix whose even rows are this one's, and whose odd rows are the other's."""
        out_features = 2 * self.out_features

        def decode(rows: Rows) -> Codes:
            index = torch.arange(out_features)[rows]
            even = self.read(index // 2)
            odd = other.read(index // 2)
            if not _have_same_type(even, odd):
                raise ValueError(f"its type differs from that of {other.label}")
            return _select_rows(index % 2 == 0, even, odd)

        return replace(self, out_features=out_features, decode=decode, sources=[*self.sources, *other.sources])

    def dequantize(self) -> Tensor:
        values = torch.empty(self.out_features, self.in_features, dtype=torch.float32)
        for rows in self.chunks():
            values[rows] = self.read(rows).dequantize(self.in_features)
        return values


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A QuantizedWeight holds each expert's matrices, which are joined along their output features.

    A plain layer has one expert.
    """

    experts: Sequence[Sequence[Matrix]]
    is_stack: bool = False  # the parameter has a dimension for the experts
    transposed: bool = False  # the parameter is [in, out]

    @classmethod
    def of_floats(cls, label: str, values: Tensor, transposed: bool = False) -> Self:
        if transposed:
            values = values.mT
        is_stack = values.dim() == 3
        matrices = values if is_stack else [values]
        experts = [[Matrix.of_floats(label, matrix)] for matrix in matrices]
        return cls(experts, is_stack=is_stack, transposed=transposed)

    @classmethod
    def concat(cls, weights: Sequence["QuantizedWeight"]) -> Self:
        """Joins the weights along their output features, expert by expert."""
        by_expert = zip(*(weight.experts for weight in weights), strict=True)
        experts = [list(chain.from_iterable(parts_by_weight)) for parts_by_weight in by_expert]
        return cls(experts, is_stack=weights[0].is_stack, transposed=weights[0].transposed)

    @property
    def matrices(self) -> list[Matrix]:
        return list(chain.from_iterable(self.experts))

    @property
    def sources(self) -> list[Tensor]:
        """Returns the checkpoint's tensors that the matrices read, each once."""
        by_id = {}
        for matrix in self.matrices:
            for tensor in matrix.sources:
                by_id[id(tensor)] = tensor
        return list(by_id.values())

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the parameter's shape, or an empty tuple if the matrices do not fit each other."""
        distinct_widths = {_widths(parts) for parts in self.experts}
        distinct_depths = {matrix.in_features for matrix in self.matrices}
        if len(distinct_widths) != 1 or len(distinct_depths) != 1:
            return ()
        shape = [sum(distinct_widths.pop()), distinct_depths.pop()]
        if self.transposed:
            shape.reverse()
        if self.is_stack:
            shape.insert(0, len(self.experts))
        return tuple(shape)

    def map(self, change: Callable[[Matrix], Matrix]) -> Self:
        return replace(self, experts=[list(map(change, parts)) for parts in self.experts])

    def shard(self, dim: int, index: Tensor) -> Self:
        """Returns the weight at these indices along a dimension of the parameter."""
        if self.is_stack and dim == 0:
            return replace(self, experts=[self.experts[expert] for expert in index.tolist()])
        matrix_dim = dim - 1 if self.is_stack else dim
        out_dim = 1 if self.transposed else 0
        if matrix_dim == out_dim:
            return replace(self, experts=[_rows_of(parts, index) for parts in self.experts])
        return self.map(lambda matrix: matrix.columns(index))

    def dequantize(self) -> Tensor:
        """Returns the values in float32, in the parameter's shape."""
        experts = []
        for parts in self.experts:
            experts.append(torch.cat([matrix.dequantize() for matrix in parts]))
        values = torch.stack(experts) if self.is_stack else experts[0]
        return values.mT if self.transposed else values

    @cached_property
    def segments(self) -> list[Segment]:
        """Returns the packed layout, for which it reads the first row of each matrix."""
        experts = []
        for parts in self.experts:
            experts.append([(matrix.read(slice(1)), matrix.out_features) for matrix in parts])
        return plan(experts)

    @property
    def nbytes(self) -> int:
        return self.segments[-1].end

    def pack(self) -> Tensor:
        """Does what `pack_into` does, in new bytes."""
        return self.pack_into(torch.zeros(self.nbytes, dtype=torch.uint8))

    def pack_into(self, packed: Tensor) -> Tensor:
        """Writes the weight to `nbytes` bytes, in the layout of ops/quantization/layout.py, and returns them."""
        parts = self.experts[0]
        header = Header(
            experts=len(self.experts),
            segments=len(parts),
            out_features=sum(_widths(parts)),
            in_features=parts[0].in_features,
        )
        write_header(packed, header, self.segments)
        for matrix, segment in zip(self.matrices, self.segments, strict=True):
            for rows in matrix.chunks():
                write_rows(packed, segment, rows.start, matrix.read(rows))
        return packed


State = dict[str, Tensor | QuantizedWeight]  # a model's parameters and buffers, by name


def holds_plain_values(tensor: Tensor) -> bool:
    """Returns whether the tensor's dtype holds weights as they are. Integers and FP8 are codes, which need scales."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def dense(value: Tensor | QuantizedWeight) -> Tensor:
    return value if isinstance(value, Tensor) else value.dequantize()


def _widths(parts: Sequence[Matrix]) -> tuple[int, ...]:
    return tuple(matrix.out_features for matrix in parts)


def _rows_of(parts: Sequence[Matrix], index: Tensor) -> list[Matrix]:
    """Returns these rows of the joined parts, as a matrix for each run of rows that lie in one part."""
    part_ends = torch.tensor(_widths(parts)).cumsum(0)
    part_of_row = torch.bucketize(index, part_ends, right=True)
    part_numbers, run_lengths = part_of_row.unique_consecutive(return_counts=True)
    matrices = []
    for number, run in zip(part_numbers.tolist(), index.split(run_lengths.tolist()), strict=True):
        part_start = part_ends[number] - parts[number].out_features
        matrices.append(parts[number].rows(run - part_start))
    return matrices


def _have_same_type(first: Codes, second: Codes) -> bool:
    pairs = zip(first.factors, second.factors, strict=True)
    have_same_factors = all((ours is None) == (theirs is None) for ours, theirs in pairs)
    return first.format == second.format and first.codes.dtype == second.codes.dtype and have_same_factors


def _select_rows(takes_first: Tensor, first: Codes, second: Codes) -> Codes:
    """Returns the rows of `first` where `takes_first` is true, and those of `second` elsewhere."""

    def select(first_values: Tensor, second_values: Tensor) -> Tensor:
        bits = torch.where(takes_first[:, None], as_integers(first_values), as_integers(second_values))
        return bits.view(first_values.dtype)

    factors: list[Factor | None] = []
    for first_factor, second_factor in zip(first.factors, second.factors, strict=True):
        if first_factor and second_factor:
            factors.append(Factor(select(first_factor.values, second_factor.values), first_factor.span))
        else:
            factors.append(None)
    return Codes.from_factors(first.format, select(first.codes, second.codes), factors)
