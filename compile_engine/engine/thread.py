"""The engine's thread drives the step loop. Other threads reach the loop by sending it commands."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from compile_engine.engine.gauges import Gauges, gauges_of
from compile_engine.engine.output_processor import RequestGroup, RequestState
from compile_engine.engine.step_loop import StepLoop
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.engine.streams import Deliver, Event
from compile_engine.engine.watchdog import Watchdog
from compile_engine.errors import CompileEngineError, ErrorInfo, capture_error, unwrap
from compile_engine.executor.worker import Executor
from compile_engine.ops.cpu.chain import limit_worker_threads, release_worker_threads
from compile_engine.runner.threads import thread_count
from compile_engine.scheduler.data_parallel import AnyScheduler

T = TypeVar("T")
CLOSED = "The engine is closed."
FORKED = "The engine was loaded before this process was forked, and its threads are not here. Load one in this process."
OWN_THREAD = "The engine cannot be called from its own thread, as from a back end or a log handler: it would deadlock."
_CALL_FAILED = "A call in the engine's thread failed"
_LINGER_S = 0.005


class _Command(NamedTuple):
    run: Callable[[], Any]
    refuse: Callable[[ErrorInfo], None] = lambda error: None  # is called in its place, once the engine has stopped


class EngineThread:
    """The thread runs all commands that have come, and then a step, for as long as there is work."""

    is_watched = True

    def __init__(
        self, scheduler: AnyScheduler, executor: Executor, *, on_gpu: bool = False, overlaps_steps: bool = False
    ) -> None:
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()  # None stops the thread
        self._running_command: _Command | None = None
        self._stop_reason: str | None = None
        self._process_id = os.getpid()
        self.loop = StepLoop(scheduler, executor, overlaps_steps=overlaps_steps, count_commands=self._commands.qsize)
        self._watchdog = Watchdog(
            self._activity, on_gpu=on_gpu, on_dead=self._abandon, in_lockstep=len(scheduler.ranks) > 1
        )
        self._thread = threading.Thread(target=self._run, name="compile_engine", daemon=True)
        self._thread.start()
        executor.watch(partial(_stop_with, self._commands))

    # These are for other threads.

    @property
    def stopped(self) -> str | None:
        """Returns why the engine will never serve again."""
        if self._stop_reason is None and os.getpid() != self._process_id:
            return FORKED
        return self._stop_reason

    @property
    def unhealthy(self) -> str | None:
        """Returns why the engine cannot serve now."""
        return self.stopped or self._stall_reason()

    @property
    def is_current(self) -> bool:
        """Tells whether the caller is the engine's thread itself."""
        return threading.current_thread() is self._thread

    def check_can_answer(self) -> None:
        if reason := self.unhealthy:
            raise CompileEngineError(reason)
        if self.is_current:
            raise CompileEngineError(OWN_THREAD)

    def add(self, states: Sequence[RequestState], deliver: Deliver, caller_waits: bool = False) -> None:
        """Starts a request. If `caller_waits`, the caller does so in `next_event`."""
        group = RequestGroup(states, deliver, caller_waits)
        self._send(_Command(partial(self.loop.add, group), refuse=deliver))

    def abort(self, states: Sequence[RequestState]) -> None:
        if not self.stopped:  # a generator may be finalized as the interpreter exits
            self._send(_Command(partial(self.loop.abort, states)))

    def next_event(self, events: queue.SimpleQueue[Event]) -> Event:
        """Waits for a request's next event, or raises where none could ever come."""
        if events.empty() and (self.stopped == FORKED or self.is_current):
            self.check_can_answer()
        return events.get()

    def call(self, function: Callable[[AnyScheduler, Executor], T]) -> T:
        """Runs `function` in the engine's thread, between two steps, and returns its result."""
        self.check_can_answer()
        result: queue.SimpleQueue[Any] = queue.SimpleQueue()
        bound = partial(function, self.loop.scheduler, self.loop.executor)
        self._send(_Command(lambda: result.put(capture_error(bound, _CALL_FAILED)), refuse=result.put))
        return unwrap(result.get())

    def call_soon(self, function: Callable[[Executor], None]) -> None:
        """Runs `function` as `call` does, without waiting for it. That is safe in a finalizer."""
        self._send(_Command(partial(capture_error, partial(function, self.loop.executor), _CALL_FAILED)))

    def collective_rpc(self, function: Callable[..., T], *args: Any) -> list[T]:
        return self.call(lambda _, executor: executor.collective_rpc(function, *args))

    def set_profiler(self, profiler: StepProfiler | None) -> None:
        self.call(lambda *_: self.loop.set_profiler(profiler))

    def gauges(self) -> Gauges:
        gauges = gauges_of(self.loop.scheduler)
        return gauges._replace(waiting=gauges.waiting + len(self.loop.outputs.parked))

    def close(self) -> None:
        # No lock here or in _send: a finalizer may call them in the middle of anything. SimpleQueue allows that.
        self._commands.put(None)
        while not self.is_current and self._thread.is_alive():
            if self._stall_reason():
                self._abandon(CLOSED)
                return
            self._thread.join(0.1)

    def _send(self, command: _Command) -> None:
        if self.stopped == FORKED:
            command.refuse(ErrorInfo(FORKED))
            return
        release_worker_threads()
        self._commands.put(command)
        if self.stopped:
            self._refuse_commands()

    def _stall_reason(self) -> str | None:
        stall = self._watchdog.stall
        return stall.reason if stall and stall.work is self._watchdog.work else None

    def _activity(self) -> object:
        """Returns a value that changes while the workers compute. It never raises, even as the engine stops."""
        with contextlib.suppress(OSError):
            return self.loop.executor.activity() or time.clock_gettime_ns(self._cpu_clock)
        return None

    def _abandon(self, reason: str) -> None:
        """Does for the engine's thread, which hangs, what it would do as it stops."""
        self._stop_reason = self._stop_reason or reason
        self.loop.executor.interrupt()
        for group in list(self.loop.outputs.groups):
            group.deliver(ErrorInfo(reason))
        if command := self._running_command:
            command.refuse(ErrorInfo(reason))
        self._refuse_commands()
        self._commands.put(None)

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if command := self._commands.get_nowait():
                    command.refuse(ErrorInfo(self.stopped or CLOSED))

    # The thread uses the loop only through these three, which DebugThread replaces.

    def has_work(self) -> bool:
        return self.loop.has_work

    def run_step(self) -> None:
        self._watchdog.work = object()
        self.loop.step()
        self.loop.resume_waiting()
        self._watchdog.work = None  # while the encoder runs, ranks in other processes are idle
        self.loop.encode_images()

    def run_between_steps(self, function: Callable[[], object]) -> None:
        function()

    # This is the thread itself.

    def _run(self) -> None:
        reason = CLOSED
        try:
            limit_worker_threads(thread_count())
            torch.set_grad_enabled(False)  # for this thread alone
            if self.is_watched:
                self._cpu_clock = _cpu_clock_of_this_thread()
                self._watchdog.start()
            while self._run_commands() and not self._stop_reason:
                self.run_step()
        except BaseException as error:
            reason = ErrorInfo.of(error, "The engine has stopped").message
        self.run_between_steps(partial(self._shut_down, reason))

    def _run_commands(self) -> bool:
        """Runs commands until there are none and there is work. Returns False if the thread is to stop."""
        while not self.has_work() or not self._commands.empty():
            self._watchdog.work = None
            self._running_command = self._next_command()
            self._watchdog.work = object()
            if self._running_command is None:
                return False
            self.run_between_steps(self._running_command.run)
            self._running_command = None
        return True

    def _next_command(self) -> _Command | None:
        """Waits for a command. The worker threads stay for a moment, so that requests in a row need not start them."""
        try:
            return self._commands.get(timeout=_LINGER_S)
        except queue.Empty:
            release_worker_threads()
            return self._commands.get()

    def _shut_down(self, reason: str) -> None:
        self._watchdog.close()
        self.loop.close()
        self._stop_reason = self._stop_reason or reason
        self._running_command = None
        self.loop.fail(dict.fromkeys(self.loop.outputs.groups, ErrorInfo(reason)))
        self._refuse_commands()


def _cpu_clock_of_this_thread() -> int:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.pthread_getcpuclockid(threading.get_ident())
    return time.CLOCK_PROCESS_CPUTIME_ID  # macOS has no clock for another thread


def _stop_with(commands: queue.SimpleQueue[_Command | None], reason: str) -> None:
    def fail() -> None:
        raise CompileEngineError(reason)

    commands.put(_Command(fail))
