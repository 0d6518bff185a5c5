"""A quantized parameter, read some rows at a time: it can be sharded, concatenated, packed and dequantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.ops.linear import PANEL
from compile_engine.ops.quantization.layout import Header, Segment, plan, write_header, write_rows
from compile_engine.ops.quantization.weight_format import FLOATS, Codes, Factor, as_integers

Rows = slice | Tensor
_CHUNK_WEIGHTS = 1 << 21  # decoded at once, which bounds the memory that loading takes


@dataclass(frozen=True, eq=False)
class Matrix:
    """`[out, in]`, in one format."""

    label: str  # for errors
    out_features: int
    in_features: int
    decode: Callable[[Rows], Codes]
    sources: Sequence[Tensor] = ()  # the checkpoint's mapped tensors

    @classmethod
    def of_floats(cls, label: str, values: Tensor) -> Self:
        dtype = torch.float32 if values.dtype == torch.float64 else values.dtype
        return cls(
            label, len(values), values.shape[1], lambda rows: Codes(FLOATS, values[rows].to("cpu", dtype)), [values]
        )

    def read(self, rows: Rows) -> Codes:
        """A file's tensors may have any shapes, and torch notices where they do not fit each other."""
        try:
            codes = self.decode(rows)
            count = len(rows) if isinstance(rows, Tensor) else len(range(self.out_features)[rows])
            if len(codes.codes) != count or (codes.order is None and codes.codes.shape[1] != self.in_features):
                raise ValueError(f"its codes are not those of a matrix of {self.out_features} by {self.in_features}")
        except (RuntimeError, ValueError, IndexError) as error:
            raise CompileEngineError(f"{self.label} is inconsistent: {first_line(error)}") from None
        return codes

    def chunks(self) -> list[slice]:
        size = max(_CHUNK_WEIGHTS // self.in_features // PANEL, 1) * PANEL
        return [slice(start, min(start + size, self.out_features)) for start in range(0, self.out_features, size)]

    def rows(self, index: Tensor) -> Self:
        return replace(self, out_features=len(index), decode=lambda rows: self.read(index[rows]))

    def columns(self, index: Tensor) -> Self:
        return replace(self, in_features=len(index), decode=lambda rows: self.read(rows).columns(index))

    def interleaved(self, other: "Matrix") -> Self:
        """A row of each in turn."""

        def decode(rows: Rows) -> Codes:
            index = torch.arange(2 * self.out_features)[rows]
            even = self.read(index // 2)
            odd = other.read(index // 2)
            if (even.format, even.codes.dtype, *map(bool, even.factors)) != (
                odd.format,
                odd.codes.dtype,
                *map(bool, odd.factors),
            ):
                raise ValueError(f"its type differs from that of {other.label}")

            def mixed(first: Tensor, second: Tensor) -> Tensor:
                return torch.where(index[:, None] % 2 == 0, as_integers(first), as_integers(second)).view(first.dtype)

            factors: Any = (
                a and b and Factor(mixed(a.values, b.values), a.span)
                for a, b in zip(even.factors, odd.factors, strict=True)
            )
            return Codes(even.format, mixed(even.codes, odd.codes), *factors)

        return replace(self, out_features=2 * self.out_features, decode=decode, sources=[*self.sources, *other.sources])

    def dequantize(self) -> Tensor:
        values = torch.empty(self.out_features, self.in_features, dtype=torch.float32)
        for rows in self.chunks():
            values[rows] = self.read(rows).dequantize(self.in_features)
        return values


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Each expert's matrices, which are joined along their output features. A plain layer has one expert."""

    experts: Sequence[Sequence[Matrix]]
    is_stack: bool = False  # the parameter has a dimension for the experts
    transposed: bool = False  # the parameter is [in, out]

    @classmethod
    def of_floats(cls, label: str, values: Tensor, transposed: bool = False) -> Self:
        values = values.mT if transposed else values
        matrices = values if values.dim() == 3 else [values]
        return cls([[Matrix.of_floats(label, matrix)] for matrix in matrices], values.dim() == 3, transposed)

    @classmethod
    def concat(cls, weights: Sequence["QuantizedWeight"]) -> Self:
        by_expert = zip(*(weight.experts for weight in weights), strict=True)
        experts = [[matrix for parts in same for matrix in parts] for same in by_expert]
        return cls(experts, weights[0].is_stack, weights[0].transposed)

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for parts in self.experts for matrix in parts]

    @property
    def sources(self) -> list[Tensor]:
        return list({id(tensor): tensor for matrix in self.matrices for tensor in matrix.sources}.values())

    @property
    def shape(self) -> tuple[int, ...]:
        """Empty if the matrices do not fit each other."""
        forms = {tuple(matrix.out_features for matrix in parts) for parts in self.experts}
        depths = {matrix.in_features for matrix in self.matrices}
        if len(forms) != 1 or len(depths) != 1:
            return ()
        sizes = sum(*forms), *depths
        return (len(self.experts),) * self.is_stack + (sizes[::-1] if self.transposed else sizes)

    def map(self, change: Callable[[Matrix], Matrix]) -> Self:
        return replace(self, experts=[[*map(change, parts)] for parts in self.experts])

    def shard(self, dim: int, index: Tensor) -> Self:
        """Along a dimension of the parameter."""
        if self.is_stack and dim == 0:
            return replace(self, experts=[self.experts[expert] for expert in index.tolist()])
        if dim - self.is_stack != self.transposed:
            return self.map(lambda matrix: matrix.columns(index))
        return replace(self, experts=[_rows_of(parts, index) for parts in self.experts])

    def dequantize(self) -> Tensor:
        """In float32, in the parameter's shape."""
        experts = [torch.cat([matrix.dequantize() for matrix in parts]) for parts in self.experts]
        values = torch.stack(experts) if self.is_stack else experts[0]
        return values.mT if self.transposed else values

    @cached_property
    def segments(self) -> list[Segment]:
        return plan([[(matrix.read(slice(1)), matrix.out_features) for matrix in parts] for parts in self.experts])

    @property
    def nbytes(self) -> int:
        return self.segments[-1].end

    def pack_into(self, packed: Tensor) -> Tensor:
        parts = self.experts[0]
        sizes = sum(matrix.out_features for matrix in parts), parts[0].in_features
        write_header(packed, Header(len(self.experts), len(parts), *sizes), self.segments)
        for matrix, segment in zip(self.matrices, self.segments, strict=True):
            for rows in matrix.chunks():
                write_rows(packed, segment, rows.start, matrix.read(rows))
        return packed


State = dict[str, Tensor | QuantizedWeight]  # a model's parameters and buffers, by name


def holds_plain_values(tensor: Tensor) -> bool:
    """Whether the tensor's dtype holds weights as they are. Integers and FP8 are codes, which need scales."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def dense(value: Tensor | QuantizedWeight) -> Tensor:
    return value if isinstance(value, Tensor) else value.dequantize()


def _rows_of(parts: Sequence[Matrix], index: Tensor) -> list[Matrix]:
    ends = torch.tensor([matrix.out_features for matrix in parts]).cumsum(0)
    owners, counts = torch.bucketize(index, ends, right=True).unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), index.split(counts.tolist()), strict=True)
    return [parts[owner].rows(run - ends[owner] + parts[owner].out_features) for owner, run in runs]
