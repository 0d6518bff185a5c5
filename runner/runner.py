"""One step: plan in, results out."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.plan import Chunk, ChunkResult, Draw, StepPlan, TokenLogprob
from compile_engine.metadata.record import StepMetadata
from compile_engine.runner.memory import untouched
from compile_engine.runner.sampler import Known, sample


class Program(Protocol):
    """All that the runner knows of a model."""

    @property
    def kv_blocks(self) -> Sequence[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of one block of each cache."""

    def __call__(self, metadata: StepMetadata, kv_caches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Runs the step. The result gives the logits of `metadata.logit_rows`, some rows at a time."""


class Runner:
    def __init__(self, program: Program, num_blocks: int, device: torch.device) -> None:
        self._program = program
        self._builder = MetadataBuilder(device)
        self._kv_caches = [untouched((num_blocks, *shape), dtype) for shape, dtype in program.kv_blocks]

    @torch.no_grad()
    def run(self, plan: StepPlan) -> list[ChunkResult]:
        rows = (row for chunk in plan.chunks for row in _rows(chunk))
        sampled: list[tuple[int, TokenLogprob | None]] = []
        for logits in self._program(self._builder.build(plan), self._kv_caches):
            sampled += sample(logits, list(islice(rows, len(logits))))
        answers = iter(sampled)
        results = []
        for chunk in plan.chunks:
            scores = [each for _, each in islice(answers, len(chunk.score.token_ids)) if each] if chunk.score else ()
            token_id, logprob = next(answers) if chunk.draw else (None, None)
            results.append(ChunkResult(token_id, logprob, scores))
        return results


def _rows(chunk: Chunk) -> Iterator[Draw | Known]:
    """In the order of the metadata's `logit_rows`."""
    if chunk.score:
        yield from (Known(token_id, chunk.score.num_top) for token_id in chunk.score.token_ids)
    if chunk.draw:
        yield chunk.draw
