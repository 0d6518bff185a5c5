"""This module is the engine's end of a runner: the process that follows an isolated grammar for one request."""

import pickle
import select
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from compile_engine.errors import ErrorInfo, RequestError
from compile_engine.text.matching.limits import COMPILE_LIMITS, TOKEN_BUDGET_S
from compile_engine.text.matching.worker import Position, Runner

_MAX_TOKENS = 16_384  # A lexer only grows, so a runner that has seen more takes no further request.
_DRAFT_PATIENCE_S = 0.01
_OVER_BUDGET = ErrorInfo(
    f"The grammar cannot be enforced: one token's mask is past its budget, which is at most {TOKEN_BUDGET_S} s of CPU "
    f"time and {COMPILE_LIMITS.memory_bytes >> 20} MiB. Make it less ambiguous, or give it fewer alternatives.",
    RequestError,
)


class RunnerClient:
    """A RunnerClient has at most one call open, so that sending never blocks.

    One thread uses it at a time.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._open_call: Callable[..., Any] | None = None
        self._num_tokens = 0
        self._is_slow = False
        # Matchers are known by their numbers.
        self.queued: dict[int, list[int]] = {}  # These tokens are still to be sent.
        self.positions: dict[int, list[Position]] = {}  # There is one for each token that was sent.
        self.dropped: deque[int] = deque()  # These matchers are gone.
        # It is final, since a matcher may have been left halfway.
        self.failure: ErrorInfo | None = None

    @property
    def is_busy(self) -> bool:
        return self._open_call is not None or bool(self.queued)

    @property
    def is_reusable(self) -> bool:
        is_worn = self._is_slow or self._num_tokens > _MAX_TOKENS
        return not (self.is_busy or self.failure or is_worn or self._poller.poll(0))

    def send_queued(self) -> None:
        if self.queued and self._open_call is None:
            self._num_tokens += len(self.queued)
            self._send(Runner.accept, self.queued)
            self.queued = {}

    def wait(self, deadline: float) -> None:
        """Collects positions until all have come, or until this time on the monotonic clock."""
        self.send_queued()
        while self._open_call and self._answers_within(deadline - time.monotonic()):
            # Any other answer has masks for drafts, which came too late.
            has_positions = self._open_call is Runner.accept
            result = self._receive()
            if has_positions and result:
                self.positions |= result
            self.send_queued()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a runner that is not busy, and waits for the result.

        The runner's own budget bounds the wait.
        """
        self._send(method, *arguments)
        result = self._receive()
        if self.failure:
            raise self.failure.exception()
        return result

    def draft_masks(self, number: int, drafts: list[int]) -> list[bytes]:
        """Returns the drafts' masks if they come quickly.

        After a failure, the request fails at its next token.
        """
        if self.is_busy or self._is_slow:
            return []
        self._send(Runner.draft_masks, number, drafts)
        if not self._answers_within(_DRAFT_PATIENCE_S):
            return []
        return self._receive() or []

    def _answers_within(self, seconds: float) -> bool:
        return bool(self.failure or self._poller.poll(1000 * max(seconds, 0)))

    def _send(self, method: Callable[..., Any], *arguments: Any) -> None:
        self._open_call = method
        dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
        for number in dropped:
            self.positions.pop(number, None)
        if self.failure is None:
            message = pickle.dumps((method, arguments, dropped))
            with suppress(OSError):  # `_receive` reports it.
                self._connection.send_bytes(message)  # This is quicker than `send`.

    def _receive(self) -> Any:
        """Returns the open call's result, or None after a failure."""
        result = self.failure
        if result is None:
            try:
                result, self._is_slow = self._connection.recv()
            except (EOFError, OSError):
                result = _OVER_BUDGET
        self._open_call = None
        if isinstance(result, ErrorInfo):
            self.failure = result
            return None
        return result
