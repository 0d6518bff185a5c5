"""This module makes Ctrl-C or SIGTERM during a start end the compilers at once, and leave no files behind."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

from compile_engine.cache.store import BUILDER_THREAD, Cache

_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_POLL_S = 0.05


class _Terminated(BaseException):
    """This unwinds the stack after a SIGTERM, as KeyboardInterrupt does after a SIGINT."""


@contextmanager
def ending_compilers_on_signal() -> Iterator[None]:
    """Ends the processes that its body has started if a signal comes.

    The signal then has its usual effect.

    A signal for which the program has its own handler is left to that handler.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier_children = set(psutil.Process().children())

    def end_compilers() -> None:
        for child in set(psutil.Process().children()) - earlier_children:
            _terminate_tree(child)

    def handle(number: int, frame: FrameType | None) -> None:
        end_compilers()  # here, since the code that is interrupted waits for them on its way out
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise _Terminated

    for number, default in _DEFAULT_HANDLERS.items():
        if signal.getsignal(number) == default:
            signal.signal(number, handle)
    was_terminated = False
    try:
        yield
    except (_Terminated, KeyboardInterrupt, SystemExit) as error:
        was_terminated = isinstance(error, _Terminated)
        # A thread that builds the kernels starts further compilers, until it notices that one has
        # failed.
        for thread in threading.enumerate():
            while thread.name == BUILDER_THREAD and thread.is_alive():
                end_compilers()
                thread.join(_POLL_S)
        Cache().remove_stale_scratch()  # the ranks' processes could not remove theirs
        raise
    finally:
        for number, default in _DEFAULT_HANDLERS.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, default)
        if was_terminated:
            signal.raise_signal(signal.SIGTERM)


def _terminate_tree(process: psutil.Process) -> None:
    """Terminates the children first: g++ leaves them running, and they could write the files that it removes again."""
    with suppress(psutil.Error):
        process.suspend()  # so that it starts no more children
        try:
            for child in process.children():
                _terminate_tree(child)
            process.terminate()
        finally:
            process.resume()
