"""This module calls functions in other processes, whose CPU time and memory the operating system limits.

Jinja's own sandbox keeps a template from Python's internals, but lets it compute without end. These
limits hold whatever the function does, also in native code, and it never holds this process's GIL.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from compile_engine.errors import CompileEngineError

_MAX_IDLE_PROCESSES = 8
_MAX_IDLE_BYTES = 128 << 20  # A process that stays larger than this is not used again.


class Limits(NamedTuple):
    cpu_s: float
    memory_bytes: int  # This is beyond what the process holds when the call begins.
    result_bytes: int  # The result is measured in its pickled form.


class Outcome(NamedTuple):
    """An Outcome is a process's answer to a call."""

    result: bytes  # The result is pickled.
    error: str | None  # This is the first line of what the function raised.
    excess: str | None  # This is the message of a LimitExceededError.
    cpu_s: float
    resident_bytes: int


class LimitExceededError(Exception):
    """A function passed a limit. The message says what it did, as in "takes too long"."""


def start_program(module: str) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Runs a module as a program.

    Its one argument is the descriptor of the connection's far end.
    """
    near_end, far_end = socket.socketpair()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with near_end, far_end:
        try:
            # The child has its own process group, since Ctrl-C is for us to handle. With its own
            # session, Linux would give it as much CPU time as the server, whatever its niceness.
            # It exits when our socket closes.
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                process_group=0,
                env=environment,
            )
        except OSError as error:
            raise CompileEngineError(f"Cannot start a sandbox process: {error.strerror}.") from None
        return child, Connection(near_end.detach())


class _Process:
    def __init__(self) -> None:
        self._child, self._connection = start_program("compile_engine.text.sandbox.worker")

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def call(self, pickled_call: bytes, limits: Limits) -> Outcome:
        try:
            self._connection.send((pickled_call, limits))
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._child.wait()
        if status == -signal.SIGPROF:
            raise LimitExceededError("takes too long")
        # Native code aborts when it gets no memory, and crashes when its stack overflows.
        if status < 0:
            raise LimitExceededError("takes too much memory")
        raise CompileEngineError(f"A sandbox process exited with the status {status}.")

    def close(self) -> None:
        self._connection.close()
        self._child.kill()
        self._child.wait()


_idle: list[_Process] = []  # A list's operations are atomic, so threads need no lock.


def pickled(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Packs a call for `run`. The other process imports the function's module."""
    return pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)


def run(pickled_call: bytes, limits: Limits) -> Outcome:
    """Runs a call in an idle process, or else in a new one, so that it never waits for another call."""
    process = _take_process()
    try:
        outcome = process.call(pickled_call, limits)
        if outcome.excess:
            raise LimitExceededError(outcome.excess)
    except BaseException:
        process.close()
        raise
    if outcome.resident_bytes > _MAX_IDLE_BYTES or len(_idle) >= _MAX_IDLE_PROCESSES:
        process.close()
    else:
        _idle.append(process)
    return outcome


def _take_process() -> _Process:
    with suppress(IndexError):
        while True:
            process = _idle.pop()
            if process.is_alive:
                return process
            process.close()
    return _Process()


@atexit.register
def _close_idle() -> None:
    with suppress(IndexError):
        while True:
            _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)
