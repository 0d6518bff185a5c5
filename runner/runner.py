"""One step: plan in, results out."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.plan import Chunk, ChunkResult, Draw, StepPlan
from compile_engine.runner.graphs import Capture, DecodeGraphs
from compile_engine.runner.memory import zeros_on
from compile_engine.runner.program import Program
from compile_engine.runner.sampler import Known, Sampled, fetch, sample


class Runner:
    def __init__(
        self, program: Program, num_blocks: int, max_sequences: int = 1, capture: Callable[[], Capture] | None = None
    ) -> None:
        """With `capture`, decode steps run as graphs."""
        self._program = program
        self._builder = MetadataBuilder(program.device)
        self._kv_caches = [zeros_on(program.device, (num_blocks, *shape), dtype) for shape, dtype in program.kv_blocks]
        self.graphs = DecodeGraphs(program, self._kv_caches, max_sequences, capture) if capture else None

    def run(self, plan: StepPlan) -> list[ChunkResult]:
        answers = iter(fetch(self.launch(plan)))
        results = []
        for chunk in plan.chunks:
            scores = [each for _, each in islice(answers, len(chunk.score.token_ids)) if each] if chunk.score else ()
            token_id, logprob = next(answers) if chunk.draw else (None, None)
            results.append(ChunkResult(token_id, logprob, scores))
        return results

    @torch.no_grad()
    def launch(self, plan: StepPlan) -> list[Sampled]:
        """Queues the whole step, sampling included, and never waits for the device."""
        rows = (row for chunk in plan.chunks for row in _rows(chunk))
        replayed = self.graphs.run(plan) if self.graphs else None
        parts = self._program(self._builder.build(plan), self._kv_caches) if replayed is None else [replayed]
        return [sample(logits, list(islice(rows, len(logits)))) for logits in parts if len(logits)]


def _rows(chunk: Chunk) -> Iterator[Draw | Known]:
    """In the order of the metadata's `logit_rows`."""
    if chunk.score:
        yield from (Known(token_id, chunk.score.num_top) for token_id in chunk.score.token_ids)
    if chunk.draw:
        yield chunk.draw
