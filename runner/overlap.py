"""With several ranks, the backbone runs in micro-batches, so that one's collective overlaps the next one's compute."""

import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from compile_engine.metadata.micro_batches import plan_split
from compile_engine.metadata.model_spec import Collective, CollectiveKind, ProgramName
from compile_engine.metadata.padding import dummy_chunk
from compile_engine.metadata.plan import StepPlan
from compile_engine.metadata.step import StepMetadata
from compile_engine.runner.expert_exchange import ExpertExchange, Pending
from compile_engine.runner.model import CompiledModel
from compile_engine.runner.program import Observer


def run_in_parts(
    model: CompiledModel, step: StepMetadata, rank_tokens: Sequence[Sequence[int]], observer: Observer | None
) -> dict[str, Tensor]:
    """Returns the backbone's outputs for the whole step. `rank_tokens` is the plan's."""
    started = time.perf_counter()
    backbone = model.programs[ProgramName.BACKBONE]
    communicator = model.communicator
    sizes_by_rank = rank_tokens or [_micro_batch_sizes(model, step)] * communicator.world_size
    sizes = [size for size in sizes_by_rank[communicator.rank] if size]
    steps = step.split(sizes) if len(sizes) > 1 else [step]
    steps += [_dummy_step(model, step) for _ in sizes_by_rank[0][len(sizes) :]]
    batches = [
        _MicroBatch(model, batch_step, tokens_by_rank, observer)
        for batch_step, tokens_by_rank in zip(steps, zip(*sizes_by_rank, strict=True), strict=True)
    ]
    # They take turns. So each is always ahead of the next, which finds the earlier keys and state in the caches.
    for _ in zip_longest(*(batch.run() for batch in batches)):
        pass

    outputs = {}
    for name, port in backbone.spec.outputs.items():
        pieces = [batch.outputs[name] for batch in batches[: len(sizes)]]
        if len(pieces) > 1 and "tokens" in port.tensor.shape:
            outputs[name] = torch.cat(pieces, port.tensor.shape.index("tokens"))
        else:
            outputs[name] = pieces[0]
    backbone.seconds += time.perf_counter() - started
    return outputs


def _micro_batch_sizes(model: CompiledModel, step: StepMetadata) -> Sequence[int]:
    """Returns the sizes for a step that all ranks have."""
    spec = model.spec
    if model.micro_batches == 1 or spec.padded:
        return (step.num_tokens,)
    is_causal = not spec.bidirectional and not spec.images.has_spans
    return plan_split(step.layout.query_lens, model.micro_batches, along_sequence=is_causal)


def _dummy_step(model: CompiledModel, step: StepMetadata) -> StepMetadata:
    """Returns a micro-batch for a rank that has too few tokens. Its experts still compute the other ranks' tokens."""
    dummy = model.builder.build(StepPlan((dummy_chunk(1),)))
    layout = dummy.layout._replace(adapter_rank=step.layout.adapter_rank, num_adapters=step.layout.num_adapters)
    return StepMetadata.of(layout, dummy.tensors)


class _MicroBatch:
    def __init__(
        self, model: CompiledModel, step: StepMetadata, tokens_by_rank: Sequence[int], observer: Observer | None
    ) -> None:
        backbone = model.programs[ProgramName.BACKBONE]
        self._run = backbone.start(step.tensors, max(tokens_by_rank), observer=observer)
        self._communicator = model.communicator
        self._exchange = ExpertExchange(model.communicator, [max(tokens, 1) for tokens in tokens_by_rank])
        self.outputs: dict[str, Tensor] = {}

    def run(self) -> Iterator[None]:
        """Pauses wherever it would wait for the other ranks, and in the end sets `outputs`."""
        try:
            collective, tensors = next(self._run)
            while True:
                wait = self._launch(collective, tensors)
                yield
                collective, tensors = self._run.send(wait())
        except StopIteration as end:
            self.outputs = end.value

    def _launch(self, collective: Collective, tensors: list[Tensor]) -> Pending:
        if collective.kind == CollectiveKind.DISPATCH:
            return self._exchange.dispatch(tensors, collective.experts_per_rank)
        if collective.kind == CollectiveKind.COMBINE:
            return self._exchange.combine(*tensors)
        wait = self._communicator.all_reduce(*tensors)

        def reduced_in_place() -> list[Tensor]:
            wait()
            return tensors

        return reduced_in_place
