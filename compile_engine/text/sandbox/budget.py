"""This module limits the CPU time, memory and output of a chat template that runs in a sandbox process."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from compile_engine.errors import RequestError
from compile_engine.text.sandbox import processes
from compile_engine.text.sandbox.processes import LimitExceededError, Limits

# Each limit grows with the size of the chat. The limit on time is for all of a request's
# renderings.
_CPU_S = 2
_CPU_S_PER_BYTE = 10e-6
_CPU_S_PER_MESSAGE = 0.01  # Several real templates are quadratic in the messages.
_MAX_CPU_S = 20
_MEMORY_BYTES = 64 << 20
_MEMORY_BYTES_PER_BYTE = 32
_TEXT_BYTES = 1 << 20
_TEXT_BYTES_PER_BYTE = 16
_MAX_TEXT_BYTES = 32 << 20


class TemplateLimitError(RequestError):
    """A chat template took more time or memory than it may, or rendered more than a prompt can hold."""


def template_refusal(reason: str) -> RequestError:
    """Returns the error for an exception that the template itself raised."""
    return RequestError(f"The chat template refused the messages: {reason}")


class TemplateBudget:
    """A TemplateBudget runs the renderings of one request.

    Once one has passed a limit, it runs no more.
    """

    def __init__(self) -> None:
        self._spent_s = 0.0
        self._allowed_s = 0.0
        self._excess: str | None = None

    def run(self, function: Callable[..., Any], *arguments: Any, num_messages: int = 0) -> Any:
        """Calls the function in a sandbox process, and returns its result."""
        call = processes.pickled(function, *arguments)
        call_bytes = len(call)
        needed_s = _CPU_S + _CPU_S_PER_BYTE * call_bytes + _CPU_S_PER_MESSAGE * num_messages
        self._allowed_s = max(self._allowed_s, min(needed_s, _MAX_CPU_S))
        if self._excess or self._spent_s >= self._allowed_s:
            self.refuse(self._excess or "takes too long")
        limits = Limits(
            cpu_s=self._allowed_s - self._spent_s,
            memory_bytes=_MEMORY_BYTES + _MEMORY_BYTES_PER_BYTE * call_bytes,
            result_bytes=min(_TEXT_BYTES + _TEXT_BYTES_PER_BYTE * call_bytes, _MAX_TEXT_BYTES),
        )
        try:
            outcome = processes.run(call, limits)
        except LimitExceededError as error:
            self.refuse(
                f"{error}. For this request it may take {self._allowed_s:.1f} s of CPU time and "
                f"{limits.memory_bytes >> 20} MiB of memory, and write {limits.result_bytes >> 20} MiB"
            )
        self._spent_s += outcome.cpu_s
        if outcome.error is not None:
            raise template_refusal(outcome.error)
        return pickle.loads(outcome.result)

    def refuse(self, excess: str) -> NoReturn:
        """Raises TemplateLimitError.

        `excess` says what the template did, as in "takes too long".
        """
        self._excess = excess
        raise TemplateLimitError(f"The chat template {excess}.") from None
