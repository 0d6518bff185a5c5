"""This is the program of a sandbox process. It runs one call at a time, each within its limits."""

import pickle
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import psutil

from compile_engine.errors import first_line
from compile_engine.text.sandbox.processes import Limits, Outcome

_MAX_ERROR_CHARS = 500


def obey_limits() -> None:
    """Resets inherited settings, so that SIGPROF kills this process and no crash leaves a core file."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def within(limits: Limits) -> Iterator[None]:
    """Holds this whole process to the limits on CPU time and memory."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    max_bytes = psutil.Process().memory_info().vms + limits.memory_bytes
    if soft_limit != resource.RLIM_INFINITY:
        max_bytes = min(max_bytes, soft_limit)
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, hard_limit))
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)  # SIGPROF kills the process.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))


def _run_call(pickled_call: bytes, limits: Limits) -> Outcome:
    # Unpickling comes first, so that the function's imports do not count against its limits.
    function, arguments = pickle.loads(pickled_call)
    result = b""
    error = None
    excess = None
    started = time.process_time()
    try:
        with within(limits):
            try:
                result = pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
            except MemoryError:
                raise
            except BaseException as raised:  # A panic in Rust is not an Exception.
                error = first_line(raised)[:_MAX_ERROR_CHARS]
    except MemoryError:
        excess = "takes too much memory"
    if len(result) > limits.result_bytes:
        result = b""
        excess = "writes too much text"
    return Outcome(
        result=result,
        error=error,
        excess=excess,
        cpu_s=time.process_time() - started,
        resident_bytes=psutil.Process().memory_info().rss,
    )


def main() -> None:
    obey_limits()
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while True:
            pickled_call, limits = connection.recv()
            connection.send(_run_call(pickled_call, limits))


if __name__ == "__main__":
    main()
