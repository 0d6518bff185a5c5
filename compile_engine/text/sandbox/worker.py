"""The program of a sandbox process: it runs one call at a time, each within its limits."""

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
    """Undoes what this process may have inherited, so that SIGPROF kills it, and no crash leaves a core file."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def within(limits: Limits) -> Iterator[None]:
    """Holds this whole process to the limits on CPU time and memory."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    most = psutil.Process().memory_info().vms + limits.memory_bytes
    if before[0] != resource.RLIM_INFINITY:
        most = min(most, before[0])
    resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)  # SIGPROF kills the process
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _outcome(pickled_call: bytes, limits: Limits) -> Outcome:
    function, arguments = pickle.loads(pickled_call)  # so its imports do not count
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
            except BaseException as raised:  # a panic in Rust is no Exception
                error = first_line(raised)[:_MAX_ERROR_CHARS]
    except MemoryError:
        excess = "takes too much memory"
    if len(result) > limits.result_bytes:
        result = b""
        excess = "writes too much text"
    return Outcome(result, error, excess, time.process_time() - started, psutil.Process().memory_info().rss)


def main() -> None:
    obey_limits()
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while True:
            pickled_call, limits = connection.recv()
            connection.send(_outcome(pickled_call, limits))


if __name__ == "__main__":
    main()
