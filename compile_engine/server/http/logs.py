"""This module keeps logging from holding up the server.

A handler may block forever, as it does on a pipe that nobody drains.
"""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

logger = logging.getLogger("compile_engine.server")
_MAX_RECORDS = 10_000
_FLUSH_TIMEOUT_S = 2
_QUEUED_LOGGERS = (logger.name, "compile_engine", "uvicorn.error", "asyncio")


class LogQueue(logging.Filter):
    """Until it is closed, this filter hands log records to a thread of its own.

    It takes the records of the event loop and the engine's thread, and drops them if it is full.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: queue.SimpleQueue[logging.LogRecord | None] = queue.SimpleQueue()
        self._num_dropped = 0
        self._num_reported = 0
        self._loggers = [logging.getLogger(name) for name in _QUEUED_LOGGERS]
        self._thread = threading.Thread(target=self._run, name="logs of compile_engine", daemon=True)
        self._thread.start()
        for source in self._loggers:
            source.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if not threading.current_thread().name.startswith("compile_engine"):
            return True
        if self._records.qsize() < _MAX_RECORDS:
            self._records.put(record)
        else:
            self._num_dropped += 1
        return False

    def _run(self) -> None:
        while record := self._records.get():
            logging.getLogger(record.name).handle(record)
            num_unreported = self._num_dropped - self._num_reported
            if num_unreported and self._records.empty():
                self._num_reported += num_unreported
                message = "%d lines were dropped, since the log could not be written as fast."
                logger.warning(message, num_unreported)

    def close(self) -> None:
        for source in self._loggers:
            source.removeFilter(self)
        self._records.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_FLUSH_TIMEOUT_S)


class _StderrHandler(logging.Handler):
    """This handler takes neither its own lock nor that of `sys.stderr`.

    A write that blocked while holding either would keep the process from exiting.
    """

    def handle(self, record: logging.LogRecord) -> bool:
        unwritten = f"{self.format(record)}\n".encode(errors="backslashreplace")
        with suppress(OSError):  # a full disk, or a closed pipe
            while unwritten:
                num_written = os.write(2, unwritten)
                unwritten = unwritten[num_written:]
        return True


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Logs to standard error, unless the program has set up its own logging."""
    with ExitStack() as stack:
        if not logger.hasHandlers():
            handler = _StderrHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            package_logger = logging.getLogger("compile_engine")
            stack.callback(package_logger.setLevel, package_logger.level)
            package_logger.setLevel(package_logger.level or logging.INFO)
            for name in ("compile_engine", "uvicorn", "asyncio"):
                source = logging.getLogger(name)
                if not source.hasHandlers():
                    source.addHandler(handler)
                    stack.callback(source.removeHandler, handler)
        yield
