"""One step: plan in, results out."""

import ctypes
from collections.abc import Callable, Iterator
from itertools import groupby, islice

import torch
from torch import Tensor

from compile_engine.metadata.graph_inputs import KVCache
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import Chunk, ChunkResult, SampleSpec, StepPlan, TokenLogprob
from compile_engine.ops.torch_private import copy_each
from compile_engine.runner.cuda_graphs import Capture, DecodeGraphs
from compile_engine.runner.decode_loop import DecodeLoop
from compile_engine.runner.memory import keep_freed_activations
from compile_engine.runner.program import CompiledProgram, Outputs, rows_at_once
from compile_engine.runner.sampler import KnownToken, Sampled, fetch, sample


class ModelRunner:
    def __init__(
        self,
        program: CompiledProgram,
        num_blocks: int,
        num_state_slots: int = 0,
        max_sequences: int = 1,
        capture: Callable[[], Capture] | None = None,
        shapes: FixedShapes | None = None,
    ) -> None:
        """With `capture`, decode steps run as graphs."""
        self._program, self._shapes = program, shapes
        self._builder = program.builder
        self._caches = program.new_caches(num_blocks, num_state_slots)
        self._states = self._caches[len(program.entries(KVCache)) :]
        keep_freed_activations()
        self.graphs = DecodeGraphs(program, self._caches, max_sequences, capture) if capture else None
        self.interrupt = ctypes.c_int64()  # any thread may set it, to end a plan of several steps early
        self._loop = None if capture or shapes else DecodeLoop(program, self._caches, self.interrupt)

    @property
    def takes_several_steps(self) -> bool:
        return self._loop is not None and self._program.is_one_chain

    def run(self, plan: StepPlan) -> list[ChunkResult]:
        for source, destination in plan.state_copies:
            copy_each([states[destination] for states in self._states], [states[source] for states in self._states])
        if self._loop and not _is_resized(plan) and (decoded := self._loop.run(plan)) is not None:
            return decoded
        sampled, hidden = self.launch(plan)
        tokens = iter(fetch(sampled))
        states = iter(torch.cat(hidden).float().cpu().split([len(rows) for rows in hidden]) if hidden else ())
        results = []
        for chunk in plan.chunks:
            scored = islice(tokens, len(chunk.prompt_logprobs.token_ids)) if chunk.prompt_logprobs else ()
            prompt_logprobs = [logprob for _, logprob in scored if logprob]
            new = _accepted(chunk, list(islice(tokens, 1 + len(chunk.drafts)))) if chunk.sample else ()
            results.append(ChunkResult(new, prompt_logprobs, next(states) if chunk.pooling_rows else None))
        return results

    @torch.no_grad()
    def launch(self, plan: StepPlan) -> tuple[list[Sampled], list[Tensor]]:
        """Queues the whole step, sampling included, and never waits for the device."""
        rows = (row for chunk in plan.chunks for row in _rows(chunk))
        hidden_states: list[Tensor] = []
        is_resized = _is_resized(plan)
        if self.graphs and not is_resized and (replayed := self.graphs.run(plan)) is not None:
            batches = iter(replayed.split(rows_at_once(self._program.num_logits)))
        else:
            plan = self._shapes.padded(plan) if self._shapes else plan
            outputs = self._program(self._builder.build(plan), self._caches)
            pooling_rows = {i: chunk.pooling_rows for i, chunk in enumerate(plan.chunks) if chunk.pooling_rows}
            hidden_states = list(outputs.hidden_states(pooling_rows) if pooling_rows else ())
            batches = _by_vocabulary(outputs, plan, self._program.num_logits) if is_resized else outputs.logits()
        return [sample(logits, list(islice(rows, len(logits)))) for logits in batches if len(logits)], hidden_states


def _is_resized(plan: StepPlan) -> bool:
    return any(adapter.vocab_size for adapter in plan.adapters.values())


def _by_vocabulary(outputs: Outputs, plan: StepPlan, own_size: int) -> Iterator[Tensor]:
    """Runs of rows with just the columns of their own vocabulary, so that no request can sample another's token."""
    by_slot = {slot: adapter.vocab_size for slot, adapter in plan.adapters.items()}
    sizes = [by_slot.get(chunk.adapter_slot) or own_size for chunk in plan.chunks for _ in _rows(chunk)]
    grown, left = [row for row, size in enumerate(sizes) if size > own_size], iter(sizes)
    added = outputs.added_logits(grown, max(sizes) - own_size) if grown else torch.empty(0)
    for logits in outputs.logits():
        runs = [(size, len(list(run))) for size, run in groupby(islice(left, len(logits)))]
        for (size, count), rows in zip(runs, logits.split([count for _, count in runs]), strict=True):
            if size > own_size:
                rows, added = torch.cat((rows, added[:count, : size - own_size]), 1), added[count:]
            yield rows[:, :size].contiguous()


def _accepted(chunk: Chunk, sampled: list[tuple[int, TokenLogprob | None]]) -> list[tuple[int, TokenLogprob | None]]:
    """Each row is sampled as it would be without draft tokens, and counts if the drafts before it were right.

    So the result does not depend on the drafts at all, whether it is greedy or sampled.
    """
    for count in range(1, len(sampled)):
        if chunk.token_ids[count - len(sampled)] != sampled[count - 1][0]:
            return sampled[:count]
    return sampled


def _rows(chunk: Chunk) -> Iterator[SampleSpec | KnownToken]:
    """In the order of the metadata's `logit_rows`."""
    if chunk.prompt_logprobs:
        yield from (KnownToken(token_id, chunk.prompt_logprobs.num_top) for token_id in chunk.prompt_logprobs.token_ids)
    if chunk.sample:
        yield chunk.sample
        yield from chunk.drafts
