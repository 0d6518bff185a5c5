"""All that the runner knows of a model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.record import StepMetadata


def rows_at_once(num_logits: int) -> int:
    """Scoring a long prompt asks for rows times vocabulary logits, so the head and the sampler take them in parts."""
    return max((1 << 24) // num_logits, 1)


class Outputs(Protocol):
    def logits(self) -> Iterator[Tensor]:
        """Of the metadata's `logit_rows`, some rows at a time."""

    def kept(self, keeps: Mapping[int, range]) -> Sequence[Tensor]:
        """For each of these sequences, the hidden states of these rows of its chunk."""


class Program(Protocol):
    device: torch.device
    version: int  # goes up whenever one of its lasting inputs moves in memory

    @property
    def num_logits(self) -> int: ...

    @property
    def builder(self) -> MetadataBuilder:
        """For the fields that it takes."""

    @property
    def num_groups(self) -> int: ...

    @property
    def kv_blocks(self) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of one block of each cache."""

    def __call__(self, metadata: StepMetadata, kv_caches: Sequence[Tensor]) -> Outputs:
        """Runs the layers."""
