"""The stacked rotary tables. Each scaling has a stretch of rows, at the same place in the table of every site."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from compile_engine.errors import UnsupportedModelError
from compile_engine.metadata.plan import RotarySpan
from compile_engine.models.rotary import RotarySite


def stage_rows(sites: Sequence[RotarySite], lengths: Sequence[int], max_rows: int) -> list[list[Tensor]]:
    """For each stage, the rows of each site. No sequence that fits the KV pool needs more than `max_rows`."""
    stages = [[site.rows(min(length, max_rows), length) for site in sites] for length in lengths]
    for site, rows in zip(sites, stages[0], strict=True):
        if not torch.allclose(rows[:2], site.rows(2, 2), rtol=0, atol=1e-6):
            raise UnsupportedModelError(f"The angles of {site.paths[0]} depend on the length of the whole sequence.")
    return stages


class RotaryTables:
    def __init__(self) -> None:
        self.tables: list[Tensor] = []

    def add(self, rows: Sequence[Tensor], length: int) -> RotarySpan:
        """Appends a stretch for sequences of up to `length` tokens."""
        offset = len(self.tables[0]) if self.tables else 0
        self.tables = [torch.cat((*self.tables[i : i + 1], each)) for i, each in enumerate(rows)]
        key = hashlib.sha256(b"".join(each.numpy().tobytes() for each in rows)).digest()
        return RotarySpan(key, offset, length)
