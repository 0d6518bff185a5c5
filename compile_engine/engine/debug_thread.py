"""Under `debug=True`, a caller that waits runs the steps itself, since pdb stops only in its own thread."""

import math
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from compile_engine.engine.streams import Event
from compile_engine.engine.thread import EngineThread
from compile_engine.errors import CompileEngineError
from compile_engine.executor.worker import Executor
from compile_engine.scheduler.data_parallel import AnyScheduler

T = TypeVar("T")


class DebugThread(EngineThread):
    """This thread still runs the commands, and the steps that an event loop waits for. A lock guards the step loop."""

    is_watched = False  # a step may wait at a breakpoint for any time

    def __init__(self, scheduler: AnyScheduler, executor: Executor) -> None:
        self._lock = threading.RLock()
        self._stepping_thread: int | None = None
        super().__init__(scheduler, executor)

    def next_event(self, events: queue.SimpleQueue[Event]) -> Event:
        while events.empty() and not self.stopped:
            try:
                self.call(lambda *_: None)  # so that the caller's request has been added
            except CompileEngineError:
                break
            self.run_step()
        return super().next_event(events)

    def call(self, function: Callable[[AnyScheduler, Executor], T]) -> T:
        if self._stepping_thread == threading.get_ident():  # from a debugger's prompt, in the middle of a step
            return function(self.loop.scheduler, self.loop.executor)
        return super().call(function)

    def has_work(self) -> bool:
        with self._lock:
            return any(not group.caller_waits for group in self.loop.outputs.groups)

    def run_step(self) -> None:
        with self._lock:
            if self._stepping_thread is not None:
                raise CompileEngineError("The engine is stopped in the middle of a step, and cannot begin another.")
            if self.stopped:
                return
            self._stepping_thread = threading.get_ident()
            try:
                self.loop.step(reraises=not self.is_current)
                self.loop.encode_images(math.inf)  # a paused encoder could not go on in another thread
                self.loop.resume_waiting()
            finally:
                self._stepping_thread = None

    def run_between_steps(self, function: Callable[[], object]) -> None:
        with self._lock:
            function()
