"""The one form that every quantized matrix is decoded to, without loss: `scale * level[code] + offset`, in groups."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from compile_engine.errors import UnsupportedModelError

WHOLE_ROW = 1 << 30  # as a span
SMALLEST_GROUP = 16


class WeightFormat(NamedTuple):
    """What a code means."""

    bits: int  # 4, 5, 6 or 8. With 0, the codes are floats of their own dtype
    zero: int = 0  # the level is the code less this
    levels: tuple[float, ...] = ()  # or else one of these 16
    zero_points: bool = False  # the offset is taken from the level, before the scale

    @property
    def is_integer(self) -> bool:
        """Whether its levels can be multiplied with int8 activations."""
        return bool(self.bits) and all(level == int(level) and abs(level) < 128 for level in self.levels)


FLOATS = WeightFormat(0)
INT8 = WeightFormat(8, zero=128)
# E2M1, doubled to make it whole.
FP4 = WeightFormat(4, levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


class Factor(NamedTuple):
    values: Tensor  # [rows, groups], in the checkpoint's own dtype
    span: int  # how many codes each is for

    def spread(self, depth: int) -> Tensor:
        values = self.values.float()
        return values if self.span >= depth else values.repeat_interleave(self.span, 1)[:, :depth]

    def at(self, positions: Tensor, span: int) -> "Factor":
        """For new groups of `span` codes, which come from these positions."""
        index = positions // self.span
        ratio = max(self.span // span, 1)
        if (index == index[0]).all():
            return Factor(take_columns(self.values, index[:1]), WHOLE_ROW)
        if len(index) % ratio or (index.view(-1, ratio) != index[::ratio, None]).any():
            ratio = 1
        return Factor(take_columns(self.values, index[::ratio]), span * ratio)


@dataclass(frozen=True)
class Codes:
    """Some rows of a matrix `[out, in]`. The scale is the product of two factors, and so is the offset."""

    format: WeightFormat
    codes: Tensor  # [rows, depth]
    scale: Factor | None = None
    super_scale: Factor | None = None
    offset: Factor | None = None
    super_offset: Factor | None = None
    order: Tensor | None = None  # the input feature that each code multiplies, or -1 for padding

    def __post_init__(self) -> None:
        for factor in filter(None, self.factors):
            if factor.span % SMALLEST_GROUP:
                raise UnsupportedModelError(f"Groups of {factor.span} weights are not supported: only multiples of 16.")
            if factor.values.shape != (len(self.codes), -(-self.codes.shape[1] // factor.span)):
                raise ValueError(f"its scales or offsets do not fit groups of {factor.span}")

    @property
    def factors(self) -> tuple[Factor | None, ...]:
        return self.scale, self.super_scale, self.offset, self.super_offset

    def levels_scaled(self) -> Tensor:
        """In float32, in the order of the codes."""
        form = self.format
        depth = self.codes.shape[1]
        scale, super_scale, offset, super_offset = (factor.spread(depth) if factor else 1.0 for factor in self.factors)
        if form.levels:
            levels = torch.tensor(form.levels, dtype=torch.float32, device=self.codes.device)[self.codes.long()]
        else:
            levels = self.codes.float() - form.zero
        if self.offset is None:
            return levels * (scale * super_scale)
        if form.zero_points:
            return (levels - offset) * (scale * super_scale)
        return levels * (scale * super_scale) + offset * super_offset

    def dequantize(self, in_features: int) -> Tensor:
        values = self.levels_scaled()
        if self.order is None:
            return values[:, :in_features]
        used = self.order >= 0
        return values.new_empty(len(values), in_features).index_copy_(1, self.order[used].long(), values[:, used])

    def columns(self, features: Tensor) -> Self:
        """For a shard of the input features, wherever it cuts the groups."""
        positions = features
        if self.order is not None:
            used = (self.order >= 0).nonzero()[:, 0]
            positions = used[self.order[used].argsort()][features]
        span = math.gcd(*(f.span for f in self.factors if f and f.span != WHOLE_ROW)) or WHOLE_ROW
        order, groups, size = grouped_order(positions // span, span)
        scale, super_scale, offset, super_offset = (f and f.at(groups * span, size) for f in self.factors)
        codes = take_columns(self.codes, positions if order is None else positions[order])
        factors = {"scale": scale, "super_scale": super_scale, "offset": offset, "super_offset": super_offset}
        return replace(self, codes=codes, order=order, **factors)  # type: ignore[arg-type]


def as_integers(tensor: Tensor) -> Tensor:
    """Its bits. Few ops take every float8."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def take_columns(matrix: Tensor, index: Tensor) -> Tensor:
    return as_integers(matrix)[:, index].view(matrix.dtype)


def grouped_order(groups: Tensor, span: int) -> tuple[Tensor | None, Tensor, int]:
    """Sorts features by their group, as GPTQ's act-order needs, and pads groups that have fewer than `span`.

    Returns the order, or None if nothing moves; the old group of each new one; and their size.
    """
    counts = torch.bincount(groups)
    present = counts[counts > 0]
    size = span if (present[:-1] == span).all() and present[-1] <= span else 32 if span % 32 == 0 else SMALLEST_GROUP
    parts = -(-counts // size)
    ranked, features = groups.sort(stable=True)
    shift = (parts.cumsum(0) - parts) * size - (counts.cumsum(0) - counts)
    places = torch.arange(len(groups)) + shift[ranked]
    order = torch.full((int(places[-1]) + 1,), -1).index_copy_(0, places, features)
    moves = not torch.equal(order, torch.arange(len(groups)))
    return order if moves else None, torch.arange(len(counts)).repeat_interleave(parts), size
