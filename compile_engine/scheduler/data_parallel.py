"""Under data-parallel attention each rank has a scheduler and a KV pool. One loop runs all, so none decides alone."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from compile_engine.metadata.micro_batches import plan_lockstep
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, StepPlan
from compile_engine.scheduler.batch import Allocation, SchedulerOutput, record_update
from compile_engine.scheduler.lora_slots import ArrivalOrder, LoRAAdmission
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate

# A rank is much busier if it has so many more sequences than the least busy, or a quarter more if that is more.
_SLACK = 4
_RECENT_SEQUENCES = 256  # of a rank's running and of its waiting ones, which a new sequence is compared with
_DUMMY_CHUNK = Chunk(token_ids=(0,), context_len=0, block_ids=())


class _Appeal(NamedTuple):
    """This says how well a rank suits a new sequence. Appeals compare field by field, and the larger is better."""

    cached_blocks: int
    has_prefix_coming: bool
    has_adapter: bool
    idleness: int


class DataParallelScheduler:
    """A sequence stays on its rank. LoRA slots are the same on all, since experts compute every rank's tokens."""

    def __init__(self, ranks: Sequence[Scheduler], micro_batches: int) -> None:
        self.ranks = ranks
        self._micro_batches = micro_batches
        self._lora_slots = ranks[0].slots.lora
        for rank in ranks:
            rank.slots.lora = self._lora_slots
        self._steps: list[SchedulerOutput] = []

    def add(self, sequence: SequenceState) -> None:
        """Adds the sequence to the rank that suits it best, of those that are not much busier than the least busy."""
        least_load = min(map(_load, self.ranks))
        candidates = [rank for rank in self.ranks if _load(rank) < least_load + max(_SLACK, least_load // 4)]
        trial = Allocation.of(sequence, ArrivalOrder(0))
        max(candidates, key=lambda rank: _appeal(rank, trial)).add(sequence)

    def resume(self, sequence: SequenceState, update: SequenceUpdate) -> None:
        record_update(sequence, update)
        self.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        for rank in self.ranks:
            rank.remove(sequence)

    def schedule(self) -> SchedulerOutput:
        # The rank that has waited longest goes first, or the others could keep all LoRA slots busy for ever.
        admission = LoRAAdmission(self._lora_slots)
        step_by_rank = {rank: rank.schedule(admission) for rank in sorted(self.ranks, key=_first_arrival)}
        self._steps = [step_by_rank[rank] for rank in self.ranks]
        plans = [step.plan for step in self._steps]
        adapters = {slot: adapter for plan in plans for slot, adapter in plan.adapters.items()}
        chunks = tuple(chunk for plan in plans for chunk in plan.chunks)

        has_drafts = any(chunk.drafts for chunk in chunks)  # these decode too
        has_spans = any(chunk.images and chunk.images.bidirectional_span.any() for chunk in chunks)
        query_lens = [[len(chunk.token_ids) for chunk in plan.chunks] for plan in plans]
        sizes_by_rank = plan_lockstep(query_lens, 1 if has_drafts or has_spans else self._micro_batches)
        rank_tokens = [(first or 1, *rest) for first, *rest in sizes_by_rank]  # an idle rank runs a dummy token
        by_rank = [
            dataclasses.replace(plan, chunks=plan.chunks or (_DUMMY_CHUNK,), adapters=adapters, rank_tokens=rank_tokens)
            for plan in plans
        ]
        sequences = tuple(sequence for step in self._steps for sequence in step.sequences)
        return SchedulerOutput(sequences, StepPlan(chunks, adapters, by_rank=by_rank))

    def update(self, step: SchedulerOutput, updates: Sequence[SequenceUpdate], launched: bool = False) -> None:
        """Updates each rank with its part of the step that was scheduled last."""
        updates_left = iter(updates)
        for rank, rank_step in zip(self.ranks, self._steps, strict=True):
            rank.update(rank_step, list(islice(updates_left, len(rank_step.sequences))))


def _load(rank: Scheduler) -> int:
    return len(rank.running) + len(rank.waiting)


def _appeal(rank: Scheduler, trial: Allocation) -> _Appeal:
    adapter_key = trial.sequence.variant.adapter_key
    first_block = trial.sequence.token_ids[:BLOCK_SIZE]
    recent = [*islice(reversed(rank.running), _RECENT_SEQUENCES), *islice(reversed(rank.waiting), _RECENT_SEQUENCES)]
    same_variant = [other for other in recent if other.variant.adapter_key == adapter_key]
    starts_alike = any(other.token_ids[:BLOCK_SIZE] == first_block for other in same_variant)
    return _Appeal(
        cached_blocks=trial.find_prefix(rank.caches).blocks,
        has_prefix_coming=len(first_block) == BLOCK_SIZE and starts_alike,
        has_adapter=bool(adapter_key and same_variant),
        idleness=-_load(rank),
    )


def _first_arrival(rank: Scheduler) -> float:
    return next((allocation.arrival.number for allocation in rank.waiting.values()), math.inf)


AnyScheduler = Scheduler | DataParallelScheduler
