"""An event loop with two priorities, so that /health does not wait behind the requests of a saturated server.

A new connection takes about six turns of the loop to be answered, and asyncio runs all that is ready in each turn.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

# A task that sets it, and the tasks that it starts, share _SLICE_S of each turn, in their usual order.
LOW_PRIORITY = ContextVar("low_priority", default=False)
_SLICE_S = 0.001


class PriorityLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._deferred: deque[tuple[asyncio.Handle, Context, Callable[..., object], tuple[Any, ...]]] = deque()
        self._has_slice = False
        super().__init__()

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        if context is None or not context.get(LOW_PRIORITY):
            return super().call_soon(callback, *args, context=context)
        handle = asyncio.Handle(callback, args, self, context)
        self._deferred.append((handle, context, callback, args))
        self._schedule_slice()
        return handle

    def _schedule_slice(self) -> None:
        if self._deferred and not self._has_slice:
            self._has_slice = True
            super().call_soon(self._run_slice, context=Context())

    def _run_slice(self) -> None:
        end = time.monotonic() + _SLICE_S
        try:
            while self._deferred and time.monotonic() < end:
                handle, context, callback, args = self._deferred.popleft()
                if not handle.cancelled():
                    context.run(callback, *args)
        finally:
            self._has_slice = False
            self._schedule_slice()
