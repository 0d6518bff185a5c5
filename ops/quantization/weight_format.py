"""Every quantized matrix is decoded, without loss, to one form: `scale * level[code] + offset`, in groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from compile_engine.errors import UnsupportedModelError

WHOLE_ROW = 1 << 30  # the span of a factor that has one value for each row
SMALLEST_GROUP = 16
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True, eq=False)
class Codebook:
    """A Codebook has the runs of codes that a format allows, so that an index can stand for a run."""

    entries: Tensor  # uint8 [256, 512, 1024 or 4096; 4 or 8]
    has_signs: bool  # the fourth bit of each code is not in the entries, and is free


class WeightFormat(NamedTuple):
    """A WeightFormat says what a code means."""

    bits: int  # 1 to 6, or 8. With 0, the codes are floats of their own dtype
    zero: int = 0  # the level is the code less this
    levels: tuple[float, ...] = ()  # or else the level is one of these 16
    zero_points: bool = False  # the offset is taken from the level, before the scale
    codebook: Codebook | None = None

    @property
    def is_integer(self) -> bool:
        """Returns whether the levels can be multiplied with int8 activations."""
        return bool(self.bits) and all(level == int(level) and abs(level) < 128 for level in self.levels)


FLOATS = WeightFormat(bits=0)
INT8 = WeightFormat(bits=8, zero=128)
# These are the levels of E2M1, doubled to make them integers.
FP4 = WeightFormat(bits=4, levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


class Factor(NamedTuple):
    """A Factor holds a scale or an offset for each group of adjacent codes."""

    values: Tensor  # [rows, groups], in the checkpoint's own dtype
    span: int  # the codes in a group

    def spread(self, depth: int) -> Tensor:
        """Returns float32 values that broadcast to `[rows, depth]`."""
        values = self.values.float()
        if self.span >= depth:
            return values
        return values.repeat_interleave(self.span, 1)[:, :depth]

    def regrouped(self, positions: Tensor, span: int) -> "Factor":
        """Returns the factor for new groups of `span` codes, each of which comes from one of these old positions.

        Adjacent new groups share a value again wherever all of them can.
        """
        old_groups = positions // self.span
        if (old_groups == old_groups[0]).all():
            return Factor(take_columns(self.values, old_groups[:1]), WHOLE_ROW)
        num_sharing = max(self.span // span, 1)
        if len(old_groups) % num_sharing:
            num_sharing = 1
        runs = old_groups.view(-1, num_sharing)
        if (runs != runs[:, :1]).any():
            num_sharing = 1
        return Factor(take_columns(self.values, old_groups[::num_sharing]), span * num_sharing)


@dataclass(frozen=True)
class Codes:
    """A Codes holds some rows of a matrix `[out, in]`. The scale is a product of two factors, and so is the offset."""

    format: WeightFormat
    codes: Tensor  # [rows, depth]
    scale: Factor | None = None
    super_scale: Factor | None = None
    offset: Factor | None = None
    super_offset: Factor | None = None
    order: Tensor | None = None  # the input feature that each code multiplies, or -1 for padding
    indices: Tensor | None = None  # into the format's codebook. Without them, each code takes all its bits

    def __post_init__(self) -> None:
        for factor in filter(None, self.factors):
            if factor.span % SMALLEST_GROUP:
                raise UnsupportedModelError(f"Groups of {factor.span} weights are not supported: only multiples of 16.")
            num_groups = -(-self.codes.shape[1] // factor.span)
            if factor.values.shape != (len(self.codes), num_groups):
                raise ValueError(f"its scales or offsets do not fit groups of {factor.span}")

    @classmethod
    def from_factors(
        cls,
        weight_format: WeightFormat,
        codes: Tensor,
        factors: Sequence[Factor | None],
        order: Tensor | None = None,
    ) -> Self:
        """Makes a Codes from a list in the order of `factors`."""
        scale, super_scale, offset, super_offset = factors
        return cls(weight_format, codes, scale, super_scale, offset, super_offset, order)

    @property
    def factors(self) -> tuple[Factor | None, ...]:
        return self.scale, self.super_scale, self.offset, self.super_offset

    def times(self, factor: float) -> Self:
        """Returns the codes of a multiple of these weights, which must have no offsets."""
        assert self.offset is None
        for_each_row = Factor(torch.full((len(self.codes), 1), factor), WHOLE_ROW)
        if self.scale is None:
            return replace(self, scale=for_each_row)
        if self.super_scale is None:
            return replace(self, super_scale=for_each_row)
        return replace(self, super_scale=self.super_scale._replace(values=self.super_scale.values.float() * factor))

    def levels_scaled(self) -> Tensor:
        """Returns the weights in float32, in the order of the codes and with their padding."""
        depth = self.codes.shape[1]

        def spread(factor: Factor | None) -> Tensor | float:
            return 1.0 if factor is None else factor.spread(depth)

        if self.format.levels:
            table = torch.tensor(self.format.levels, dtype=torch.float32, device=self.codes.device)
            levels = table[self.codes.long()]
        else:
            levels = self.codes.float() - self.format.zero
        scale = spread(self.scale) * spread(self.super_scale)
        if self.offset is None:
            return levels * scale
        if self.format.zero_points:
            return (levels - spread(self.offset)) * scale
        return levels * scale + spread(self.offset) * spread(self.super_offset)

    def dequantize(self, in_features: int) -> Tensor:
        """Returns the weights in float32, in the order of the input features."""
        values = self.levels_scaled()
        if self.order is None:
            return values[:, :in_features]
        is_used = self.order >= 0
        out = values.new_empty(len(values), in_features)
        return out.index_copy_(1, self.order[is_used].long(), values[:, is_used])

    def columns(self, features: Tensor) -> Self:
        """Returns the codes for a shard of the input features, wherever it cuts the groups."""
        positions = features
        if self.order is not None:
            used_positions = (self.order >= 0).nonzero()[:, 0]
            position_of_feature = used_positions[self.order[used_positions].argsort()]
            positions = position_of_feature[features]
        spans = [factor.span for factor in self.factors if factor and factor.span != WHOLE_ROW]
        common_span = math.gcd(*spans) if spans else WHOLE_ROW
        grouping = grouped_order(positions // common_span, common_span)

        factors = []
        for factor in self.factors:
            if factor is not None:
                factor = factor.regrouped(grouping.old_groups * common_span, grouping.span)
            factors.append(factor)
        if grouping.order is not None:
            positions = positions[grouping.order]
        taken = self.from_factors(self.format, take_columns(self.codes, positions), factors, grouping.order)
        return replace(taken, indices=self._indices_at(positions))

    def _indices_at(self, positions: Tensor) -> Tensor | None:
        """Returns the indices of the codes at these positions, or None unless those are whole entries."""
        if self.indices is None or self.format.codebook is None:
            return None
        entry_codes = self.format.codebook.entries.shape[1]
        entries = positions[::entry_codes] // entry_codes
        whole_entries = (entries[:, None] * entry_codes + torch.arange(entry_codes)).flatten()
        return self.indices[:, entries] if torch.equal(whole_entries, positions) else None


def as_integers(tensor: Tensor) -> Tensor:
    """Returns a view of the tensor's bits as integers, since few ops take every float8."""
    return tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize])


def take_columns(matrix: Tensor, index: Tensor) -> Tensor:
    return as_integers(matrix)[:, index].view(matrix.dtype)


class Grouping(NamedTuple):
    """A Grouping arranges features so that those which share their factors are adjacent."""

    order: Tensor | None  # the feature at each place, or -1 for padding. It is None if nothing moves
    old_groups: Tensor  # the old group that each new one is part of
    span: int  # the places in a new group


def grouped_order(groups: Tensor, span: int) -> Grouping:
    """Sorts features by their group, as GPTQ's act-order needs, and pads groups that have fewer than `span`."""
    group_sizes = torch.bincount(groups)
    nonempty_sizes = group_sizes[group_sizes > 0]
    if (nonempty_sizes[:-1] == span).all() and nonempty_sizes[-1] <= span:
        new_span = span
    elif span % 32 == 0:
        new_span = 32
    else:
        new_span = SMALLEST_GROUP
    num_new_groups = -(-group_sizes // new_span)  # for each old group

    # Each feature moves up by the padding of the groups before its own.
    padded_starts = (num_new_groups.cumsum(0) - num_new_groups) * new_span
    unpadded_starts = group_sizes.cumsum(0) - group_sizes
    sorted_groups, features = groups.sort(stable=True)
    identity = torch.arange(len(groups))
    places = identity + (padded_starts - unpadded_starts)[sorted_groups]
    order = torch.full((int(places[-1]) + 1,), -1).index_copy_(0, places, features)
    return Grouping(
        order=None if torch.equal(order, identity) else order,
        old_groups=torch.arange(len(group_sizes)).repeat_interleave(num_new_groups),
        span=new_span,
    )
