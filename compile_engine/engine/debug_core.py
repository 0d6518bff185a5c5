"""The core of `debug=True`. pdb stops only in its own thread, so a caller that waits runs the steps itself."""

import math
import queue
import threading
from collections.abc import Callable, Container
from typing import Any, TypeVar

from compile_engine.engine.core import EngineCore
from compile_engine.engine.streams import Event
from compile_engine.errors import CompileEngineError
from compile_engine.executor.worker import Executor
from compile_engine.scheduler.data_parallel import AnyScheduler

T = TypeVar("T")


class DebugCore(EngineCore):
    """The engine's thread still runs commands, and the steps that an event loop waits for."""

    def __init__(self, scheduler: AnyScheduler, executor: Executor, on_gpu: bool = False) -> None:
        self._lock = threading.RLock()
        self._stepping: int | None = None  # the thread
        super().__init__(scheduler, executor, on_gpu)

    def next_event(self, events: queue.SimpleQueue[Event]) -> Event:
        while events.empty() and not self.stopped:
            try:
                self.call(lambda *_: None)  # so that the caller's request has been added
            except CompileEngineError:
                break
            self._step()
        return super().next_event(events)

    def call(self, function: Callable[[AnyScheduler, Executor], T]) -> T:
        if self._stepping == threading.get_ident():  # from a debugger's prompt, in the middle of a step
            return function(self._scheduler, self._executor)
        return super().call(function)

    def _watch(self) -> None:
        """A step may wait at a breakpoint for any time."""

    def _encode(self, budget: float = 0) -> None:
        """Each step does that, for a whole image: a paused encoder could not go on in another thread."""

    def _await_weights(self) -> None:
        """Each step does that, under the lock."""

    def _await_masks(self, in_flight: Container[Any] = ()) -> None:
        """Each step does that, under the lock."""

    def _has_work(self) -> bool:
        with self._lock:
            return any(not group.caller_waits for group in self._outputs.groups)

    def _between_steps(self, run: Callable[[], object]) -> None:
        with self._lock:
            run()

    def _step(self) -> None:
        with self._lock:
            if self._stepping is not None:
                raise CompileEngineError("The engine is stopped in the middle of a step, and cannot begin another.")
            self._stepping = threading.get_ident()
            try:
                if not self.stopped:
                    super()._step()
                    super()._encode(math.inf)
                    super()._await_weights()
                    super()._await_masks()
            finally:
                self._stepping = None
