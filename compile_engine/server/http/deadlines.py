"""Closes the connections of clients that send too little or read nothing. uvicorn has no deadline for either.

It reads the state of uvicorn's h11 protocol from outside, so a request pays nothing for it.
"""

import asyncio
import errno
import fcntl
import socket
import struct
import termios
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from compile_engine.server import limits
from compile_engine.server.http.middleware import logger

_CROWDED_S = 1  # in place of the deadlines for a request to begin, while no more connections can be accepted
_WARN_EVERY_S = 60


class Deadlines:
    def __init__(self, connections: Collection[Any]) -> None:
        self._connections = connections
        self._waits: dict[Any, tuple[Any, float]] = {}  # what each connection is waited for, and since when
        self._crowded_at = self._warned_at = -float("inf")

    def enforce(self) -> None:
        """To be called a few times a second."""
        now = time.monotonic()
        waits = {}
        for connection in list(self._connections):
            if found := self._wait_of(connection, crowded=now - self._crowded_at < 2 * _CROWDED_S):
                state, seconds = found
                earlier, since = self._waits.get(connection, (None, now))
                waits[connection] = state, since if earlier == state else now
                if now - waits[connection][1] > seconds:
                    _reset(connection.transport)
        self._waits = waits

    def _wait_of(self, connection: Any, crowded: bool) -> tuple[Any, float] | None:
        """A value that changes when the client gets on, and how long it may stay the same."""
        transport = connection.transport
        cycle = connection.cycle
        if unsent := transport.get_write_buffer_size():
            return (unsent, _queued_in_kernel(transport)), limits.READ_PAUSE_S
        if cycle and not cycle.response_complete:  # the middleware has the body's deadline
            return None
        is_idle = connection.timeout_keep_alive_task is not None  # any byte cancels uvicorn's own timer
        return (cycle, is_idle), _CROWDED_S if crowded else limits.KEEP_ALIVE_S if is_idle else limits.HEADERS_S

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Out of file descriptors, asyncio would log a traceback for each place in the listen backlog, every second."""
        if getattr(context.get("exception"), "errno", None) not in (errno.EMFILE, errno.ENFILE):
            return loop.default_exception_handler(context)
        self._crowded_at = time.monotonic()
        if self._crowded_at - self._warned_at > _WARN_EVERY_S:
            self._warned_at = self._crowded_at
            logger.warning("Out of file descriptors, so idle connections are being closed. Raise `ulimit -n`.")


def _reset(transport: Any) -> None:
    """After a plain close, the kernel would go on holding what the client has not read."""
    with suppress(OSError):
        if transport.get_write_buffer_size():
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


def _queued_in_kernel(transport: Any) -> bytes | None:
    """The kernel's buffer holds megabytes, so a slow reader shows there long before it does in ours."""
    with suppress(OSError, ValueError):
        return fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
    return None
