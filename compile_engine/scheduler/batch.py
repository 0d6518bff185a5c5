"""A batch collects one step's chunks. Each is cut from an allocation, which is all that a sequence has been given."""

import hashlib
import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compile_engine.metadata.plan import (
    BLOCK_SIZE,
    SAMPLED_LATER,
    Chunk,
    ImageTokens,
    PromptLogprobsSpec,
    RopeSlice,
    SampleSpec,
    Steering,
    StepPlan,
)
from compile_engine.scheduler.cache_coordinator import CacheCoordinator, PrefixHit, SequenceCache
from compile_engine.scheduler.encoder_inputs import EncoderInputs
from compile_engine.scheduler.lora_slots import ArrivalOrder
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate

_allocation_ids = itertools.count(1)
_NO_ROWS = range(0)


class SchedulerOutput(NamedTuple):
    sequences: tuple[SequenceState, ...]  # one for each chunk of the plan
    plan: StepPlan


@dataclass(eq=False, kw_only=True)
class Allocation:
    """An allocation is what the scheduler has given a sequence. A preempted sequence starts again with a new one."""

    sequence: SequenceState
    priority: int
    arrival: ArrivalOrder
    preempted: bool
    rope: RopeSlice
    cache: SequenceCache
    needs_slots: bool  # for an adapter, or for steering
    adapter_slot: int = 0
    steering_slot: int = 0
    reserved_end: int = 0  # a decode below this position needs no new block
    decodes_end: int = 0  # a decode below this position may run before its token is known
    id: int = field(default_factory=_allocation_ids.__next__)
    history: "array[int]" = field(default_factory=lambda: array("q"))  # its tokens, in a form that uploads quickly

    @classmethod
    def of(
        cls, sequence: SequenceState, arrival: ArrivalOrder, preempted: bool = False, has_token_in_flight: bool = False
    ) -> "Allocation":
        """Returns an allocation that has its RoPE table, and no blocks or slots yet."""
        params = sequence.params
        length = len(sequence.token_ids) + has_token_in_flight
        rope = next(rope for rope in sequence.variant.ropes if length <= rope.length)
        max_tokens = (params.max_tokens or 0) if params else 0
        last_position = sequence.prompt_len + max_tokens - 1  # that token is sampled, and never computed
        return cls(
            sequence=sequence,
            priority=params.priority if params else 0,
            arrival=arrival,
            preempted=preempted,
            rope=rope,
            cache=_salted_cache(sequence, rope),
            needs_slots=bool(sequence.variant.adapter or sequence.steering),
            decodes_end=min(last_position, rope.length),
        )

    @property
    def num_uncomputed(self) -> int:
        return len(self.sequence.token_ids) - self.cache.num_computed

    def find_prefix(self, caches: CacheCoordinator) -> PrefixHit:
        """Finds the cached prefix. It ends before the first token whose logits or hidden states are wanted."""
        sequence = self.sequence
        if sequence.captures:
            num_cacheable = 0
        elif sequence.pooling_rows:
            num_cacheable = sequence.pooling_rows.start
        elif _awaits_prompt_logprobs(sequence):
            num_cacheable = sequence.num_scored - 1
        else:
            num_cacheable = len(sequence.token_ids) - 1
        return caches.lookup(self.cache, sequence.token_ids, num_cacheable)

    def grow(self, caches: CacheCoordinator, step_tokens: int, has_token_in_flight: bool) -> bool:
        """Takes the blocks that the next step needs, or returns False if too few are free."""
        cache = self.cache
        length = len(self.sequence.token_ids)
        if has_token_in_flight and cache.num_computed < self.decodes_end:
            length += 1
        if not caches.grow(cache, length, step_tokens):
            return False
        if length == cache.num_computed + 1:
            self.reserved_end = min(len(cache.block_ids[0]) * BLOCK_SIZE, self.rope.length)
        return True

    def chunk_end(self, budget: int) -> int:
        """Returns where the next chunk ends: at the budget, a state checkpoint or an activated LoRA's start."""
        start = self.cache.num_computed
        end = min(len(self.sequence.token_ids), start + budget, *self.cache.state.stops)
        if self.cache.state.num_replayed:  # micro-batches may cut a longer chunk, and each part would replay
            return start + 1
        if start < self.sequence.adapter_start:
            return min(end, self.sequence.adapter_start)
        return end

    def chunk_of_known_tokens(self, end: int, images: ImageTokens | None) -> Chunk:
        """Returns the chunk of the known tokens that are not yet computed, up to `end`."""
        sequence = self.sequence
        params = sequence.params
        start = self.cache.num_computed
        sample = None
        if params and params.max_tokens != 0 and end == len(sequence.token_ids):
            sample = self.sample_spec()
        prompt_logprobs = None
        if params and _awaits_prompt_logprobs(sequence) and sequence.num_scored <= end:
            prompt_logprobs = PromptLogprobsSpec(
                first_row=sequence.num_scored - 1 - start,
                token_ids=sequence.token_ids[sequence.num_scored : min(end + 1, sequence.prompt_len)],
                num_top=params.prompt_logprobs or 0,
            )
        pooling_rows = _NO_ROWS
        if wanted := sequence.pooling_rows:
            pooling_rows = range(wanted.start - start, min(wanted.stop, end) - start)
        return self.chunk(sequence.token_ids[start:end], sample, prompt_logprobs, pooling_rows, images)

    def chunk(
        self,
        token_ids: Sequence[int],
        sample: SampleSpec | None,
        prompt_logprobs: PromptLogprobsSpec | None = None,
        pooling_rows: range = _NO_ROWS,
        images: ImageTokens | None = None,
    ) -> Chunk:
        """Returns a chunk that follows the computed tokens. Every chunk of a real sequence is made here."""
        sequence = self.sequence
        cache = self.cache
        return Chunk(
            token_ids=token_ids,
            context_len=cache.num_computed,
            block_ids=cache.block_ids,
            rotary_offset=self.rope.offset,
            adapter_slot=self.adapter_slot if cache.num_computed >= sequence.adapter_start else 0,
            state_slot=cache.state.slot,
            num_replayed=cache.state.num_replayed,
            sample=sample,
            prompt_logprobs=prompt_logprobs,
            pooling_rows=pooling_rows,
            token_types=sequence.token_types,
            steering_slot=self.steering_slot,
            captures=sequence.captures,
            rope_shift=sequence.images.rope_shift if sequence.images else 0,
            images=images,
            allocation_id=self.id,
        )

    def sample_spec(self) -> SampleSpec:
        """Returns the spec for the token that follows those known now."""
        sequence = self.sequence
        assert sequence.params
        token_ids: Sequence[int] = range(len(sequence.token_ids))
        if sequence.params.needs_history:
            self.history.extend(sequence.token_ids[len(self.history) :])
            token_ids = self.history
        return SampleSpec(
            params=sequence.params,
            seed=sequence.seed,
            token_ids=token_ids,
            prompt_len=sequence.prompt_len,
            token_mask=sequence.token_mask,
        )

    def count_computed(self, chunk: Chunk, caches: CacheCoordinator, accepted_drafts: int = 0) -> None:
        sequence = self.sequence
        if chunk.prompt_logprobs:
            sequence.num_scored += len(chunk.prompt_logprobs.token_ids)
        if chunk.pooling_rows:
            sequence.pooling_rows = sequence.pooling_rows[len(chunk.pooling_rows) :]
        end = chunk.context_len + len(chunk.token_ids) - len(chunk.drafts)
        self.cache.num_computed = end + accepted_drafts
        if caches.states:
            self.cache.state.num_replayed = accepted_drafts
        if accepted_drafts or end % BLOCK_SIZE == 0:  # the last tokens may have been unknown when it was scheduled
            caches.publish(self.cache, sequence.token_ids, end - 1, self.cache.num_computed)
            caches.checkpoint(self.cache)


def record_update(sequence: SequenceState, update: SequenceUpdate) -> None:
    """Gives a sequence the tokens and the grammar's mask that a step came to."""
    if update.token_ids and len(sequence.token_ids) == sequence.prompt_len:
        sequence.token_ids = sequence.token_ids.copy()  # the prompt's other choices share the list
    sequence.token_ids += update.token_ids
    sequence.token_mask = update.token_mask


def _awaits_prompt_logprobs(sequence: SequenceState) -> bool:
    params = sequence.params
    return params is not None and params.prompt_logprobs is not None and sequence.num_scored < sequence.prompt_len


def _salted_cache(sequence: SequenceState, rope: RopeSlice) -> SequenceCache:
    """Returns an empty cache, whose block hashes will hold all that the sequence's keys depend on besides tokens."""
    salt = rope.key
    late_salts = {}
    if adapter := sequence.variant.adapter:
        if sequence.adapter_start:  # the blocks before it are the base model's, and can be shared with it
            late_salts[sequence.adapter_start // BLOCK_SIZE] = adapter.key + b"%d" % sequence.adapter_start
        else:
            salt += adapter.key
    if sequence.params and sequence.params.cache_salt:
        salt += b"salt" + hashlib.sha256(sequence.params.cache_salt.encode(errors="surrogatepass")).digest()
    if sequence.steering:
        salt += b"steering" + sequence.steering.key
    if sequence.images:
        for block, image_salt in sequence.images.salts.items():
            late_salts[block] = image_salt + late_salts.get(block, b"")
    return SequenceCache(salt=salt, late_salts=late_salts)


class Batch:
    """A batch is the chunks that the scheduler has chosen for a step so far, and the tokens that it may still add."""

    def __init__(self, max_tokens: int, caches: CacheCoordinator, encoder_inputs: EncoderInputs) -> None:
        self.chunks: dict[SequenceState, Chunk] = {}
        self.budget = max_tokens
        self._max_tokens = max_tokens
        self._caches = caches
        self._encoder_inputs = encoder_inputs

    def add_decodes(
        self, running: Mapping[SequenceState, Allocation], in_flight: Mapping[SequenceState, int]
    ) -> list[Allocation]:
        """Adds the sequences that have one token to compute, and returns those that have more.

        `in_flight` has what stands for each token that is still being sampled.
        """
        prefills = []
        for sequence, allocation in running.items():
            if sequence in in_flight:
                if self.budget and allocation.cache.num_computed < allocation.decodes_end:
                    self.chunks[sequence] = allocation.chunk((in_flight[sequence],), SAMPLED_LATER)
                    self.budget -= 1
            elif (num_uncomputed := allocation.num_uncomputed) > 1:
                prefills.append(allocation)
            elif self.budget and num_uncomputed:
                self.add(allocation)
        return prefills

    def add(self, allocation: Allocation) -> None:
        """Adds a chunk of the sequence's next tokens, within the budget."""
        sequence = allocation.sequence
        start = allocation.cache.num_computed
        end = allocation.chunk_end(self.budget)
        images = None
        if sequence.images and start < sequence.images.end:
            # The first prefill of a step always goes on, or many decodes would keep a long span waiting for ever.
            is_first_prefill = all(len(chunk.token_ids) == 1 for chunk in self.chunks.values())
            end = sequence.images.chunk_end(start, end, may_grow=is_first_prefill)
            if end == start:
                return
            images = self._encoder_inputs.take_features(sequence, start, end)
        self.chunks[sequence] = allocation.chunk_of_known_tokens(end, images)
        self._caches.publish(allocation.cache, sequence.token_ids, start, end)
        self.budget = max(self.budget - (end - start), 0)

    def reserve_whole(self, sequence: SequenceState, padded: bool) -> bool:
        """Raises the budget to fit a sequence that cannot be chunked, or returns False. Alone, any length fits."""
        length = len(sequence.token_ids)
        if not self.chunks:
            fits = True
        elif padded:
            longest = max(length, *(len(other.token_ids) for other in self.chunks))
            fits = longest * (len(self.chunks) + 1) <= self._max_tokens
        else:
            fits = length <= self.budget
        if fits:
            self.budget = max(self.budget, length)
        return fits

    def finish(self, new_steering: Sequence[tuple[int, Steering]]) -> SchedulerOutput:
        """Returns the step, with its decodes first."""
        chunks = self.chunks
        for sequence in [sequence for sequence, chunk in chunks.items() if len(chunk.token_ids) > 1]:
            chunks[sequence] = chunks.pop(sequence)
        user_by_slot = {chunk.adapter_slot: sequence for sequence, chunk in chunks.items() if chunk.adapter_slot}
        states = self._caches.states
        plan = StepPlan(
            chunks=tuple(chunks.values()),
            adapters={slot: sequence.variant.weights for slot, sequence in user_by_slot.items()},
            state_copies=states.take_copies() if states and chunks else (),
            steering=new_steering,
        )
        return SchedulerOutput(tuple(chunks), plan)
