"""An assistant reads the served model's KV blocks and its last hidden state, and so has nothing to catch up on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compile_engine.metadata.plan import Chunk, ChunkResult, ImageTokens, SampleSpec, StepPlan
from compile_engine.scheduler.batch import SchedulerOutput
from compile_engine.scheduler.sequence import SequenceState
from compile_engine.scheduler.speculation.draft import Draft
from compile_engine.scheduler.speculation.draft_caches import DraftCaches, Guess

_STATE_HOOK_POINT = 0  # the assistant's only one


@dataclass(eq=False)
class _States:
    position: int  # of the last token that the served model has computed and kept
    served: np.ndarray  # its hidden state, which predicted the last known token
    own: np.ndarray | None = None  # the assistant's, which predicted its latest draft


class AssistantCaches(DraftCaches):
    """Every pass stands at the last known token's position, and sees the keys of the tokens before that one."""

    def __init__(self, hook_point: int, vocab_size: int, state_size: int) -> None:
        """`hook_point` is the served model's, and `state_size` is that of the assistant's own state."""
        self._hook_point = hook_point
        self._vocab_size = vocab_size
        self._state_size = state_size
        self._states: dict[SequenceState, _States] = {}

    def with_captures(self, chunk: Chunk) -> Chunk:
        if len(chunk.token_ids) > 1:  # a prompt's states would all be copied to the host, for the sake of the last
            return chunk
        return chunk._replace(captures=(*chunk.captures, self._hook_point))

    def note_served_step(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> None:
        for sequence, chunk, result in zip(step.sequences, step.plan.chunks, results, strict=True):
            if len(chunk.captures) > len(sequence.captures) and result.sampled:
                row = len(result.sampled) - 1
                self._states[sequence] = _States(chunk.context_len + row, served=result.activations[-1][row])

    def guesses(self, draft: Draft, result: ChunkResult) -> list[Guess]:
        self._states[draft.sequence].own = result.activations[0][0]
        return super().guesses(draft, result)

    def num_missing(self, draft: Draft) -> int:
        return 1

    def next_chunk(self, draft: Draft, sample: SampleSpec, budget: int) -> Chunk | None:
        known = draft.sequence.token_ids
        states = self._states.get(draft.sequence)
        if states is None or states.position != len(known) - 2:
            return None
        if draft_ids := draft.from_model.token_ids:
            assert states.own is not None
            token_id = draft_ids[-1]
            features = np.pad(states.own, (len(states.served), 0))
        else:
            token_id = known[-1]
            features = np.pad(states.served, (0, self._state_size))
        # A token sees the keys up to its own place, and the last known token has none yet. So the chunk takes the
        # place before that token's, and the next row of the RoPE table.
        return Chunk(
            token_ids=[token_id if token_id < self._vocab_size else 0],  # an adapter may have added it
            context_len=states.position,
            block_ids=draft.allocation.cache.block_ids,
            rotary_offset=draft.allocation.rope.offset + 1,
            sample=sample,
            captures=(_STATE_HOOK_POINT,),
            images=ImageTokens(np.arange(1), [features[None, None]], rope_shifts=(), bidirectional_span=()),
        )

    def plan(self, drafts: Sequence[Draft], chunks: Sequence[Chunk]) -> StepPlan:
        return StepPlan(tuple(chunks))

    def release(self, sequence: SequenceState) -> None:
        self._states.pop(sequence, None)
