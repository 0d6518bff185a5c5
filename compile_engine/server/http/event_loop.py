"""This module runs uvicorn on an event loop that stays responsive under load.

The loop has two priorities, so that /health does not wait behind a saturated server's requests.
A timer on the loop closes the connections of clients that send too little or read nothing.
uvicorn has no deadline for either, and this is the only module that reads its internal state.
"""

import asyncio
import concurrent.futures
import errno
import fcntl
import socket
import struct
import termios
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

import uvicorn

from compile_engine.server import limits
from compile_engine.server.http.logs import logger

# A task that sets this, and the tasks that it starts, share _SLICE_S of each turn of the loop.
# They keep their usual order.
LOW_PRIORITY = ContextVar("low_priority", default=False)
_SLICE_S = 0.001

_SWEEP_INTERVAL_S = 0.25
# This replaces the deadlines for a request to begin while no more connections can be accepted.
_CROWDED_DEADLINE_S = 1
_WARNING_INTERVAL_S = 60


def run_server(server: uvicorn.Server, listener: socket.socket, stop: concurrent.futures.Future[None]) -> None:
    """Serves in this thread until uvicorn exits. Cancelling `stop` ends the requests under way."""
    with asyncio.Runner(loop_factory=PriorityLoop) as runner:
        runner.run(_serve(server, listener, stop))


async def _serve(server: uvicorn.Server, listener: socket.socket, stop: concurrent.futures.Future[None]) -> None:
    state = server.server_state
    deadlines = _ConnectionDeadlines(state.connections)
    asyncio.get_running_loop().set_exception_handler(deadlines.handle_loop_error)

    serving = asyncio.create_task(server.serve([listener]))
    stopping = asyncio.wrap_future(stop)
    while not serving.done() and not stopping.done():
        await asyncio.wait(
            (serving, stopping),
            timeout=_SWEEP_INTERVAL_S,
            return_when=asyncio.FIRST_COMPLETED,
        )
        deadlines.enforce()
    stopping.cancel()

    # Aborting the connections ends their requests as if the clients had left.
    # uvicorn would cancel the requests instead, and log each as a fault.
    while not serving.done():
        await asyncio.wait([serving], timeout=0.1)
        for connection in list(state.connections):
            connection.transport.abort()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=5)


class PriorityLoop(asyncio.SelectorEventLoop):
    """This loop runs only a short slice of its low-priority callbacks in each turn.

    A new connection takes about six turns to be answered, and in each turn asyncio's own loop
    runs every callback that is ready.
    """

    def __init__(self) -> None:
        self._deferred: deque[tuple[asyncio.Handle, Context, Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_slice_scheduled = False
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
        if self._deferred and not self._is_slice_scheduled:
            self._is_slice_scheduled = True
            super().call_soon(self._run_slice, context=Context())

    def _run_slice(self) -> None:
        slice_end = time.monotonic() + _SLICE_S
        try:
            while self._deferred and time.monotonic() < slice_end:
                handle, context, callback, args = self._deferred.popleft()
                if not handle.cancelled():
                    context.run(callback, *args)
        finally:
            self._is_slice_scheduled = False
            self._schedule_slice()


class _Wait(NamedTuple):
    """A wait is the server's state while it needs a client to send or to read."""

    progress: Any  # a value that changes when the client makes progress
    allowed_s: float  # how long that value may stay the same


class _LastProgress(NamedTuple):
    progress: Any
    seen_at: float


class _ConnectionDeadlines:
    """This class polls the state of uvicorn's h11 connections, so a request pays nothing for it."""

    def __init__(self, connections: Collection[Any]) -> None:
        self._connections = connections
        self._last_progress: dict[Any, _LastProgress] = {}  # by connection
        self._crowded_at = -float("inf")
        self._warned_at = -float("inf")

    def enforce(self) -> None:
        """Closes the connections that are past a deadline. Call it a few times a second."""
        now = time.monotonic()
        is_crowded = now - self._crowded_at < 2 * _CROWDED_DEADLINE_S
        still_waiting = {}
        for connection in list(self._connections):
            wait = _current_wait(connection, is_crowded)
            if wait is None:
                continue
            last = self._last_progress.get(connection)
            if last is None or last.progress != wait.progress:
                last = _LastProgress(wait.progress, seen_at=now)
            still_waiting[connection] = last
            if now - last.seen_at > wait.allowed_s:
                _reset(connection.transport)
        self._last_progress = still_waiting

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Shortens the deadlines when the process is out of file descriptors, and warns once.

        asyncio would log a traceback for each place in the listen backlog, every second.
        """
        error_number = getattr(context.get("exception"), "errno", None)
        if error_number not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
            return
        self._crowded_at = time.monotonic()
        if self._crowded_at - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = self._crowded_at
            logger.warning("Out of file descriptors, so idle connections are being closed. Raise `ulimit -n`.")


def _current_wait(connection: Any, is_crowded: bool) -> _Wait | None:
    transport = connection.transport
    if unsent_bytes := transport.get_write_buffer_size():
        return _Wait((unsent_bytes, _queued_in_kernel(transport)), limits.READ_PAUSE_S)

    cycle = connection.cycle  # uvicorn's record of the latest request and its response
    if cycle and not cycle.response_complete:
        return None  # BodyLimitMiddleware has the body's deadline

    # Any byte from the client cancels uvicorn's keep-alive timer.
    is_idle = connection.timeout_keep_alive_task is not None
    if is_crowded:
        allowed_s = _CROWDED_DEADLINE_S
    elif is_idle:
        allowed_s = limits.KEEP_ALIVE_S
    else:
        allowed_s = limits.HEADERS_S
    return _Wait((cycle, is_idle), allowed_s)


def _reset(transport: Any) -> None:
    """Resets the connection. After a plain close, the kernel would keep the unread bytes."""
    with suppress(OSError):
        if transport.get_write_buffer_size():
            no_linger = struct.pack("ii", 1, 0)
            connection = transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    transport.abort()


def _queued_in_kernel(transport: Any) -> bytes | None:
    """Returns the size of the socket's send queue, as the raw bytes of an int.

    The kernel buffers megabytes, so a slow reader's progress shows there long before it shows in
    the transport's buffer.
    """
    with suppress(OSError, ValueError):
        return fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
    return None
