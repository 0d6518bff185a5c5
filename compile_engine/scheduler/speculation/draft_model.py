"""A draft model proposes tokens for several sequences in a pass."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from itertools import takewhile

from compile_engine.metadata.plan import Chunk, ChunkResult, SampleSpec, StepPlan
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.speculation.draft import Draft, StepCosts
from compile_engine.scheduler.speculation.draft_caches import DraftCaches, Guess


class DraftModel:
    """The model samples with the request's own random numbers, so where two distributions agree the tokens do too."""

    def __init__(
        self,
        run: Callable[[StepPlan], Sequence[ChunkResult]],
        caches: DraftCaches,
        *,
        costs: StepCosts,
        max_tokens: int,
        served_vocab_size: int,
        vocab_size: int | None,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        """`max_tokens` bounds a pass. `vocab_size` is None for a model that has each adapter's own vocabulary."""
        self.caches = caches
        self.costs = costs
        self.close = close  # frees the model
        self.has_failed = False  # then its caches may be half written
        self._run = run
        self._max_tokens = max_tokens
        self._served_vocab_size = served_vocab_size
        self._vocab_size = vocab_size

    def extend(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Runs one pass, and returns the drafts that another pass can make longer still."""
        started = time.perf_counter()
        chunks = self._chunks(drafts)
        if not chunks:
            return []
        in_order = sorted(chunks, key=lambda draft: len(chunks[draft].token_ids) > 1)
        plan = self.caches.plan(in_order, [chunks[draft] for draft in in_order])

        extended = []
        for draft, result in zip(in_order, self._run(plan), strict=True):
            if self._append(draft, self.caches.guesses(draft, result)):
                extended.append(draft)
        self.costs.observe(len(chunks), plan.num_tokens, time.perf_counter() - started)
        return extended if self.caches.pass_shape.repeats else []

    def _append(self, draft: Draft, guesses: Sequence[Guess]) -> bool:
        """Appends the guesses up to the first that is no token of the request's. Tells whether there were any."""
        is_greedy = draft.sequence.params is not None and draft.sequence.params.temperature == 0
        vocab_size = self._vocab_size_of(draft)
        usable = list(takewhile(lambda guess: 0 <= guess.token_id < vocab_size, guesses))
        for token_id, logprob in usable:
            draft.from_model.append(token_id, draft.acceptance.of_confidence(math.exp(logprob), is_greedy))
        return bool(usable)

    def _chunks(self, drafts: Sequence[Draft]) -> dict[Draft, Chunk]:
        chunks = {}
        budget = self._max_tokens
        for draft in drafts:
            draft_ids = draft.from_model.token_ids
            specs = draft.specs(draft_ids)
            if budget <= 0 or len(specs) <= len(draft_ids):  # the grammar ends or changes after the last draft
                continue
            if chunk := self.caches.next_chunk(draft, self._for_this_model(specs[-1], draft), budget):
                chunks[draft] = chunk
                budget -= len(chunk.token_ids)
        return chunks

    def _vocab_size_of(self, draft: Draft) -> int:
        adapter = draft.sequence.variant.adapter
        return (adapter.vocab_size if adapter else 0) or self._served_vocab_size

    def _for_this_model(self, spec: SampleSpec, draft: Draft) -> SampleSpec:
        """Asks for the token's probability, and fits the request's edits of the logits to this model's vocabulary."""
        params = spec.params
        if self._vocab_size is not None:
            if self._vocab_size < self._vocab_size_of(draft):  # a bias or a penalty may name a token that it lacks
                params = SamplingParams(
                    temperature=params.temperature, top_p=params.top_p, top_k=params.top_k, min_p=params.min_p
                )
            if spec.token_mask:
                spec = spec._replace(token_mask=spec.token_mask.ljust(-(-self._vocab_size // 8), b"\0"))
        return spec._replace(params=dataclasses.replace(params, logprobs=0))
