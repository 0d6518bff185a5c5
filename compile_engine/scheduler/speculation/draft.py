"""A draft is what one sequence may add to the step that is being scheduled."""

from collections.abc import Sequence

from compile_engine.metadata.plan import Chunk, SampleSpec
from compile_engine.scheduler.batch import Allocation
from compile_engine.scheduler.speculation.acceptance import Acceptance, Proposal


class Draft:
    def __init__(self, allocation: Allocation, chunk: Chunk, max_tokens: int, acceptance: Acceptance) -> None:
        """`chunk` ends with the sequence's last known token, and samples the next."""
        assert chunk.sample
        self.allocation = allocation
        self.sequence = allocation.sequence
        self.chunk = chunk
        self.max_tokens = max_tokens
        self.acceptance = acceptance
        self.from_ngrams = Proposal()
        self.from_model = Proposal(overall=acceptance.of_model)
        self.is_trial = False  # the model's drafts are verified whatever they cost, to learn about both
        self.num_chosen = 0
        self._sample = chunk.sample
        self._masked_ids: Sequence[int] = ()
        self._masks: Sequence[bytes | None] = ()

    @property
    def proposal(self) -> Proposal:
        return self.from_model if self.from_model.token_ids else self.from_ngrams

    def specs(self, draft_ids: Sequence[int]) -> list[SampleSpec]:
        """Returns how to sample after the known tokens, and then after each draft that the grammar allows."""
        known = self.sequence.token_ids
        specs = [self._sample]
        for count, mask in enumerate(self._masks_after(draft_ids), 1):
            token_ids: Sequence[int] = range(len(known) + count)
            if self._sample.params.needs_history:
                token_ids = [*known, *draft_ids[:count]]
            specs.append(self._sample._replace(token_ids=token_ids, token_mask=mask))
        return specs

    def _masks_after(self, draft_ids: Sequence[int]) -> Sequence[bytes | None]:
        if not draft_ids or not self.sequence.draft_masks:
            return [None] * len(draft_ids)
        if self._masked_ids[: len(draft_ids)] != draft_ids:
            self._masked_ids = list(draft_ids)
            self._masks = self.sequence.draft_masks(draft_ids)
        return self._masks[: len(draft_ids)]
