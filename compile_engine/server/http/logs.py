"""Logging that cannot hold up the server. A handler may block for ever, as on a pipe that nobody drains."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

logger = logging.getLogger("compile_engine.server")
_MAX_RECORDS = 10_000
_FLUSH_S = 2


class LogQueue(logging.Filter):
    """Until `close`, what the event loop and the engine's thread log is handled in a thread of its own, or dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._records: queue.SimpleQueue[logging.LogRecord | None] = queue.SimpleQueue()
        self._dropped = self._reported = 0
        self._loggers = [logger, *map(logging.getLogger, ("compile_engine", "uvicorn.error", "asyncio"))]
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
            self._dropped += 1
        return False

    def _run(self) -> None:
        while record := self._records.get():
            logging.getLogger(record.name).handle(record)
            if (dropped := self._dropped - self._reported) and self._records.empty():
                self._reported += dropped
                logger.warning("%d lines were dropped, since the log could not be written as fast.", dropped)

    def close(self) -> None:
        for source in self._loggers:
            source.removeFilter(self)
        self._records.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_FLUSH_S)


class _StderrHandler(logging.Handler):
    """Holds no lock, neither its own nor `sys.stderr`'s. A blocked write would then keep the process from exiting."""

    def handle(self, record: logging.LogRecord) -> bool:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        with suppress(OSError):  # a full disk, or a closed pipe
            while line:
                line = line[os.write(2, line) :]
        return True


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Unless the program has set up its own logging."""
    with ExitStack() as stack:
        if not logger.hasHandlers():
            handler = _StderrHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            ours = logging.getLogger("compile_engine")
            stack.callback(ours.setLevel, ours.level)
            ours.setLevel(ours.level or logging.INFO)
            for source in map(logging.getLogger, ("compile_engine", "uvicorn", "asyncio")):
                if not source.hasHandlers():
                    source.addHandler(handler)
                    stack.callback(source.removeHandler, handler)
        yield
