"""The RoPE cache stacks all scalings. Each has a range of rows, at the same place in every RoPE module's table."""

import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.plan import RopeSlice
from compile_engine.runner.memory import first_gap

# Angles are computed in float32, which tells no larger positions apart.
MAX_LENGTH = 2**24


class RopeTable(NamedTuple):
    """These rows have no place in the cache yet. They serve sequences of up to `length` tokens."""

    key: bytes  # equal for equal rows
    rows: Sequence[Tensor]  # for each RoPE module
    length: int
    label: str

    @classmethod
    def of(cls, rows: Sequence[Tensor], length: int, label: str) -> "RopeTable":
        digest = hashlib.sha256()
        for part in rows:
            digest.update(part.numpy().data)
        return cls(key=digest.digest(), rows=rows, length=length, label=label)


class RopeCache:
    """A scaling's rows never move, since running sequences hold their offset. A tensor in `tables` may be replaced."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tables: list[Tensor] = []
        self.places: dict[bytes, range] = {}

    def add(self, new: RopeTable) -> RopeSlice:
        if new.key not in self.places:
            count = len(new.rows[0]) if new.rows else 0
            start = first_gap(self.places.values(), count)
            old = self.tables or [rows[:0].to(self._device) for rows in new.rows]
            self.tables = [
                torch.cat((table[:start], rows.to(self._device), table[start + count :]))
                for table, rows in zip(old, new.rows, strict=True)
            ]
            self.places[new.key] = range(start, start + count)
        return RopeSlice(key=new.key, offset=self.places[new.key].start, length=new.length, label=new.label)

    def keep_only(self, keys: Collection[bytes]) -> None:
        self.places = {key: place for key, place in self.places.items() if key in keys}
        end = max((place.stop for place in self.places.values()), default=0)
        self.tables = [table if len(table) == end else table[:end].clone() for table in self.tables]
