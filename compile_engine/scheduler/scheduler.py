"""Continuous batching with chunked prefill: each step spends a token budget on tokens that are not yet computed."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from compile_engine.metadata.plan import (
    BLOCK_SIZE,
    SAMPLED_LATER,
    Chunk,
    PromptLogprobsSpec,
    RopeSlice,
    SampleSpec,
    Steering,
    StepPlan,
)
from compile_engine.scheduler.block_pool import BlockPool
from compile_engine.scheduler.cache_coordinator import CacheCoordinator, SequenceCache
from compile_engine.scheduler.deferred_adapter import DeferredAdapter
from compile_engine.scheduler.images import EncoderCache, PromptImage
from compile_engine.scheduler.lora_slots import ArrivalOrder, LoRAAdmission, LoRASlots
from compile_engine.scheduler.ngram_proposer import NgramProposer, OutputCorpus
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate

# A prefill overtakes one that has this many times its tokens left. Between near equals, sharing would delay both.
_OVERTAKES_BY = 4
_ENCODER_SHARE = 0.25  # of a step's token budget: what the vision encoder gets beside a full step


class SchedulerOutput(NamedTuple):
    sequences: tuple[SequenceState, ...]  # one for each chunk of the plan
    plan: StepPlan


class EncoderTask(NamedTuple):
    """The image that a waiting sequence needs next."""

    sequence: SequenceState
    image: PromptImage
    features: dict[bytes, np.ndarray]  # the sequence's own, which the result joins


@dataclass(eq=False)
class Allocation:
    """What the scheduler has given a sequence. A preempted one starts again with a new allocation."""

    ticket: ArrivalOrder
    rope: RopeSlice
    cache: SequenceCache
    preempted: bool = False
    adapter_slot: int = 0
    steering_slot: int = 0
    decode_fields: tuple[object, ...] = ()  # the last of a Chunk, for a decode whose token is in flight
    # Positions. A decode below the first needs no decision, and one below the second may run before its token is known.
    reserved_end: int = 0
    decodes_end: int = 0
    history: "array[int]" = field(default_factory=lambda: array("q"))  # its tokens, in a form that uploads quickly
    proposer: NgramProposer = field(default_factory=NgramProposer)
    features: dict[bytes, np.ndarray] = field(default_factory=dict)  # of the images that it has still to compute


class Scheduler:
    """Decodes first, and then by priority and arrival. Each sequence must fit the pool when alone.

    The exceptions are the waits for a LoRA slot, a mix's weights, a state checkpoint or an image, and half of each step
    of a long prefill.
    """

    def __init__(
        self,
        caches: CacheCoordinator,
        max_sequences: int,
        max_tokens: int,
        max_loras: int = 1,
        padded: bool = False,
        draft_budget: int = 0,
        encoder_cache: EncoderCache | None = None,
    ) -> None:
        """If `padded`, each sequence of a step costs as much as the longest. Drafts fill a step to `draft_budget`."""
        self.caches = caches
        self._padded = padded
        self._draft_budget = min(draft_budget, max_tokens)
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self.slots = LoRASlots(max_loras)
        self._corpus = OutputCorpus()
        self._steering_slots = BlockPool(max_sequences)
        self._new_steering = list[tuple[int, Steering]]()
        self._admission: LoRAAdmission | None = None  # one that several ranks share
        self._in_flight: dict[
            SequenceState, int
        ] = {}  # those whose next token is being sampled, with what stands for it
        self._stalled = False  # nobody in the queue can get a slot, and nothing has changed since that was found
        # Oldest first, and those that wait by priority.
        self.waiting: OrderedDict[SequenceState, Allocation] = OrderedDict()
        self.running: dict[SequenceState, Allocation] = {}
        self.awaiting_weights: dict[SequenceState, DeferredAdapter] = {}  # passed over in the last step, for their mix
        self.preemptions = self.prefix_hit_tokens = 0
        self.encoder_cache = encoder_cache or EncoderCache()
        # What the vision encoder should work on after the last step that was scheduled, and for how many tokens' time.
        self.encoder_task: EncoderTask | None = None
        self.encoder_budget = 0.0

    @property
    def ranks(self) -> Sequence["Scheduler"]:
        """As a DataParallelScheduler has several."""
        return (self,)

    def add(self, sequence: SequenceState) -> None:
        """A sequence that has output already was parked, and comes back as a preempted one does."""
        self._enqueue(
            sequence, ArrivalOrder(self.slots.arrivals), preempted=len(sequence.token_ids) > sequence.prompt_len
        )
        self.slots.arrivals += 1

    def remove(self, sequence: SequenceState) -> None:
        """For a sequence that is finished or cancelled, wherever it is."""
        self.awaiting_weights.pop(sequence, None)
        allocation = self.waiting.pop(sequence, None)
        if sequence in self.running:
            allocation = self.running.pop(sequence)
            self.caches.release(allocation.cache)
        if allocation and allocation.adapter_slot:
            self.slots.release(sequence.variant.adapter_key)
        if allocation and allocation.steering_slot:
            self._steering_slots.release(allocation.steering_slot - 1)
        self._stalled = False

    def schedule(self, several_steps: bool = False) -> SchedulerOutput:
        """Hands out blocks and slots, and changes no sequence. Call `update` or `launched` before the next step."""
        preemptions = self.preemptions
        in_flight = self._in_flight
        for sequence in [key for key, own in self.running.items() if own.cache.num_computed >= own.reserved_end]:
            if sequence in self.running:
                self._keep_running(sequence)
        # After a preemption there is no room, and whoever entered would be the next to leave.
        admits = self.preemptions == preemptions and not self._stalled
        chunks: dict[SequenceState, Chunk] = {}
        prefills: dict[SequenceState, int] = {}  # with the tokens that are left of each
        budget = self._max_tokens
        self.encoder_task = None
        self.awaiting_weights.clear()
        for sequence, allocation in self.running.items():
            cache = allocation.cache
            token_id = in_flight.get(sequence)
            if token_id is not None:
                if budget and (start := cache.num_computed) < allocation.decodes_end:
                    slot = allocation.adapter_slot if start >= sequence.adapter_start else 0
                    own = ((token_id,), start, cache.block_ids, allocation.rope.offset, slot)
                    chunks[sequence] = tuple.__new__(Chunk, own + allocation.decode_fields)  # faster than Chunk(...)
                    budget -= 1
            elif (left := len(sequence.token_ids) - cache.num_computed) > 1:
                prefills[sequence] = left
            elif budget and left:
                budget -= self._add_chunk(sequence, budget, chunks)
        if prefills and next(iter(prefills.values())) > budget:
            budget -= self._overtake(prefills, budget // 2, admits, chunks)
        for sequence in prefills:
            if budget and sequence not in chunks:
                budget -= self._add_chunk(sequence, budget, chunks)
        if admits:
            budget = self._admit(budget, chunks)
        self.encoder_budget = max(budget, _ENCODER_SHARE * self._max_tokens)
        if len(chunks) < self._draft_budget:
            self._add_drafts(chunks)
        for sequence in [sequence for sequence, chunk in chunks.items() if len(chunk.token_ids) > 1]:
            chunks[sequence] = chunks.pop(sequence)  # to the end
        order = tuple(chunks)
        slots = {chunk.adapter_slot: sequence for sequence, chunk in chunks.items()}
        adapters = {slot: weights for slot, user in slots.items() if slot and (weights := user.variant.weights)}
        copies = self.caches.states.take_copies() if self.caches.states and order else ()
        steps = self._steps_ahead(chunks) if several_steps and not self._draft_budget else 1
        steering = self._new_steering
        self._new_steering = []
        plan = StepPlan(tuple(chunks.values()), adapters, state_copies=copies, steering=steering, steps=steps)
        return SchedulerOutput(order, plan)

    def schedule_among_ranks(self, admission: LoRAAdmission) -> SchedulerOutput:
        """They share the LoRA slots, so another may have freed one."""
        self._admission = admission
        self._stalled = False
        return self.schedule()

    def cached_blocks(self, sequence: SequenceState, cache: SequenceCache) -> int:
        """Of a new sequence's prefix."""
        return self.caches.lookup(cache, sequence.token_ids, _cacheable(sequence)).blocks

    def launched(self, step: SchedulerOutput) -> list[SampleSpec | None]:
        """For a step that runs while the next is scheduled, once the one before it is updated. Returns its samples."""
        samples: list[SampleSpec | None] = []
        number = 0
        for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True):
            if allocation := self.running.get(sequence):  # or else it has just ended
                self._advance(sequence, chunk, 0)
                if chunk.sample:
                    self._in_flight[sequence] = ~number
            samples.append(self._sample_spec(sequence, allocation) if allocation and chunk.sample else chunk.sample)
            number += chunk.sample is not None
        return samples

    def update(self, step: SchedulerOutput, updates: Sequence[SequenceUpdate], launched: bool = False) -> None:
        """Gives the step's sequences their tokens, and removes those that are finished."""
        self._in_flight.clear()
        for sequence, chunk, (token_ids, finished, mask) in zip(step.sequences, step.plan.chunks, updates, strict=True):
            if token_ids and len(sequence.token_ids) == sequence.prompt_len:
                sequence.token_ids = sequence.token_ids.copy()
            sequence.token_ids += token_ids
            sequence.token_mask = mask
            if not launched:
                self._advance(sequence, chunk, max(len(token_ids) - 1, 0))
            if finished and self._draft_budget and sequence.params:
                self._corpus.add(sequence.draft_scope, sequence.token_ids, sequence.prompt_len)
            if finished:
                self.remove(sequence)
                if sequence.params and sequence.params.n > 1:
                    sequence.token_ids = []  # its copy of the prompt would stay until all choices have ended

    def _advance(self, sequence: SequenceState, chunk: Chunk, further: int) -> None:
        """Counts the chunk as computed, and so many accepted drafts or further steps."""
        if chunk.prompt_logprobs:
            sequence.num_scored += len(chunk.prompt_logprobs.token_ids)
        if chunk.pooling_rows:
            sequence.pooling_rows = sequence.pooling_rows[len(chunk.pooling_rows) :]
        cache = self.running[sequence].cache
        end = chunk.context_len + len(chunk.token_ids) - len(chunk.drafts)
        cache.num_computed = end + further
        if further or end % BLOCK_SIZE == 0:  # the last tokens may have been unknown when it was scheduled
            self.caches.publish(cache, sequence.token_ids, end - 1, cache.num_computed)
            self.caches.checkpoint(cache)

    def _sample_spec(self, sequence: SequenceState, allocation: Allocation) -> SampleSpec:
        assert sequence.params
        known: Sequence[int] = range(len(sequence.token_ids))
        if sequence.params.needs_history:
            known = allocation.history
            known.extend(sequence.token_ids[len(known) :])
        return SampleSpec(sequence.params, sequence.seed, known, sequence.prompt_len, sequence.token_mask)

    def _enqueue(self, sequence: SequenceState, ticket: ArrivalOrder, preempted: bool = False) -> None:
        rope, cache = new_cache(sequence, len(sequence.token_ids) + (sequence in self._in_flight))
        # A preempted sequence goes before the others of its priority, and a new one after them.
        if preempted:
            passed = [sequence, *reversed([*takewhile(lambda other: other.priority < sequence.priority, self.waiting)])]
        else:
            passed = [*takewhile(lambda other: other.priority > sequence.priority, reversed(self.waiting))][::-1]
        last = sequence.prompt_len + ((sequence.params and sequence.params.max_tokens) or 0) - 1  # is never computed
        self.waiting[sequence] = Allocation(ticket, rope, cache, preempted, decodes_end=min(last, rope.length))
        for other in passed:
            self.waiting.move_to_end(other, last=not preempted)
        self._stalled = False

    def _preempt(self, sequence: SequenceState) -> None:
        ticket = self.running[sequence].ticket
        self.remove(sequence)
        self._enqueue(sequence, ticket, preempted=True)

    def _keep_running(self, sequence: SequenceState) -> None:
        allocation = self.running[sequence]
        if len(sequence.token_ids) > allocation.rope.length:
            # Keys from two RoPE tables must never meet, so all of them are recomputed.
            return self._preempt(sequence)
        cache = allocation.cache
        length = len(sequence.token_ids) + (sequence in self._in_flight and cache.num_computed < allocation.decodes_end)
        while not self.caches.grow(cache, length, self._max_tokens):
            victim = max(reversed(self.running), key=lambda other: other.priority)  # the newest of those
            self._preempt(victim)
            self.preemptions += 1
            if victim is sequence:
                return
        if length == cache.num_computed + 1:
            allocation.reserved_end = min(len(cache.block_ids[0]) * BLOCK_SIZE, allocation.rope.length)

    def _overtake(
        self, prefills: dict[SequenceState, int], share: int, admits: bool, chunks: dict[SequenceState, Chunk]
    ) -> int:
        """Spends up to `share` on those that are much shorter than the oldest prefill. Returns what it spent."""
        budget = share
        longest = next(iter(prefills.values())) // _OVERTAKES_BY
        if admits:
            budget = self._admit(budget, chunks, longest=min(prefills.values()) // _OVERTAKES_BY)
        for sequence in sorted(prefills, key=prefills.__getitem__):
            if budget and prefills[sequence] <= longest:
                budget -= self._add_chunk(sequence, budget, chunks)
        return share - budget

    def _admit(self, budget: int, chunks: dict[SequenceState, Chunk], longest: int | None = None) -> int:
        """Passes over those that await something or have more than `longest` to compute. Returns the budget left."""
        admission = self._admission or LoRAAdmission(self.slots)
        admitted = []
        passed = None
        for sequence, allocation in self.waiting.items():
            key = sequence.variant.adapter_key
            tokens = sequence.token_ids
            if key and not allocation.adapter_slot and not admission.allows(key, allocation.ticket):
                continue
            if sequence.no_chunking:
                if chunks and not self._fits_whole(sequence, budget, chunks):
                    break
                budget = max(budget, len(tokens))  # alone, it may be longer than a step
            if not budget or len(self.running) >= self._max_sequences:
                break
            if tokens is passed:  # another choice of the same prompt
                continue
            if not self._has_weights(sequence, allocation):
                passed = tokens
                continue
            hit = self.caches.lookup(allocation.cache, tokens, _cacheable(sequence))
            if hit.pending or (longest is not None and len(tokens) - hit.blocks * BLOCK_SIZE > longest):
                passed = tokens
                continue
            if sequence.images and not self._has_features(sequence, allocation, hit.blocks * BLOCK_SIZE):
                passed = tokens
                continue
            room = self._max_tokens if sequence.images else budget  # a span may take more than the budget
            if not self.caches.admit(allocation.cache, tokens, hit, room, sequence.shared_len):
                break
            admitted.append(sequence)
            self.running[sequence] = allocation
            self._give_slots(sequence, allocation)
            self.prefix_hit_tokens += 0 if allocation.preempted else allocation.cache.num_computed
            budget -= self._add_chunk(sequence, budget, chunks)
        else:
            self._stalled = longest is None and passed is None
        for sequence in admitted:
            del self.waiting[sequence]
        return budget

    def _has_weights(self, sequence: SequenceState, allocation: Allocation) -> bool:
        """Tells whether its adapter can run. A deferred one first takes its slot, which bounds how many are built."""
        adapter = sequence.variant.adapter
        if not isinstance(adapter, DeferredAdapter):
            return True
        if not allocation.adapter_slot:
            allocation.adapter_slot = self.slots.hold(adapter)
        if adapter.is_built:
            return True
        self.awaiting_weights[sequence] = adapter
        return False

    def _has_features(self, sequence: SequenceState, allocation: Allocation, start: int) -> bool:
        """Of its images past `start`. The encoder is asked for the first that is missing."""
        assert sequence.images
        for image in sequence.images.images:
            if image.positions[-1] >= start and image.key not in allocation.features:
                if (found := self.encoder_cache.get(image.key)) is None:
                    self.encoder_task = self.encoder_task or EncoderTask(sequence, image, allocation.features)
                    return False
                allocation.features[image.key] = found
        return True

    def _give_slots(self, sequence: SequenceState, allocation: Allocation) -> None:
        if sequence.variant.adapter and not allocation.adapter_slot:
            allocation.adapter_slot = self.slots.hold(sequence.variant.adapter)
        if sequence.steering:
            allocation.steering_slot = self._steering_slots.take() + 1
            self._new_steering.append((allocation.steering_slot, sequence.steering))
        decode = Chunk(
            (),
            0,
            (),
            state_slot=allocation.cache.state.slot,
            sample=SAMPLED_LATER,
            steering_slot=allocation.steering_slot,
            captures=sequence.captures,
            rope_shift=sequence.images.rope_shift if sequence.images else 0,
        )
        allocation.decode_fields = decode[Chunk._fields.index("state_slot") :]

    def _fits_whole(self, sequence: SequenceState, budget: int, chunks: dict[SequenceState, Chunk]) -> bool:
        if self._padded:
            return max(len(other.token_ids) for other in (sequence, *chunks)) * (len(chunks) + 1) <= self._max_tokens
        return len(sequence.token_ids) <= budget

    def _add_chunk(self, sequence: SequenceState, budget: int, chunks: dict[SequenceState, Chunk]) -> int:
        """Of its next tokens, within the budget. Returns their number."""
        allocation = self.running[sequence]
        params = sequence.params
        rows = sequence.pooling_rows
        start = allocation.cache.num_computed
        end = min(len(sequence.token_ids), start + budget, *allocation.cache.state.stops)
        is_adapted = start >= sequence.adapter_start
        end = end if is_adapted else min(end, sequence.adapter_start)
        sample = scoring = images = None
        if sequence.images and start < sequence.images.end:
            # The first prefill of a step always goes on, or many decodes would keep a long span waiting for ever.
            end = sequence.images.chunk_end(start, end, all(len(other.token_ids) == 1 for other in chunks.values()))
            if end == start:
                return 0
            images = sequence.images.of_chunk(start, end, allocation.features)
            if end >= sequence.images.end:
                allocation.features.clear()
        if params and _awaits_prompt_logprobs(sequence) and sequence.num_scored <= end:
            targets = sequence.token_ids[sequence.num_scored : min(end + 1, sequence.prompt_len)]
            scoring = PromptLogprobsSpec(sequence.num_scored - 1 - start, targets, params.prompt_logprobs or 0)
        if params and params.max_tokens != 0 and end == len(sequence.token_ids):
            sample = self._sample_spec(sequence, allocation)
        chunks[sequence] = Chunk(
            sequence.token_ids[start:end],
            start,
            allocation.cache.block_ids,
            allocation.rope.offset,
            allocation.adapter_slot if is_adapted else 0,
            allocation.cache.state.slot,
            sample,
            scoring,
            range(rows.start - start, min(rows.stop, end) - start),
            sequence.token_types,
            (),
            allocation.steering_slot,
            sequence.captures,
            sequence.images.rope_shift if sequence.images else 0,
            images,
        )
        self.caches.publish(allocation.cache, sequence.token_ids, start, end)
        return min(end - start, budget)

    def _steps_ahead(self, chunks: dict[SequenceState, Chunk]) -> int:
        """How many decode steps can run with no decision between them. It reserves their blocks, if they are spare."""
        steps = BLOCK_SIZE if len(chunks) == len(self.running) and self.caches.pool.num_free >= 8 * len(chunks) else 1
        for sequence, chunk in chunks.items():
            known = len(sequence.token_ids)
            if not (sequence.runs_ahead and chunk.sample and len(chunk.token_ids) == 1 and known > sequence.prompt_len):
                return 1
            last = sequence.prompt_len + (chunk.sample.params.max_tokens or 0)
            steps = min(steps, last - known, self.running[sequence].rope.length + 1 - known)
            if self.caches.states:  # a checkpoint may be due at the end of each block
                steps = min(steps, BLOCK_SIZE - chunk.context_len % BLOCK_SIZE)
        wanted = ((self.running[sequence].cache, len(sequence.token_ids) + steps - 1) for sequence in chunks)
        return steps if all(self.caches.reserve(cache, tokens) for cache, tokens in wanted) else 1

    def _add_drafts(self, chunks: dict[SequenceState, Chunk]) -> None:
        """Speculative decoding. Draft tokens use only spare budget, and nobody is preempted for them."""
        room = self._draft_budget - sum(len(chunk.token_ids) for chunk in chunks.values())
        for others, (sequence, chunk) in zip(range(len(chunks), 0, -1), chunks.items(), strict=True):
            if not chunk.sample or chunk.sample.params.processors:  # these may keep state, so they see no draft
                continue
            allocation = self.running[sequence]
            params = chunk.sample.params
            known = sequence.token_ids
            limit = min(sequence.prompt_len + (params.max_tokens or 0) - 1, allocation.rope.length)
            count = min(limit - len(known), -(-room // others))
            earlier = self._corpus.lookup(sequence.draft_scope, known)
            drafts = allocation.proposer.propose(known, count, earlier) if count > 0 else ()
            masks = sequence.draft_masks(drafts) if drafts and sequence.draft_masks else [None] * len(drafts)
            drafts = drafts[: len(masks)]
            if drafts and self.caches.reserve(allocation.cache, len(known) + len(drafts)):
                samples = [
                    chunk.sample._replace(
                        token_ids=[*known, *drafts[:n]] if params.needs_history else range(len(known) + n),
                        token_mask=masks[n - 1],
                    )
                    for n in range(1, len(drafts) + 1)
                ]
                chunks[sequence] = chunk._replace(token_ids=[*chunk.token_ids, *drafts], drafts=samples)
                room -= len(drafts)


def new_cache(sequence: SequenceState, length: int) -> tuple[RopeSlice, SequenceCache]:
    """The RoPE table for so many tokens, and a cache without blocks."""
    rope = next(rope for rope in sequence.variant.ropes if length <= rope.length)
    key = sequence.variant.adapter_key
    start = sequence.adapter_start
    late_salts = {start // BLOCK_SIZE: key + b"%d" % start} if start else {}
    for block, salt in sequence.images.salts.items() if sequence.images else ():
        late_salts[block] = salt + late_salts.get(block, b"")
    return rope, SequenceCache(salt=rope.key + (b"" if start else key) + sequence.cache_salt, late_salts=late_salts)


def _awaits_prompt_logprobs(sequence: SequenceState) -> bool:
    params = sequence.params
    return sequence.num_scored < sequence.prompt_len and params is not None and params.prompt_logprobs is not None


def _cacheable(sequence: SequenceState) -> int:
    """How many tokens may come from the prefix cache, which holds no logits or hidden states."""
    if sequence.captures:
        return 0
    if sequence.pooling_rows:
        return sequence.pooling_rows.start
    return (sequence.num_scored if _awaits_prompt_logprobs(sequence) else len(sequence.token_ids)) - 1
