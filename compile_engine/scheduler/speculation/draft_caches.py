"""A draft model keeps its keys, values and states in caches of its own, or else in those of the served model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from compile_engine.metadata.plan import Chunk, ChunkResult, RopeSlice, SampleSpec, StepPlan
from compile_engine.scheduler.batch import SchedulerOutput
from compile_engine.scheduler.cache_coordinator import CacheCoordinator, SequenceCache
from compile_engine.scheduler.lora_slots import LoRASlots
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.scheduler.speculation.draft import Draft


class PassShape(NamedTuple):
    """This is what one sequence usually puts into a pass of the draft model, and gets from it."""

    rows: int = 1
    drafts: int = 1
    repeats: bool = True  # a further pass gives further drafts


class Guess(NamedTuple):
    token_id: int
    logprob: float


class DrafterResources(NamedTuple):
    """These belong to a drafter with weights of its own."""

    caches: CacheCoordinator
    rope: RopeSlice
    vocab_size: int
    max_loras: int
    max_tokens: int  # in a pass


class DraftCaches(ABC):
    """These caches say which tokens a pass of the draft model must compute, and where they go."""

    pass_shape = PassShape()

    @abstractmethod
    def num_missing(self, draft: Draft) -> int:
        """Returns how many known tokens the model must compute before it can draft."""

    @abstractmethod
    def next_chunk(self, draft: Draft, sample: SampleSpec, budget: int) -> Chunk | None:
        """Returns the chunk for the next pass, which the caller must run, or None if there is no room for it.

        The chunk samples nothing if it cannot reach the last token within `budget`.
        """

    @abstractmethod
    def plan(self, drafts: Sequence[Draft], chunks: Sequence[Chunk]) -> StepPlan: ...

    @abstractmethod
    def release(self, sequence: SequenceState) -> None: ...

    def guesses(self, draft: Draft, result: ChunkResult) -> list[Guess]:
        """Returns the drafts that a pass has given."""
        return [Guess(token_id, scored.logprob) for token_id, scored in result.sampled if scored]

    # Only a head needs these two.

    def with_captures(self, chunk: Chunk) -> Chunk:
        """Returns a chunk of the served model that captures what the draft model reads."""
        return chunk

    def note_served_step(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> None:
        return None


class SharedCaches(DraftCaches):
    """A copy of the served model reads its KV blocks, with the request's own adapter, RoPE table and steering.

    What the copy writes there is overwritten by the step that verifies. In a recurrent state it commits none of its own
    tokens. Its first pass replays the tape, which is exact since that holds the served model's inputs.
    """

    def __init__(self, caches: CacheCoordinator) -> None:
        self._caches = caches

    def num_missing(self, draft: Draft) -> int:
        return 1

    def next_chunk(self, draft: Draft, sample: SampleSpec, budget: int) -> Chunk | None:
        cache = draft.allocation.cache
        token_ids = [*draft.chunk.token_ids, *draft.from_model.token_ids]
        if not self._caches.reserve(cache, cache.num_computed + len(token_ids)):
            return None
        chunk = draft.allocation.chunk(token_ids, sample)._replace(captures=())
        cache.state.num_replayed = 0  # this pass replays them
        return _uncommitted(chunk, self._caches)

    def plan(self, drafts: Sequence[Draft], chunks: Sequence[Chunk]) -> StepPlan:
        adapters = {}
        for draft, chunk in zip(drafts, chunks, strict=True):
            if chunk.adapter_slot:
                adapters[chunk.adapter_slot] = draft.sequence.variant.weights
        states = self._caches.states
        # A checkpoint must be copied before its state is replayed.
        return StepPlan(tuple(chunks), adapters, state_copies=states.take_copies() if states else ())

    def release(self, sequence: SequenceState) -> None:
        """The scheduler frees the blocks."""


class SeparateCaches(DraftCaches):
    """A drafter with weights of its own has its own blocks, RoPE table, vocabulary and LoRA slots."""

    def __init__(self, resources: DrafterResources) -> None:
        self._caches = resources.caches
        self._rope = resources.rope
        self._vocab_size = resources.vocab_size
        self._lora_slots = LoRASlots(resources.max_loras)

    def plan(self, drafts: Sequence[Draft], chunks: Sequence[Chunk]) -> StepPlan:
        """Gives each chunk the LoRA that its adapter carries. One that finds no slot runs without, and drafts worse."""
        planned = []
        held = []
        for draft, chunk in zip(drafts, chunks, strict=True):
            lora = draft.sequence.variant.drafter_lora
            if lora and self._lora_slots.can_hold(lora.key):
                chunk = chunk._replace(adapter_slot=self._lora_slots.hold(lora))
                held.append((chunk.adapter_slot, lora))
            planned.append(chunk)
        for _, lora in held:  # no other plan is made until this one has run
            self._lora_slots.release(lora.key)
        return StepPlan(tuple(planned), adapters=dict(held))

    def _chunk(self, cache: SequenceCache, token_ids: Sequence[int], sample: SampleSpec | None) -> Chunk:
        return Chunk(
            # An adapter's added tokens are not in this model's vocabulary.
            token_ids=[token_id if token_id < self._vocab_size else 0 for token_id in token_ids],
            context_len=cache.num_computed,
            block_ids=cache.block_ids,
            rotary_offset=self._rope.offset,
            state_slot=cache.state.slot,
            num_replayed=cache.state.num_replayed if self._caches.states else 0,
            sample=sample,
        )


@dataclass(eq=False)
class _Held:
    cache: SequenceCache
    drafted_ids: list[int] = field(default_factory=list)  # computed after `cache.num_computed`, and not yet confirmed


class OwnCaches(SeparateCaches):
    """Another model has its own blocks and prefix cache. It computes a sequence's tokens only once it is to draft.

    So it costs nothing while the engine is too busy to speculate.
    """

    def __init__(self, resources: DrafterResources) -> None:
        super().__init__(resources)
        self._held: dict[SequenceState, _Held] = {}

    def num_missing(self, draft: Draft) -> int:
        known = draft.sequence.token_ids
        if held := self._held.get(draft.sequence):
            return len(known) - held.cache.num_computed
        return len(known)

    def next_chunk(self, draft: Draft, sample: SampleSpec, budget: int) -> Chunk | None:
        known = draft.sequence.token_ids
        draft_ids = draft.from_model.token_ids
        if len(known) + len(draft_ids) > self._rope.length:
            return None
        held = self._held.get(draft.sequence) or self._admit(draft, budget)
        if held is None:
            return None
        if not draft_ids:
            return self._known_tokens(held, known, sample, budget)
        if not self._caches.reserve(held.cache, len(known) + len(draft_ids)):
            return None
        held.drafted_ids = draft_ids.copy()
        return _uncommitted(self._chunk(held.cache, draft_ids, sample), self._caches)

    def release(self, sequence: SequenceState) -> None:
        if held := self._held.pop(sequence, None):
            self._caches.release(held.cache)

    def _admit(self, draft: Draft, budget: int) -> _Held | None:
        known = draft.sequence.token_ids
        salt = draft.allocation.cache.salt  # a hit shows in the timing, as the model's own does
        if lora := draft.sequence.variant.drafter_lora:
            salt += lora.key
        cache = SequenceCache(salt=salt)
        hit = self._caches.lookup(cache, known, len(known) - 1)
        if not self._caches.admit(cache, known, hit, budget, shared_len=0):
            return None
        self._held[draft.sequence] = _Held(cache)
        return self._held[draft.sequence]

    def _known_tokens(self, held: _Held, known: Sequence[int], sample: SampleSpec, budget: int) -> Chunk | None:
        """Keeps those of the last step's drafts that were right, and returns a chunk of the tokens after them."""
        cache = held.cache
        published = cache.num_computed
        pairs = zip(held.drafted_ids, known[cache.num_computed : -1], strict=False)
        num_right = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        held.drafted_ids = []
        cache.num_computed += num_right
        cache.state.num_replayed += num_right

        end = min(len(known), cache.num_computed + budget)
        if not self._caches.grow(cache, end, budget):
            return None
        chunk = self._chunk(cache, known[cache.num_computed : end], sample if end == len(known) else None)
        self._caches.publish(cache, known, published, end)
        cache.num_computed = end
        cache.state.num_replayed = 0
        return chunk


def _uncommitted(chunk: Chunk, caches: CacheCoordinator) -> Chunk:
    """Takes a chunk of all tokens that are not certain, of which earlier passes have computed all but the last.

    Attention has kept their keys and values. A recurrent layer has kept no state, and so scans them all again.
    """
    if caches.states:
        return chunk._replace(num_uncommitted=len(chunk.token_ids))
    return chunk._replace(token_ids=chunk.token_ids[-1:], context_len=chunk.context_len + len(chunk.token_ids) - 1)
