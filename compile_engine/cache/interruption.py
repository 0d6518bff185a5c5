"""Ctrl-C or SIGTERM during a start ends the compilers at once, and leaves no files behind."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

from compile_engine.cache.store import BUILDER_THREAD, Cache

_DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class _Terminated(BaseException):
    pass


def _terminate_tree(process: psutil.Process) -> None:
    """Children go first: g++ leaves them running, and they could write again the temporary files that it removes."""
    with suppress(psutil.Error):
        process.suspend()  # so that it starts no more
        try:
            for child in process.children():
                _terminate_tree(child)
            process.terminate()
        finally:
            process.resume()


@contextmanager
def ending_compilers_on_signal() -> Iterator[None]:
    """A signal for which the program has its own handler is left to that. Any other has its usual effect afterwards."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = set(psutil.Process().children())

    def end_compilers() -> None:
        for child in set(psutil.Process().children()) - earlier:
            _terminate_tree(child)

    def handle(number: int, frame: FrameType | None) -> None:
        end_compilers()  # here, since the code that is interrupted waits for them on its way out
        raise KeyboardInterrupt if number == signal.SIGINT else _Terminated

    for number, default in _DEFAULTS.items():
        if signal.getsignal(number) == default:
            signal.signal(number, handle)
    terminated = False
    try:
        yield
    except (_Terminated, KeyboardInterrupt, SystemExit) as error:
        terminated = isinstance(error, _Terminated)
        for thread in threading.enumerate():
            while thread.name == BUILDER_THREAD and thread.is_alive():
                end_compilers()
                thread.join(0.05)
        Cache().remove_stale_scratch()  # of the ranks
        raise
    finally:
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, default)
        if terminated:
            signal.raise_signal(signal.SIGTERM)
