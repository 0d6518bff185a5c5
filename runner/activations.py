"""Brings the activations that a step's chunks capture to the host."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from compile_engine.metadata.plan import StepPlan
from compile_engine.metadata.step import Download


class Captured:
    def __init__(self, plan: StepPlan, activations: Sequence[Tensor]) -> None:
        """`plan` is the one that ran, with any dummy chunks. `activations` may be overwritten afterwards."""
        starts = accumulate(map(len, plan.columns.token_ids), initial=0)
        tokens = plan.num_tokens
        self._chunks = [(start, chunk) for start, chunk in zip(starts, plan.chunks, strict=False) if chunk.captures]
        wanted = {number for _, chunk in self._chunks for number in chunk.captures}
        self._rows = {number: Download(activations[number][:tokens].to(torch.float32, copy=True)) for number in wanted}

    def by_chunk(self) -> list[list[Any]]:
        """For those that capture. Each gets copies, or one request would keep all the step's rows alive."""
        rows = {number: download.wait().numpy() for number, download in self._rows.items()}
        return [
            [rows[number][start : start + len(chunk.token_ids)].copy() for number in chunk.captures]
            for start, chunk in self._chunks
        ]
