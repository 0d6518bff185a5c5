"""All that the runner knows of a model."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from compile_engine.metadata.record import StepMetadata


class Program(Protocol):
    device: torch.device
    version: int  # goes up whenever one of its lasting inputs moves in memory

    @property
    def num_logits(self) -> int: ...

    @property
    def kv_blocks(self) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of one block of each cache."""

    def __call__(self, metadata: StepMetadata, kv_caches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Runs the step. The result gives the logits of `metadata.logit_rows`, some rows at a time."""
