"""A draft head reads the served model's hidden states, which a step captures for it while the batch is small."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from compile_engine.metadata.plan import Chunk, ChunkResult, ImageTokens, SampleSpec
from compile_engine.scheduler.batch import SchedulerOutput
from compile_engine.scheduler.cache_coordinator import PrefixHit, SequenceCache
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.scheduler.speculation.draft import Draft
from compile_engine.scheduler.speculation.draft_caches import DrafterResources, Guess, SeparateCaches

_MAX_UNREAD_STATES = 2048  # of one sequence, on the host
_STATE_HOOK_POINT = 0  # the head's only one


@dataclass(eq=False)
class _Context:
    """A context is the run of a sequence's tokens for which the head has the served model's states."""

    start: int  # the position of the first state. The head reads it with the token after that
    end: int
    unread: list[np.ndarray] = field(default_factory=list)  # the last states, which the head has yet to compute on
    cache: SequenceCache = field(default_factory=lambda: SequenceCache(salt=b""))
    own_state: np.ndarray | None = None  # that predicted its latest draft

    @property
    def num_unread(self) -> int:
        return self.end - self.start - self.cache.num_computed


class HeadCaches(SeparateCaches):
    """A context begins after a prefix hit, or after a busy time. Seeing less costs the head only some acceptance.

    A head has no prefix cache, since its keys depend on the request's adapter through the states.
    """

    def __init__(self, resources: DrafterResources, hook_points: Sequence[int], state_size: int) -> None:
        """`hook_points` are the served model's, and `state_size` is that of the head's own state."""
        super().__init__(resources)
        self._hook_points = hook_points
        self._state_size = state_size
        self._served_size = 0
        self._contexts: dict[SequenceState, _Context] = {}

    def with_captures(self, chunk: Chunk) -> Chunk:
        return chunk._replace(captures=(*chunk.captures, *self._hook_points))

    def note_served_step(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> None:
        for sequence, chunk, result in zip(step.sequences, step.plan.chunks, results, strict=True):
            if len(chunk.captures) > len(sequence.captures):
                states = np.concatenate(result.activations[len(sequence.captures) :], -1)
                num_wrong = len(chunk.drafts) - max(len(result.sampled) - 1, 0)
                self._keep(sequence, chunk.context_len, states[: len(states) - num_wrong])

    def guesses(self, draft: Draft, result: ChunkResult) -> list[Guess]:
        if result.activations:
            self._contexts[draft.sequence].own_state = result.activations[0][-1:]
        return super().guesses(draft, result)

    def num_missing(self, draft: Draft) -> int:
        context = self._contexts.get(draft.sequence)
        return context.num_unread if context else 1

    def next_chunk(self, draft: Draft, sample: SampleSpec, budget: int) -> Chunk | None:
        context = self._current_context(draft)
        draft_ids = draft.from_model.token_ids
        if context is None:
            return None
        if not draft_ids:
            return self._known_tokens(context, draft.sequence.token_ids, sample, budget)
        length = context.cache.num_computed + len(draft_ids)
        if length > self._rope.length or not self._caches.reserve(context.cache, length):
            return None
        assert context.own_state is not None
        features = np.pad(context.own_state, ((0, 0), (self._served_size, 0)))
        return self._chunk_with_states(context.cache, length - 1, draft_ids[-1:], features, sample)

    def release(self, sequence: SequenceState) -> None:
        if context := self._contexts.pop(sequence, None):
            self._caches.release(context.cache)

    def _current_context(self, draft: Draft) -> _Context | None:
        """Returns the sequence's context, if that has the state which predicted its last token."""
        context = self._contexts.get(draft.sequence)
        if context and context.end == len(draft.sequence.token_ids) - 1:
            return context
        return None

    def _keep(self, sequence: SequenceState, start: int, states: np.ndarray) -> None:
        self._served_size = states.shape[1]
        context = self._contexts.get(sequence)
        end = start + len(states)
        if context is None or context.end != start or end - context.start >= self._rope.length:
            context = self._begin(sequence, end, states)
        else:
            context.unread.append(states)
            context.end = end
        if context.num_unread > _MAX_UNREAD_STATES:
            self._begin(sequence, end, np.concatenate(context.unread))

    def _begin(self, sequence: SequenceState, end: int, states: np.ndarray) -> _Context:
        """Begins a context with the last of these states, which leave it room to grow."""
        self.release(sequence)
        states = states[-min(_MAX_UNREAD_STATES, self._rope.length) // 2 :].copy()
        self._contexts[sequence] = _Context(start=end - len(states), end=end, unread=[states])
        return self._contexts[sequence]

    def _known_tokens(self, context: _Context, known: Sequence[int], sample: SampleSpec, budget: int) -> Chunk | None:
        """Returns a chunk of the unread states. They take the place of the head's guesses, also where it was right."""
        start = context.cache.num_computed
        token_ids = known[context.start + 1 + start :][:budget]
        if not self._make_room(context, len(token_ids), budget):
            return None
        features = self._take_unread(context, len(token_ids))
        last_sample = None if context.num_unread else sample
        return self._chunk_with_states(context.cache, start, token_ids, features, last_sample)

    def _make_room(self, context: _Context, num_rows: int, budget: int) -> bool:
        cache = context.cache
        if cache.block_ids:
            return self._caches.grow(cache, cache.num_computed + num_rows, budget)
        return self._caches.admit(cache, range(num_rows), PrefixHit(blocks=0, kv_blocks=0), budget, shared_len=0)

    def _take_unread(self, context: _Context, count: int) -> np.ndarray:
        """Returns the features of so many unread states, which count as computed from now on."""
        states, rest = np.split(np.concatenate(context.unread), [count])
        context.unread = [rest]
        context.cache.num_computed += count
        return np.pad(states, ((0, 0), (0, self._state_size)))

    def _chunk_with_states(
        self,
        cache: SequenceCache,
        context_len: int,
        token_ids: Sequence[int],
        features: np.ndarray,
        sample: SampleSpec | None,
    ) -> Chunk:
        as_an_image = ImageTokens(np.arange(len(features)), [features[None]], rope_shifts=(), bidirectional_span=())
        captures = (_STATE_HOOK_POINT,) if sample else ()
        chunk = self._chunk(cache, token_ids, sample)
        return chunk._replace(context_len=context_len, captures=captures, images=as_an_image)
