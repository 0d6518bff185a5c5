"""The stacked rotary tables. Each scaling has a stretch of rows, at the same place in the table of every site."""

import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import UnsupportedModelError
from compile_engine.metadata.plan import RotarySpan
from compile_engine.models.rotary import RotarySite
from compile_engine.runner.memory import first_gap


class Stretch(NamedTuple):
    """Rows that have no place in the tables yet, for sequences of up to `length` tokens."""

    key: bytes  # equal for equal rows
    rows: Sequence[Tensor]  # for each site
    length: int
    label: str


def stretch_for(sites: Sequence[RotarySite], length: int, max_rows: int) -> Stretch:
    """No sequence that fits the KV pool needs more than `max_rows`."""
    rows = [site.rows(min(length, max_rows), length).contiguous() for site in sites]
    digest = hashlib.sha256()
    for each in rows:
        digest.update(each.numpy().data)
    return Stretch(digest.digest(), rows, length, "; ".join(map(_label, sites)))


def _label(site: RotarySite) -> str:
    given = site.parameters
    numbers = [f"{name.removeprefix('rope_')} {given[name]:g}" for name in ("factor", "rope_theta") if given.get(name)]
    return (
        f"{site.layer_type + ': ' if site.layer_type else ''}{', '.join([given.get('rope_type', 'default'), *numbers])}"
    )


def check_rows_are_fixed(sites: Sequence[RotarySite], stretch: Stretch) -> None:
    for site, rows in zip(sites, stretch.rows, strict=True):
        if not torch.allclose(rows[:2], site.rows(2, 2), rtol=0, atol=1e-6):
            raise UnsupportedModelError(f"The angles of {site.paths[0]} depend on the length of the whole sequence.")


class RotaryTables:
    """A stretch never moves, since running sequences hold its offset. A tensor in `tables` may be replaced."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tables: list[Tensor] = []
        self.places: dict[bytes, range] = {}

    def add(self, stretch: Stretch) -> RotarySpan:
        if stretch.key not in self.places:
            count = len(stretch.rows[0]) if stretch.rows else 0
            start = first_gap(self.places.values(), count)
            old = self.tables or [each[:0].to(self._device) for each in stretch.rows]
            self.tables = [
                torch.cat((table[:start], rows.to(self._device), table[start + count :]))
                for table, rows in zip(old, stretch.rows, strict=True)
            ]
            self.places[stretch.key] = range(start, start + count)
        return RotarySpan(stretch.key, self.places[stretch.key].start, stretch.length, stretch.label)

    def keep_only(self, keys: Collection[bytes]) -> None:
        self.places = {key: place for key, place in self.places.items() if key in keys}
        end = max((place.stop for place in self.places.values()), default=0)
        self.tables = [table if len(table) == end else table[:end].clone() for table in self.tables]
