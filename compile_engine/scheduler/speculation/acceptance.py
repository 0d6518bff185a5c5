"""This module learns how often drafts are right, for each adapter and `cache_salt` by itself."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

_PRIOR_TRIALS = 2
_KEPT_BY_A_TRIAL = 0.99  # so an estimate follows about the last 100 trials
_CONFIDENCE_BINS = 5
_MODEL_PRIOR = 0.75
_MAX_SCOPES = 4096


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
    """This record holds the estimates of one scope."""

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
