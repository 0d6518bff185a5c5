"""The vision encoder runs between the engine's steps, for as long as the scheduler's budget allows.

The encoder is the model's own Python code. It runs in a greenlet, which pauses between two matmuls and needs no thread.
"""

from typing import Any

from compile_engine.scheduler.encoder_inputs import EncoderTask
from compile_engine.scheduler.images import EncoderCache


class EncoderLoop:
    """The loop works on one image at a time, in the engine's thread."""

    def __init__(self, cache: EncoderCache) -> None:
        self._cache = cache
        self._tokens_left = 0.0
        self._greenlet: Any = None
        self.task: EncoderTask | None = None
        self.encoded = 0  # images so far

    def start(self, task: EncoderTask) -> None:
        from greenlet import greenlet

        self.task = task
        self._greenlet = greenlet(lambda: task.image.encode(self._meter))

    def run(self, budget: float) -> None:
        """Works for the time of `budget` tokens. If the encoder raises, its task stays until `cancel`."""
        assert self.task
        self._tokens_left = budget
        features = self._greenlet.switch()
        if self._greenlet.dead:
            self.task.features[self.task.image.key] = features
            self._cache.put(self.task.image.key, features)
            self.task = None
            self._greenlet = None
            self.encoded += 1

    def cancel(self) -> None:
        if self._greenlet:  # it has started and not ended
            self._greenlet.throw()
        self.task = None
        self._greenlet = None

    def _meter(self, tokens: float) -> None:
        if self._tokens_left <= 0:
            self._greenlet.parent.switch()
        self._tokens_left -= tokens
