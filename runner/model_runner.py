"""The runner takes one step from its plan to its results, on one device."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple, ParamSpec

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.builder import PersistentBatch
from compile_engine.metadata.model_spec import HEAD_OUTPUT
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import Chunk, ChunkResult, SampleSpec, StepPlan, TokenLogprob
from compile_engine.metadata.step import Download, StepMetadata, upload
from compile_engine.ops.torch_private import copy_each
from compile_engine.runner.activations import Captured
from compile_engine.runner.cuda_graphs import GraphConfig, StepGraphs
from compile_engine.runner.forward import ForwardOutput, forward
from compile_engine.runner.memory import keep_freed_activations
from compile_engine.runner.model import Caches, CompiledModel
from compile_engine.runner.sampler import KnownToken, Sampled, download, sample, unpack

P = ParamSpec("P")
_LEAST_IMAGE_ROWS = 1024  # each time that the tables grow, CUDA graphs are captured again


def _without_grad(method: Callable[P, None]) -> Callable[P, None]:
    """Does what `torch.no_grad` does, and costs nothing in the engine's thread, where gradients are off already."""
    without_grad = torch.no_grad()(method)

    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        chosen = without_grad if torch.is_grad_enabled() else method
        chosen(*args, **kwargs)

    return functools.wraps(method)(run)


class _Decoding(NamedTuple):
    """These tensors share their memory with the batch's arrays."""

    batch: PersistentBatch
    tensors: Mapping[str, Tensor]


class _Forwarded(NamedTuple):
    """This step has been through the backbone, and awaits sampling."""

    plan: StepPlan
    logits: Iterator[Tensor]  # the LM head may run only as they are taken
    hidden: Sequence[Tensor]
    captured: Captured | None


class _InFlight(NamedTuple):
    """This step's results are on their way to the host."""

    plan: StepPlan
    sampled: list[Sampled]
    numbers: Download | None
    hidden: Download | None
    hidden_lens: list[int]
    captured: Captured | None


class ModelRunner:
    """A step is `forward`, `sample` and `results`, of which only the last waits for the device.

    The next step's `forward` may come before that wait, and then takes its tokens from this step, on the device.
    """

    def __init__(
        self,
        model: CompiledModel,
        caches: Caches,
        *,
        graphs: GraphConfig | None = None,
        shapes: FixedShapes | None = None,
    ) -> None:
        self._model = model
        self._shapes = shapes
        self.caches = caches
        keep_freed_activations()
        self.graphs = StepGraphs(model, graphs) if graphs else None
        self._decoding: _Decoding | None = None
        self._forwarded: _Forwarded | None = None
        self._in_flight: _InFlight | None = None

    @_without_grad
    def forward(self, plan: StepPlan) -> None:
        self._fill_slots(plan)
        captures = any(plan.columns.captures)
        if self.graphs and (replayed := self.graphs.run(plan, self._fill_in_tokens)) is not None:
            batches = iter(replayed.split(self._model.head_rows))
            captured = Captured(plan, self.graphs.activations) if captures else None
            self._forwarded = _Forwarded(plan=plan, logits=batches, hidden=(), captured=captured)
            return

        step = self._metadata(plan)
        self._fill_in_tokens(step.tensors["token_ids"])
        wants_only_logits = not (captures or any(plan.columns.pooling_rows) or plan.has_other_vocabulary)
        in_one_call = self._model.backbone_and_head
        # Each pass over the weights empties the CPU's caches, so Python before the head would run several times slower.
        if wants_only_logits and in_one_call and 0 < len(step.layout.logit_rows) <= self._model.head_rows:
            all_logits = in_one_call(step.tensors, step.num_tokens)[HEAD_OUTPUT]
            self._forwarded = _Forwarded(plan=plan, logits=iter([all_logits]), hidden=(), captured=None)
            return
        output = forward(self._model, step, rank_tokens=plan.rank_tokens)
        hidden: Sequence[Tensor] = ()
        if any(plan.columns.pooling_rows):
            hidden = output.hidden_states({i: rows for i, rows in enumerate(plan.columns.pooling_rows) if rows})
        if plan.has_other_vocabulary:
            logits = _logits_by_vocabulary(output, plan, self._model.spec.num_logits)
        else:
            logits = output.logits()
        captured = Captured(plan, output.activations()) if captures else None
        self._forwarded = _Forwarded(plan=plan, logits=logits, hidden=hidden, captured=captured)

    @_without_grad
    def sample(self, specs: Sequence[SampleSpec | None]) -> None:
        """Samples with these specs in place of the chunks' own.

        They can be made after the results of the step before. So penalties and grammars need no state on the device.
        """
        assert self._forwarded
        plan, batches, hidden, captured = self._forwarded
        self._forwarded = None
        rows = (row for chunk, spec in zip(plan.chunks, specs, strict=True) for row in _logit_rows(chunk, spec))
        sampled = []
        for logits in batches:
            if num_rows := logits.shape[0]:
                sampled.append(sample(logits, list(islice(rows, num_rows))))
        self._in_flight = _InFlight(
            plan=plan,
            sampled=sampled,
            numbers=download(sampled),
            hidden=Download(torch.cat(list(hidden)).float()) if hidden else None,
            hidden_lens=[len(states) for states in hidden],
            captured=captured,
        )

    def results(self) -> list[ChunkResult]:
        assert self._in_flight
        step = self._in_flight
        self._in_flight = None
        tokens = iter(unpack(step.sampled, step.numbers) if step.numbers else ())
        # The copy takes the hidden states out of pinned memory.
        hidden = iter(step.hidden.wait().clone().split(step.hidden_lens) if step.hidden else ())
        activations = iter(step.captured.by_chunk() if step.captured else ())
        results = []
        for chunk in step.plan.chunks:
            prompt_logprobs = []
            if chunk.prompt_logprobs:
                scored = islice(tokens, len(chunk.prompt_logprobs.token_ids))
                prompt_logprobs = [logprob for _, logprob in scored if logprob]
            result = ChunkResult(
                sampled=_accepted(chunk, list(islice(tokens, 1 + len(chunk.drafts)))) if chunk.sample else (),
                prompt_logprobs=prompt_logprobs,
                hidden=next(hidden) if chunk.pooling_rows else None,
                activations=next(activations) if chunk.captures else (),
            )
            results.append(result)
        return results

    def abandon_step(self) -> None:
        """Drops whatever a failed step has left."""
        self._forwarded = None
        self._in_flight = None

    def _metadata(self, plan: StepPlan) -> StepMetadata:
        """Returns the step's record. On a CPU its tensors are the host's arrays, so a decode can advance them."""
        decoding = self._decoding
        self._decoding = None
        if decoding and decoding.batch.advance(plan) is not None:
            self._decoding = decoding
            return StepMetadata(decoding.batch.layout, decoding.tensors)
        builder = self._model.builder
        host_step = builder.arrays(plan)
        if self._shapes:
            return builder.upload(self._shapes.pad(host_step))
        step = builder.upload(host_step)
        if self._model.device.type == "cpu" and PersistentBatch.can_persist(plan):
            table_width = host_step.arrays["block_tables"].shape[1]
            self._decoding = _Decoding(PersistentBatch(plan, host_step.arrays, table_width), step.tensors)
        return step

    def _fill_slots(self, plan: StepPlan) -> None:
        """Writes what the step needs in the state slots, the steering tables and the image tables."""
        device = self._model.device
        for source, destination in plan.state_copies:
            destinations = [states[destination] for states in self.caches.states]
            copy_each(destinations, [states[source] for states in self.caches.states])
        for slot, steering in plan.steering:
            for number, table in enumerate(self.caches.steering_tables):
                if number in steering.vectors:
                    table[slot].copy_(upload(steering.vectors[number], torch.float32, device))
                else:
                    table[slot].zero_()
        if pieces := [piece for images in plan.columns.images if images for piece in images.features]:
            features = upload(np.concatenate(pieces, 1), torch.float32, device)
            tables = self._model.image_tables(max(1 + features.shape[1], _LEAST_IMAGE_ROWS))
            for table, rows in zip(tables, features, strict=True):
                table[1 : 1 + len(rows)] = rows

    def _fill_in_tokens(self, token_ids: Tensor) -> None:
        """Gives the decodes the tokens that the step in flight has sampled. See `Chunk.token_ids`."""
        if not self._in_flight or not self._in_flight.sampled:
            return
        plan = self._in_flight.plan
        sampled = torch.cat([batch.token_ids for batch in self._in_flight.sampled])
        if any(plan.columns.prompt_logprobs):
            rows = (row for chunk in plan.chunks for row in _logit_rows(chunk, chunk.sample))
            sampled_rows = [index for index, row in enumerate(rows) if isinstance(row, SampleSpec)]
            sampled = sampled[upload(sampled_rows or [0], torch.int64, sampled.device)]
        # A token of -1 ends its request, which must not read outside the embedding meanwhile.
        replacements = sampled[(~token_ids).clamp(min=0)].clamp(min=0)
        token_ids.copy_(torch.where(token_ids < 0, replacements, token_ids))


def _logit_rows(chunk: Chunk, spec: SampleSpec | None) -> Iterator[SampleSpec | KnownToken]:
    """Yields what is to be done with each of the chunk's rows of logits, in the order of the step's `logit_rows`."""
    if chunk.prompt_logprobs:
        for token_id in chunk.prompt_logprobs.token_ids:
            yield KnownToken(token_id, chunk.prompt_logprobs.num_top)
    if spec:
        yield spec
        yield from chunk.drafts


def _logits_by_vocabulary(output: ForwardOutput, plan: StepPlan, model_size: int) -> Iterator[Tensor]:
    """Yields runs of rows with just the columns of their own vocabulary, so no request can sample another's token."""
    size_by_slot = {slot: adapter.vocab_size for slot, adapter in plan.adapters.items()}
    sizes = []
    for chunk in plan.chunks:
        size = size_by_slot.get(chunk.adapter_slot) or model_size
        sizes += [size for _ in _logit_rows(chunk, chunk.sample)]
    grown_rows = [row for row, size in enumerate(sizes) if size > model_size]
    added = output.added_logits(grown_rows, max(sizes) - model_size) if grown_rows else torch.empty(0)

    sizes_left = iter(sizes)
    for logits in output.logits():
        runs = [(size, len(list(run))) for size, run in groupby(islice(sizes_left, len(logits)))]
        for (size, count), rows in zip(runs, logits.split([count for _, count in runs]), strict=True):
            if size > model_size:
                rows = torch.cat((rows, added[:count, : size - model_size]), 1)
                added = added[count:]
            yield rows[:, :size].contiguous()


def _accepted(chunk: Chunk, sampled: list[tuple[int, TokenLogprob | None]]) -> list[tuple[int, TokenLogprob | None]]:
    """Returns the samples that follow only right drafts.

    Each row is sampled as it would be without draft tokens. So the result does not depend on the drafts at all, whether
    it is greedy or sampled.
    """
    for count in range(1, len(sampled)):
        if chunk.token_ids[count - len(sampled)] != sampled[count - 1][0]:
            return sampled[:count]
    return sampled
