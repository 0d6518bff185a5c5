"""A draft is what one sequence may add to the step that is being scheduled. It begins with what n-grams propose."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compile_engine.metadata.plan import Chunk, SampleSpec
from compile_engine.scheduler.batch import Allocation
from compile_engine.scheduler.speculation.estimates import Acceptance, Estimate

_LENGTHS = (4, 2)  # of the n-grams that are indexed, best first
_LONGEST_MATCH = 32
_CORPUS_TOKENS = 2**16
_OUTPUT_TOKENS = 2**12
_Key = tuple[Hashable, ...]


@dataclass
class Proposal:
    """A proposal is a chain of draft tokens from one source."""

    overall: Estimate | None = None  # this learns from every draft, besides the draft's own estimate
    token_ids: list[int] = field(default_factory=list)
    estimates: list[Estimate] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each draft is right, and all before it

    @property
    def chance_of_all(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def append(self, token_id: int, estimate: Estimate) -> None:
        self.chances.append(self.chance_of_all * estimate.chance)
        self.token_ids.append(token_id)
        self.estimates.append(estimate)

    def learn_from(self, sampled_ids: Sequence[int]) -> None:
        """Compares the drafts with a step's tokens. That also judges a draft for which the step had no row."""
        for draft_id, sampled_id, estimate in zip(self.token_ids, sampled_ids, self.estimates, strict=False):
            is_hit = draft_id == sampled_id
            estimate.add(is_hit)
            if self.overall:
                self.overall.add(is_hit)
            if not is_hit:
                return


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


class Occurrence(NamedTuple):
    token_ids: Sequence[int]
    start: int  # of what followed the n-gram

    def matched(self, sequence: Sequence[int]) -> int:
        """Returns how many of the tokens before `start` are also the last of `sequence`."""
        count = 0
        most = min(self.start, len(sequence), _LONGEST_MATCH)
        while count < most and self.token_ids[self.start - 1 - count] == sequence[-1 - count]:
            count += 1
        return count


class Match(NamedTuple):
    length: int  # of the sequence's end that has occurred before
    draft_ids: Sequence[int]  # what followed it there


class OutputCorpus:
    """A corpus has the latest outputs. Right drafts show in a request's timing, so each sees only its own scope."""

    def __init__(self) -> None:
        self._latest: dict[_Key, Occurrence] = {}
        self._outputs: deque[tuple[Hashable, Occurrence]] = deque()
        self._tokens = 0

    def add(self, scope: Hashable, token_ids: Sequence[int], prompt_len: int) -> None:
        """The prompt's last tokens are kept for matching, and are never drafted."""
        context = min(prompt_len, _LONGEST_MATCH)
        output = Occurrence(token_ids[prompt_len - context : prompt_len + _OUTPUT_TOKENS], context)
        self._latest.update(_ngrams(scope, output))
        self._outputs.append((scope, output))
        self._tokens += len(output.token_ids)
        while self._tokens > _CORPUS_TOKENS:
            scope, output = self._outputs.popleft()
            self._tokens -= len(output.token_ids)
            for key, _ in _ngrams(scope, output):
                if key in self._latest and self._latest[key].token_ids is output.token_ids:
                    del self._latest[key]

    def lookup(self, scope: Hashable, token_ids: Sequence[int]) -> Occurrence | None:
        return self._latest.get((scope, *token_ids[-_LENGTHS[0] :]))


def _ngrams(scope: Hashable, output: Occurrence) -> Iterator[tuple[_Key, Occurrence]]:
    tokens = output.token_ids
    length = _LENGTHS[0]
    for end in range(max(output.start, length), len(tokens)):
        yield (scope, *tokens[end - length : end]), Occurrence(tokens, end)


@dataclass
class NgramProposer:
    """A proposer drafts what followed its sequence's last n-gram before. The sequence only ever grows."""

    _after: dict[tuple[int, ...], int] = field(default_factory=dict)  # the place after an n-gram's latest occurrence
    _indexed: int = 0

    def propose(self, token_ids: Sequence[int], room: int, earlier: Occurrence | None = None) -> Match:
        """The longer the match, the longer the draft. So a wrong guess is cheap, and a run of right ones soon pays."""
        size = len(token_ids)
        for end in range(self._indexed, size):
            for length in _LENGTHS:
                if end >= length:
                    self._after[tuple(token_ids[end - length : end])] = end
        self._indexed = size
        start = 0
        for length in _LENGTHS:
            start = start or self._after.get(tuple(token_ids[-length:]), 0)
        if not start and not earlier:
            return Match(0, [])
        best = Occurrence(token_ids, start)
        if earlier and earlier.matched(token_ids) > best.matched(token_ids):
            best = earlier
        length = best.matched(token_ids)
        num_drafts = min(max(length - 1, 0), room)
        return Match(length, best.token_ids[best.start : best.start + num_drafts])
