"""The activations that a step's chunks capture are copied to the host here."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from compile_engine.metadata.plan import StepPlan
from compile_engine.metadata.step import Download


class Captured:
    def __init__(self, plan: StepPlan, activations: Sequence[Tensor]) -> None:
        """Starts the copies. `activations` may have rows of padding, and may be overwritten afterwards."""
        starts = accumulate(map(len, plan.columns.token_ids), initial=0)
        self._chunks = [(start, chunk) for start, chunk in zip(starts, plan.chunks, strict=False) if chunk.captures]
        wanted = {number for _, chunk in self._chunks for number in chunk.captures}
        self._downloads = {}
        for number in wanted:
            rows = activations[number][: plan.num_tokens]
            self._downloads[number] = Download(rows.to(torch.float32, copy=True))

    def by_chunk(self) -> list[list[Any]]:
        """Returns the rows of each chunk that captures. They are copies, or a request would keep the whole step's."""
        rows = {number: download.wait().numpy() for number, download in self._downloads.items()}
        return [
            [rows[number][start : start + len(chunk.token_ids)].copy() for number in chunk.captures]
            for start, chunk in self._chunks
        ]
