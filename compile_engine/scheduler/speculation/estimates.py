"""A draft's worth rests on two things that the engine learns as it runs: how often drafts are right, and step times."""

import functools
import math
import statistics
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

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
