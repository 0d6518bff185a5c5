"""The drafter chooses each step's draft tokens, from measured costs and acceptance. It may choose none.

A unit of time is worth the `rate` at which the engine expects to generate tokens. A pass of the draft model, or a row
of the step, is spent only where it is expected to give more tokens than that.
"""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from compile_engine.errors import logger
from compile_engine.metadata.plan import Chunk, ChunkResult
from compile_engine.scheduler.batch import Allocation, SchedulerOutput
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate
from compile_engine.scheduler.speculation.draft import (
    Draft,
    NgramProposer,
    OutputCorpus,
    StepCosts,
    acceptance_by_scope,
)
from compile_engine.scheduler.speculation.draft_caches import SeparateCaches
from compile_engine.scheduler.speculation.draft_model import DraftModel

_TRIAL_DRAFTS = 2
_TRIAL_SHARE = 0.015  # of the time of plain decoding
_MAX_TRIAL_BUDGET = 100
_EXPECTED_OUTPUT_TOKENS = 256  # of a request that allows more


class DraftLimits(NamedTuple):
    step_tokens: int  # drafts fill a step only up to so many tokens
    per_sequence: int


class DraftError(Exception):
    """A draft model has failed in the served model's caches, in the middle of scheduling. The cause is its error."""


class Drafter:
    """Drafts use only free blocks, so nobody is preempted for them."""

    def __init__(
        self,
        caches: CacheCoordinator,
        limits: DraftLimits,
        model: DraftModel | None = None,
        shares_unsalted: bool = True,
    ) -> None:
        """With `shares_unsalted`, requests that have no `cache_salt` draft from each other's outputs."""
        self.limits = limits
        self.model = model
        self.costs = StepCosts(limits.step_tokens)
        self.draft_tokens = 0
        self.accepted_draft_tokens = 0
        self._caches = caches
        self._shares_unsalted = shares_unsalted
        self._corpus = OutputCorpus()
        self._proposers: defaultdict[SequenceState, NgramProposer] = defaultdict(NgramProposer)
        self._acceptance_of = acceptance_by_scope()
        self._have_run: set[SequenceState] = set()  # so their blocks and slots hold what they should
        self._drafts: dict[SequenceState, Draft] = {}  # of the step under way
        self._step_started: float | None = None

    @property
    def _working_model(self) -> DraftModel | None:
        if self.model is None or self.model.has_failed:
            return None
        return self.model

    def add_drafts(self, chunks: dict[SequenceState, Chunk], running: Mapping[SequenceState, Allocation]) -> None:
        """Lengthens some of a step's chunks. Raises DraftError."""
        self._step_started = None
        self._drafts = {}
        if len(chunks) >= self.limits.step_tokens:
            return
        model = self._working_model
        if model:
            chunks.update({sequence: model.caches.with_captures(chunk) for sequence, chunk in chunks.items()})
        num_rows = sum(len(chunk.token_ids) for chunk in chunks.values())
        room = self.limits.step_tokens - num_rows
        for sequence, chunk in chunks.items():
            if draft := self._new_draft(running[sequence], chunk, room):
                self._drafts[sequence] = draft
        drafts = list(self._drafts.values())
        if drafts:
            self._lengthen(chunks, drafts, num_rows)
        if room > 0:  # a step without drafts shows what they cost
            self._step_started = time.perf_counter()

    def _lengthen(self, chunks: dict[SequenceState, Chunk], drafts: Sequence[Draft], num_rows: int) -> None:
        rate = len(chunks) / self.costs.relative(num_rows)
        if model := self._working_model:
            try:
                rate = self._run_model(model, drafts, len(chunks), num_rows)
            except Exception as error:
                if not isinstance(model.caches, SeparateCaches):
                    raise DraftError from error
                model.has_failed = True
                logger.exception("The draft model has failed, so only n-grams draft from now on.")
        self._choose_rows(drafts, num_rows, rate)
        for draft in drafts:
            chunks[draft.sequence] = self._chunk_with_drafts(draft)

    def note_results(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> None:
        """Hands a head the hidden states that a step has captured for it."""
        if model := self._working_model:
            model.caches.note_served_step(step, results)

    def observe(self, step: SchedulerOutput, updates: Sequence[SequenceUpdate]) -> None:
        """Learns from a step that has ended, before its sequences are given their tokens."""
        if self._step_started is None:
            return
        self.costs.observe(len(step.sequences), step.plan.num_tokens, time.perf_counter() - self._step_started)
        self._step_started = None
        if not self._drafts:
            return
        for sequence, chunk, update in zip(step.sequences, step.plan.chunks, updates, strict=True):
            if draft := self._drafts.get(sequence):
                self._have_run.add(sequence)
                draft.from_ngrams.learn_from(update.token_ids)
                draft.from_model.learn_from(update.token_ids)
                self.draft_tokens += len(chunk.drafts)
                self.accepted_draft_tokens += max(len(update.token_ids) - 1, 0)
        self._drafts = {}

    def remember_output(self, sequence: SequenceState) -> None:
        """Lets later sequences draft from a finished one."""
        if sequence.params and (sequence.params.cache_salt or self._shares_unsalted):
            self._corpus.add(_scope(sequence), sequence.token_ids, sequence.prompt_len)

    def release(self, sequence: SequenceState) -> None:
        self._proposers.pop(sequence, None)
        self._drafts.pop(sequence, None)
        self._have_run.discard(sequence)
        if self.model:
            self.model.caches.release(sequence)

    def _new_draft(self, allocation: Allocation, chunk: Chunk, room: int) -> Draft | None:
        """Returns the sequence's draft with what n-grams propose, or None if it can have none."""
        sequence = allocation.sequence
        known = sequence.token_ids
        max_tokens = min(room, self.limits.per_sequence, allocation.decodes_end - len(known))
        # Logits processors may keep state, so they must see no draft.
        if max_tokens <= 0 or not chunk.sample or chunk.sample.params.processors:
            return None
        scope = _scope(sequence)
        match = self._proposers[sequence].propose(known, max_tokens, self._corpus.lookup(scope, known))
        if not match.draft_ids and not self.model:
            return None
        draft = Draft(allocation, chunk, max_tokens, self._acceptance_of(scope))
        for matched, token_id in enumerate(match.draft_ids, match.length):
            draft.from_ngrams.append(token_id, draft.acceptance.of_match(matched))
        return draft

    # Times are in units of the served model's memory time.

    def _run_model(self, model: DraftModel, drafts: Sequence[Draft], num_sequences: int, num_rows: int) -> float:
        """Runs the passes that are worth their time, and returns the rate."""
        drafts = [draft for draft in drafts if self._suits_model(draft)]
        plain_rate = num_sequences / self.costs.relative(num_rows)
        rate = max(plain_rate, self._best_rate(model, drafts, num_sequences, num_rows))
        saving_per_token = 1 / plain_rate - 1 / rate
        going_on = [draft for draft in drafts if self._starts(model, draft, saving_per_token, num_rows)]

        while going_on := self._worth_extending(model, going_on, num_rows, rate):
            going_on = model.extend(going_on)
            num_rows += len(going_on)
        return rate

    def _suits_model(self, draft: Draft) -> bool:
        """Tells whether the sequence is decoding, and has no n-gram match that is likelier to be right."""
        if draft.sequence not in self._have_run or len(draft.chunk.token_ids) > 1:
            return False
        ngram_chances = draft.from_ngrams.chances
        return len(ngram_chances) < 2 or ngram_chances[0] <= draft.acceptance.of_model.chance

    def _pass_time(self, model: DraftModel, num_drafts: int, extra_rows: int = 0) -> float:
        rows = num_drafts * model.caches.pass_shape.rows + extra_rows
        return model.costs.seconds(rows) / self.costs.seconds(1) * self.costs.relative(1)

    def _row_time(self, num_rows: int) -> float:
        return self.costs.relative(num_rows + 1) - self.costs.relative(num_rows)

    def _best_rate(self, model: DraftModel, drafts: Sequence[Draft], num_sequences: int, num_rows: int) -> float:
        """Returns the rate with the best fixed number of the model's drafts, from 1 up."""
        if not drafts:
            return 0
        chances = [draft.acceptance.of_model.chance for draft in drafts]
        pass_time = self._pass_time(model, len(drafts))
        max_depth = min(self.limits.per_sequence, (self.limits.step_tokens - num_rows) // len(drafts))
        shape = model.caches.pass_shape
        if not shape.repeats:
            max_depth = min(max_depth, shape.drafts)
        best_rate = 0.0
        tokens = float(num_sequences)
        for depth in range(1, max_depth + 1):
            tokens += sum(chance**depth for chance in chances)
            num_passes = math.ceil(depth / shape.drafts)
            rate = tokens / (self.costs.relative(num_rows + depth * len(drafts)) + num_passes * pass_time)
            if rate < best_rate:
                break
            best_rate = rate
        return best_rate

    def _starts(self, model: DraftModel, draft: Draft, saving_per_token: float, num_rows: int) -> bool:
        """Weighs what the model has yet to compute, such as a long prompt, against the rest of the output.

        If that does not seem worth it, the sequence's scope saves up for a trial.
        """
        if not model.costs.is_measured:
            draft.is_trial = True
            return True
        tokens_left = min(draft.allocation.decodes_end - len(draft.sequence.token_ids), _EXPECTED_OUTPUT_TOKENS)
        pass_time = self._pass_time(model, 1)
        catching_up = self._pass_time(model, 1, extra_rows=model.caches.num_missing(draft) - 1) - pass_time
        if catching_up < tokens_left * saving_per_token:
            return True

        acceptance = draft.acceptance
        earned = _TRIAL_SHARE * self.costs.relative(num_rows) / num_rows
        acceptance.trial_budget = min(acceptance.trial_budget + earned, _MAX_TRIAL_BUDGET)
        trial_time = catching_up + _TRIAL_DRAFTS * (pass_time + self._row_time(num_rows + 1))
        if trial_time <= acceptance.trial_budget:
            acceptance.trial_budget -= trial_time
            draft.is_trial = True
        return draft.is_trial

    def _worth_extending(self, model: DraftModel, drafts: Sequence[Draft], num_rows: int, rate: float) -> list[Draft]:
        """Returns the drafts for another pass, or none if that is not worth its time."""
        row_price = rate * self._row_time(num_rows)
        gains = {}
        trials = []
        for draft in drafts:
            length = len(draft.from_model.token_ids)
            depths = range(1, min(model.caches.pass_shape.drafts, draft.max_tokens - length) + 1)
            chances = [draft.from_model.chance_of_all * draft.acceptance.of_model.chance**depth for depth in depths]
            gain = sum(max(chance - row_price, 0) for chance in chances)
            if draft.is_trial and length < min(_TRIAL_DRAFTS, draft.max_tokens):
                trials.append(draft)
            elif gain > 0:
                gains[draft] = gain
        is_worth_a_pass = gains and sum(gains.values()) > rate * self._pass_time(model, len(gains))
        if not trials and not is_worth_a_pass:
            return []
        return [*trials, *gains][: self.limits.step_tokens - num_rows]

    def _choose_rows(self, drafts: Sequence[Draft], num_rows: int, rate: float) -> None:
        """Gives rows to the likeliest drafts, for as long as each is worth the time that it adds to the step."""
        offers = []
        for draft in drafts:
            chances = draft.proposal.chances
            if draft.is_trial and draft.proposal is draft.from_model:
                chances = [math.inf if index < _TRIAL_DRAFTS else chance for index, chance in enumerate(chances)]
            offers += [(chance, draft) for chance in chances]
        offers.sort(key=lambda offer: offer[0], reverse=True)
        chosen = []
        for rows, (chance, draft) in zip(range(num_rows, self.limits.step_tokens), offers, strict=False):
            if chance < rate * self._row_time(rows):
                break
            chosen.append(draft)
        if chosen and self.costs.wants_another_size and not chosen[-1].is_trial:
            chosen.pop()
        for draft in chosen:
            draft.num_chosen += 1

    def _chunk_with_drafts(self, draft: Draft) -> Chunk:
        cache = draft.allocation.cache
        chunk = draft.chunk
        if chunk.num_replayed != cache.state.num_replayed:  # the model's own copy has replayed them
            chunk = chunk._replace(num_replayed=cache.state.num_replayed)
        draft_ids = draft.proposal.token_ids[: draft.num_chosen]
        _, *specs = draft.specs(draft_ids)
        if not specs or not self._caches.reserve(cache, len(draft.sequence.token_ids) + len(specs)):
            return chunk
        token_ids = [*chunk.token_ids, *draft_ids[: len(specs)]]
        return chunk._replace(token_ids=token_ids, drafts=specs, num_uncommitted=len(specs))


def _scope(sequence: SequenceState) -> Hashable:
    """Returns whose earlier outputs and acceptance the sequence may use, since both show in its timing."""
    assert sequence.params
    return sequence.params.cache_salt, sequence.variant.adapter_key
