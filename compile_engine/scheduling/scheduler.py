"""Continuous batching: each step spends a token budget on the tokens that are known and not yet computed."""

from collections import OrderedDict
from typing import NamedTuple

from compile_engine.metadata.plan import Chunk, StepPlan
from compile_engine.scheduling.block_pool import BlockPool
from compile_engine.scheduling.sequence import Sequence


class Step(NamedTuple):
    sequences: tuple[Sequence, ...]  # one for each chunk of the plan
    plan: StepPlan


class Scheduler:
    """First come, first served. Every sequence must fit the pool when it is alone."""

    def __init__(self, pool: BlockPool, max_sequences: int, max_tokens: int) -> None:
        self.pool = pool
        self._max_sequences, self._max_tokens = max_sequences, max_tokens
        # Ordered sets, oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.preemptions = 0
        self.prefix_hit_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """For a sequence that is finished or cancelled, wherever it is."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.pool.release(sequence)

    def schedule(self) -> Step:
        """The caller appends each drawn token to its sequence, or removes the sequence, before the next step."""
        chunks: dict[Sequence, Chunk] = {}
        budget, preemptions = self._max_tokens, self.preemptions
        for sequence in list(self.running):
            if budget and sequence in self.running and self._keep_running(sequence):
                budget -= self._take(sequence, budget, chunks)
        # After a preemption there is no room, and whoever entered would be the next to leave.
        while budget and self.preemptions == preemptions and (admitted := self._admit_next()):
            budget -= self._take(admitted, budget, chunks)
        order = tuple(sorted(chunks, key=lambda each: len(chunks[each].token_ids) > 1))
        return Step(order, StepPlan(tuple(chunks[each] for each in order)))

    def _take(self, sequence: Sequence, budget: int, chunks: dict[Sequence, Chunk]) -> int:
        count = min(len(sequence.token_ids) - sequence.num_computed, budget)
        chunks[sequence] = chunk = sequence.take_chunk(count)
        self.pool.publish(sequence, chunk.context_len)
        return count

    def _keep_running(self, sequence: Sequence) -> bool:
        if sequence.outgrew_span:
            # Keys from two rotary tables must never meet, so all of them are computed again.
            self._requeue(sequence)
            return False
        while not self.pool.grow(sequence):
            newest = next(reversed(self.running))
            self._requeue(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)

    def _admit_next(self) -> Sequence | None:
        sequence = next(iter(self.waiting), None)
        if sequence is None or len(self.running) >= self._max_sequences or not self.pool.admit(sequence):
            return None
        del self.waiting[sequence]
        self.running[sequence] = None
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            self.prefix_hit_tokens += sequence.num_computed
        return sequence
