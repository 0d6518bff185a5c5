"""A draft is what one sequence may add to the step that is being scheduled. It begins with what n-grams propose.

Its worth rests on two things that the engine learns as it runs: how often drafts are right, and what steps cost.
"""

import functools
import math
import statistics
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compile_engine.metadata.plan import Chunk, SampleSpec
from compile_engine.scheduler.batch import Allocation

# N-grams.
_LENGTHS = (4, 2)  # of the n-grams that are indexed, best first
_LONGEST_MATCH = 32
_CORPUS_TOKENS = 2**16
_OUTPUT_TOKENS = 2**12
_Key = tuple[Hashable, ...]

# Acceptance.
_PRIOR_TRIALS = 2
_KEPT_BY_A_TRIAL = 0.99  # so an estimate follows about the last 100 trials
_CONFIDENCE_BINS = 5
_MODEL_PRIOR = 0.75
_MAX_SCOPES = 4096

# Step times.
_SHARPNESS = 3  # of the bend between the two limits
_RECENT_STEPS = 9
_MAX_EQUAL_STEPS = 8
_MIN_KNEE = 0.5
_LEARNING_RATE = 0.1
_MAX_ERROR = 0.25  # in a logarithm of time. Anything larger is other work on the machine
_DAMPING = 0.05  # keeps two steps of nearly equal size from teaching much


class Estimate:
    """An estimate is the chance that a draft of one kind is right, if all drafts before it are."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = 0.0
        self._trials = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + _PRIOR_TRIALS * self._prior) / (self._trials + _PRIOR_TRIALS)

    def add(self, is_hit: bool) -> None:
        self._hits = self._hits * _KEPT_BY_A_TRIAL + is_hit
        self._trials = self._trials * _KEPT_BY_A_TRIAL + 1


class Acceptance:
    """This record holds the estimates of one scope, which is an adapter and a `cache_salt`."""

    def __init__(self) -> None:
        self.of_model = Estimate(_MODEL_PRIOR)  # over all of a model's drafts
        self.trial_budget = 0.0  # the time that may go to drafts which do not seem worth it, in case they now are
        self._by_kind: dict[Hashable, Estimate] = {}

    def of_match(self, length: int) -> Estimate:
        """Returns the estimate for an n-gram draft that goes on with a match of so many tokens."""
        octave = length.bit_length()
        return self._estimate(octave, prior=1 - 2 / (2**octave + 2))

    def of_confidence(self, probability: float, is_greedy: bool) -> Estimate:
        """Returns the estimate for a draft to which the model has given this probability."""
        level = min(int(probability * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
        return self._estimate((level, is_greedy), prior=(level + 2) / (_CONFIDENCE_BINS + 1.5))

    def _estimate(self, kind: Hashable, prior: float) -> Estimate:
        if kind not in self._by_kind:
            self._by_kind[kind] = Estimate(prior)
        return self._by_kind[kind]


def acceptance_by_scope() -> Callable[[Hashable], Acceptance]:
    """Returns a function that gives each scope its own record, and forgets the scopes that were used least lately."""
    return functools.lru_cache(_MAX_SCOPES)(lambda scope: Acceptance())


class _Timing(NamedTuple):
    sequences: int
    rows: int
    seconds: float


class StepCosts:
    """A step takes about the larger of its memory time and its arithmetic, which are equal at `knee` rows.

    The memory time follows the latest steps. The knee is learned from the ratios of consecutive steps, since those do
    not change with the context's length or the machine's load.
    """

    def __init__(self, max_knee: int) -> None:
        self.knee = max(max_knee / 3, 1)
        self._max_knee = max_knee
        self._recent_memory_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._last: _Timing | None = None
        self._num_equal_steps = 0

    @property
    def is_measured(self) -> bool:
        return len(self._recent_memory_s) == _RECENT_STEPS

    @property
    def wants_another_size(self) -> bool:
        """Tells whether the latest steps all had the same rows, and so have taught nothing about the knee."""
        return self._num_equal_steps >= _MAX_EQUAL_STEPS

    def seconds(self, rows: int) -> float:
        """Returns the expected time of a step, which is 0 until one has been observed."""
        return statistics.median_low(self._recent_memory_s or [0]) * self.relative(rows)

    def relative(self, rows: int) -> float:
        """Returns the time of a step over its memory time."""
        return (1 + (rows / self.knee) ** _SHARPNESS) ** (1 / _SHARPNESS)

    def observe(self, sequences: int, rows: int, seconds: float) -> None:
        last = self._last
        self._last = _Timing(sequences, rows, seconds)
        self._num_equal_steps += 1
        if last and last.sequences == sequences and last.rows != rows:
            self._learn_knee(last, self._last)
            self._num_equal_steps = 0
        self._recent_memory_s.append(seconds / self.relative(rows))

    def _learn_knee(self, earlier: _Timing, later: _Timing) -> None:
        """Takes a damped Gauss-Newton step on the logarithms of the knee and of the two steps' ratio."""
        expected_ratio = self.relative(later.rows) / self.relative(earlier.rows)
        error = math.log(later.seconds / earlier.seconds / expected_ratio)
        error = min(max(error, -_MAX_ERROR), _MAX_ERROR)
        slope = self._arithmetic_share(earlier.rows) - self._arithmetic_share(later.rows)
        knee = self.knee * math.exp(_LEARNING_RATE * error * slope / (slope**2 + _DAMPING))
        self.knee = min(max(knee, _MIN_KNEE), self._max_knee)

    def _arithmetic_share(self, rows: int) -> float:
        return 1 - self.relative(rows) ** -_SHARPNESS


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
