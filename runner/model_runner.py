"""One step: plan in, results out."""

import ctypes
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.graph_inputs import KVCache
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import Chunk, ChunkResult, SampleSpec, StepPlan, TokenLogprob
from compile_engine.metadata.step import Download, upload
from compile_engine.ops.torch_private import copy_each
from compile_engine.runner.activations import Captured
from compile_engine.runner.cuda_graphs import GraphConfig, StepGraphs
from compile_engine.runner.decode_loop import DecodeLoop
from compile_engine.runner.memory import keep_freed_activations
from compile_engine.runner.program import CompiledProgram, ForwardOutput, rows_at_once
from compile_engine.runner.sampler import KnownToken, Sampled, download, sample, unpack

_LEAST_IMAGE_ROWS = 1024  # each time that the tables grow, CUDA graphs are captured again


class _Forwarded(NamedTuple):
    plan: StepPlan
    logits: Iterator[Tensor]  # the LM head may run only as they are taken
    hidden: list[Tensor]
    captured: Captured | None


class _InFlight(NamedTuple):
    """A step whose results are on their way to the host."""

    plan: StepPlan
    sampled: list[Sampled]
    numbers: Download | None
    hidden: Download | None
    hidden_rows: list[int]
    captured: Captured | None


class ModelRunner:
    """A step is `forward`, `sample` and `results`, of which only the last waits for the device.

    The next step's `forward` may come before that wait, and then takes its tokens from this step, on the device.
    """

    def __init__(
        self,
        program: CompiledProgram,
        num_blocks: int,
        num_state_slots: int = 0,
        num_steering_slots: int = 1,
        graphs: GraphConfig | None = None,
        shapes: FixedShapes | None = None,
    ) -> None:
        self._program = program
        self._shapes = shapes
        self._builder = program.builder
        self._caches = program.new_caches(num_blocks, num_state_slots)
        self._states = self._caches[len(program.entries(KVCache)) :]
        self._steering_tables = program.new_steering_tables(num_steering_slots)
        keep_freed_activations()
        self.graphs = StepGraphs(program, self._caches, graphs) if graphs else None
        self.interrupt = ctypes.c_int64()  # any thread may set it, to end a plan of several steps early
        self._loop = None if graphs or shapes else DecodeLoop(program, self._caches, self.interrupt)
        self._forwarded: _Forwarded | None = None
        self._in_flight: _InFlight | None = None

    @property
    def takes_several_steps(self) -> bool:
        return self._loop is not None and self._program.is_one_chain

    def run(self, plan: StepPlan) -> list[ChunkResult]:
        self._in_flight = None  # what a failed step has left
        self._fill_slots(plan)
        if self._loop and not plan.has_other_vocabulary and (decoded := self._loop.run(plan)) is not None:
            return decoded
        self._forward(plan)
        self.sample(plan.columns.sample)
        return self.results()

    def forward(self, plan: StepPlan) -> None:
        self._fill_slots(plan)
        self._forward(plan)

    @torch.no_grad()
    def sample(self, specs: Sequence[SampleSpec | None]) -> None:
        """These replace the chunks' own. So penalties and grammars see the token before, and need no device state."""
        assert self._forwarded
        (plan, batches, hidden, captured) = self._forwarded
        self._forwarded = None
        rows = (row for chunk, spec in zip(plan.chunks, specs, strict=True) for row in _rows(chunk, spec))
        sampled = [sample(logits, list(islice(rows, len(logits)))) for logits in batches if len(logits)]
        states = Download(torch.cat(hidden).float()) if hidden else None
        self._in_flight = _InFlight(plan, sampled, download(sampled), states, [*map(len, hidden)], captured)

    def results(self) -> list[ChunkResult]:
        assert self._in_flight
        (plan, sampled, numbers, hidden, hidden_rows, captured) = self._in_flight
        self._in_flight = None
        tokens = iter(unpack(sampled, numbers) if numbers else ())
        states = iter(hidden.wait().clone().split(hidden_rows) if hidden else ())  # out of pinned memory
        activations = iter(captured.by_chunk() if captured else ())
        results = []
        for chunk in plan.chunks:
            scored = islice(tokens, len(chunk.prompt_logprobs.token_ids)) if chunk.prompt_logprobs else ()
            prompt_logprobs = [logprob for _, logprob in scored if logprob]
            new = _accepted(chunk, list(islice(tokens, 1 + len(chunk.drafts)))) if chunk.sample else ()
            rows = (next(states) if chunk.pooling_rows else None, next(activations) if chunk.captures else ())
            results.append(ChunkResult(new, prompt_logprobs, *rows))
        return results

    def _fill_slots(self, plan: StepPlan) -> None:
        for source, destination in plan.state_copies:
            copy_each([states[destination] for states in self._states], [states[source] for states in self._states])
        for slot, steering in plan.steering:
            for number, table in enumerate(self._steering_tables):
                vector = steering.vectors.get(number)
                table[slot].zero_() if vector is None else table[slot].copy_(
                    upload(vector, torch.float32, table.device)
                )
        if pieces := [piece for own in filter(None, plan.columns.images) for piece in own.features]:
            features = upload(np.concatenate(pieces, 1), torch.float32, self._program.device)
            tables = self._program.image_tables(max(1 + features.shape[1], _LEAST_IMAGE_ROWS))
            for table, rows in zip(tables, features, strict=True):
                table[1 : 1 + len(rows)] = rows

    @torch.no_grad()
    def _forward(self, plan: StepPlan) -> None:
        program = self._program
        is_resized = plan.has_other_vocabulary
        captures = any(plan.columns.captures)
        if self.graphs and (replayed := self.graphs.run(plan, self._fill_in)) is not None:
            batches = replayed.split(rows_at_once(program.num_logits, program.device))
            captured = Captured(plan, self.graphs.activations) if captures else None
            self._forwarded = _Forwarded(plan, iter(batches), [], captured)
            return
        padded = self._shapes.padded(plan) if self._shapes else plan
        metadata = self._builder.build(padded)
        self._fill_in(metadata.token_ids)
        outputs = program(metadata, self._caches, rank_tokens=plan.rank_tokens)
        pooling_rows = {i: chunk.pooling_rows for i, chunk in enumerate(padded.chunks) if chunk.pooling_rows}
        hidden = list(outputs.hidden_states(pooling_rows) if pooling_rows else ())
        logits = _by_vocabulary(outputs, plan, program.num_logits) if is_resized else outputs.logits()
        self._forwarded = _Forwarded(
            plan, logits, hidden, Captured(padded, outputs.activations()) if captures else None
        )

    def _fill_in(self, token_ids: Tensor) -> None:
        """Gives the decodes the tokens that the step before has sampled. See `Chunk.token_ids`."""
        if not self._in_flight or not self._in_flight.sampled:
            return
        chunks = self._in_flight.plan.chunks
        tokens = torch.cat([batch.token_ids for batch in self._in_flight.sampled])
        if any(self._in_flight.plan.columns.prompt_logprobs):
            rows = (row for chunk in chunks for row in _rows(chunk, chunk.sample))
            tokens = tokens[
                upload(
                    [i for i, row in enumerate(rows) if isinstance(row, SampleSpec)] or [0], torch.int64, tokens.device
                )
            ]
        # A token of -1 ends its request, which must not read outside the embedding meanwhile.
        token_ids.copy_(torch.where(token_ids < 0, tokens[(~token_ids).clamp(min=0)].clamp(min=0), token_ids))


def _by_vocabulary(outputs: ForwardOutput, plan: StepPlan, own_size: int) -> Iterator[Tensor]:
    """Runs of rows with just the columns of their own vocabulary, so that no request can sample another's token."""
    by_slot = {slot: adapter.vocab_size for slot, adapter in plan.adapters.items()}
    sizes = [by_slot.get(chunk.adapter_slot) or own_size for chunk in plan.chunks for _ in _rows(chunk, chunk.sample)]
    grown = [row for row, size in enumerate(sizes) if size > own_size]
    left = iter(sizes)
    added = outputs.added_logits(grown, max(sizes) - own_size) if grown else torch.empty(0)
    for logits in outputs.logits():
        runs = [(size, len(list(run))) for size, run in groupby(islice(left, len(logits)))]
        for (size, count), rows in zip(runs, logits.split([count for _, count in runs]), strict=True):
            if size > own_size:
                rows = torch.cat((rows, added[:count, : size - own_size]), 1)
                added = added[count:]
            yield rows[:, :size].contiguous()


def _accepted(chunk: Chunk, sampled: list[tuple[int, TokenLogprob | None]]) -> list[tuple[int, TokenLogprob | None]]:
    """Each row is sampled as it would be without draft tokens, and counts if the drafts before it were right.

    So the result does not depend on the drafts at all, whether it is greedy or sampled.
    """
    for count in range(1, len(sampled)):
        if chunk.token_ids[count - len(sampled)] != sampled[count - 1][0]:
            return sampled[:count]
    return sampled


def _rows(chunk: Chunk, spec: SampleSpec | None) -> Iterator[SampleSpec | KnownToken]:
    """In the order of the metadata's `logit_rows`."""
    if chunk.prompt_logprobs:
        yield from (KnownToken(token_id, chunk.prompt_logprobs.num_top) for token_id in chunk.prompt_logprobs.token_ids)
    if spec:
        yield spec
        yield from chunk.drafts
