"""This module learns what a model's small steps cost, from their measured times."""

import math
import statistics
from collections import deque
from typing import NamedTuple

_SHARPNESS = 3  # of the bend between the two limits
_RECENT_STEPS = 9
_MAX_EQUAL_STEPS = 8
_MIN_KNEE = 0.5
_LEARNING_RATE = 0.1
_MAX_ERROR = 0.25  # in a logarithm of time. Anything larger is other work on the machine
_DAMPING = 0.05  # keeps two steps of nearly equal size from teaching much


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
        self._memory_s = 0.0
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
        return self._memory_s * self.relative(rows)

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
        self._memory_s = statistics.median_low(self._recent_memory_s)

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
