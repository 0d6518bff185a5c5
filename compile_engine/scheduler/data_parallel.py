"""Data-parallel attention: a scheduler and a KV pool for each rank, in one loop, so that no rank can decide alone."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import islice

from compile_engine.metadata.micro_batches import plan_lockstep
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk, StepPlan
from compile_engine.scheduler.lora_slots import LoRAAdmission
from compile_engine.scheduler.scheduler import Scheduler, SchedulerOutput, new_cache
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate

# A rank is much busier if it has so many more sequences than the least busy, or a quarter more if that is more.
_SLACK = 4
_DUMMY = Chunk((0,), 0, ())


class DataParallelScheduler:
    """A sequence stays on its rank. LoRA slots are the same on all, since experts compute every rank's tokens."""

    def __init__(self, ranks: Sequence[Scheduler], micro_batches: int) -> None:
        self.ranks = ranks
        self._micro_batches = micro_batches
        for rank in ranks:
            rank.slots = ranks[0].slots
        self._steps: list[SchedulerOutput] = []

    def add(self, sequence: SequenceState) -> None:
        """It goes where most of its prefix is cached, or else where that or its adapter is in use."""
        loads = {rank: len(rank.running) + len(rank.waiting) for rank in self.ranks}
        least = min(loads.values())
        (_, cache) = new_cache(sequence, len(sequence.token_ids))
        key = sequence.variant.adapter_key
        opening = sequence.token_ids[:BLOCK_SIZE]

        def appeal(rank: Scheduler) -> tuple[int, bool, bool, int]:
            recent = (*islice(reversed(rank.running), 256), *islice(reversed(rank.waiting), 256))
            alike = [other for other in recent if other.variant.adapter_key == key]
            is_coming = len(opening) == BLOCK_SIZE and any(other.token_ids[:BLOCK_SIZE] == opening for other in alike)
            return rank.cached_blocks(sequence, cache), is_coming, bool(key and alike), -loads[rank]

        max((rank for rank in self.ranks if loads[rank] < least + max(_SLACK, least // 4)), key=appeal).add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        for rank in self.ranks:
            rank.remove(sequence)

    def schedule(self, several_steps: bool = False) -> SchedulerOutput:
        """The rank that has waited longest goes first, or the others could keep all LoRA slots busy for ever."""
        admission = LoRAAdmission(self.ranks[0].slots)
        by_rank = {rank: rank.schedule_among_ranks(admission) for rank in sorted(self.ranks, key=_first_arrival)}
        self._steps = [by_rank[rank] for rank in self.ranks]
        plans = [step.plan for step in self._steps]
        adapters = {slot: adapter for plan in plans for slot, adapter in plan.adapters.items()}
        lengths = [[len(chunk.token_ids) for chunk in plan.chunks] for plan in plans]
        has_drafts = any(chunk.drafts for plan in plans for chunk in plan.chunks)  # these decode too
        has_spans = any(
            chunk.images and chunk.images.bidirectional_span.any() for plan in plans for chunk in plan.chunks
        )
        sizes = plan_lockstep(lengths, 1 if has_drafts or has_spans else self._micro_batches)
        tokens = [(first or 1, *rest) for first, *rest in sizes]
        own = [
            dataclasses.replace(x, chunks=x.chunks or (_DUMMY,), adapters=adapters, rank_tokens=tokens) for x in plans
        ]
        whole = StepPlan(tuple(chunk for plan in plans for chunk in plan.chunks), adapters, by_rank=own)
        return SchedulerOutput(tuple(sequence for step in self._steps for sequence in step.sequences), whole)

    def update(self, step: SchedulerOutput, updates: Sequence[SequenceUpdate], launched: bool = False) -> None:
        """For the step that it has scheduled last."""
        left = iter(updates)
        for rank, own in zip(self.ranks, self._steps, strict=True):
            rank.update(own, list(islice(left, len(own.sequences))))


def _first_arrival(rank: Scheduler) -> float:
    return next((allocation.ticket.arrival for allocation in rank.waiting.values()), math.inf)


AnyScheduler = Scheduler | DataParallelScheduler
