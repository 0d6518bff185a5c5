"""The engine's thread and its step loop. It owns the scheduler and the executor; other threads send it commands."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple, TypeVar

from compile_engine.engine.encoder_loop import EncoderLoop
from compile_engine.engine.gauges import Gauges, gauges_of
from compile_engine.engine.output_processor import MASK_POLL_S, OutputProcessor, RequestGroup, RequestState
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.engine.streams import Deliver, Event
from compile_engine.engine.watchdog import Watchdog
from compile_engine.errors import CompileEngineError, ErrorInfo, capture_error, first_line, unwrap
from compile_engine.executor.dummy_steps import decode_step
from compile_engine.executor.worker import Executor, Worker
from compile_engine.metadata.plan import ChunkResult
from compile_engine.ops.cpu.chain import limit_worker_threads, release_worker_threads
from compile_engine.runner.threads import thread_count
from compile_engine.scheduler.data_parallel import AnyScheduler
from compile_engine.scheduler.scheduler import SchedulerOutput

T = TypeVar("T")
CLOSED = "The engine is closed."
FORKED = "The engine was loaded before this process was forked, and its threads are not here. Load one in this process."
OWN_THREAD = "The engine cannot be called from its own thread, as from a back end or a log handler: it would deadlock."
_BUILD_POLL_S = 0.005  # the longest that a command waits while the engine is idle but for building a mix
_CALL_FAILED = "A call in the engine's thread failed"


class _Command(NamedTuple):
    run: Callable[[], Any]
    refuse: Callable[[ErrorInfo], None] = lambda error: None  # in its place, once the engine has stopped


class EngineCore:
    def __init__(self, scheduler: AnyScheduler, executor: Executor, on_gpu: bool = False) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self.encoder = EncoderLoop(scheduler.ranks[0].encoder_cache)
        self._stopped: str | None = None
        self._process = os.getpid()
        self._watchdog = Watchdog(self._activity, on_gpu, self._abandon, patient=len(scheduler.ranks) == 1)
        self._profiler: StepProfiler | None = None
        self._command: _Command | None = None  # the one that is running
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self._outputs = OutputProcessor(self._commands.qsize)
        self._thread = threading.Thread(target=self._run, name="compile_engine", daemon=True)
        self._thread.start()
        executor.watch(partial(_stop_loop, self._commands))

    # For other threads.

    @property
    def stopped(self) -> str | None:
        """Why it will never serve again."""
        return self._stopped or (None if os.getpid() == self._process else FORKED)

    @property
    def unhealthy(self) -> str | None:
        return self.stopped or self._watchdog.stalled

    def check_can_answer(self) -> None:
        if reason := self.unhealthy or (OWN_THREAD if threading.current_thread() is self._thread else None):
            raise CompileEngineError(reason)

    def add(self, states: Sequence[RequestState], deliver: Deliver, caller_waits: bool = False) -> None:
        """If `caller_waits`, it does so in `next_event`."""
        self._send(_Command(partial(self._add, RequestGroup(states, deliver, caller_waits)), deliver))

    def abort(self, states: Sequence[RequestState]) -> None:
        if not self.stopped:  # a generator may be finalized as the interpreter exits
            self._send(_Command(partial(self._abort, states)))

    def next_event(self, events: queue.SimpleQueue[Event]) -> Event:
        if events.empty() and (self.stopped == FORKED or threading.current_thread() is self._thread):
            self.check_can_answer()
        return events.get()

    def call(self, function: Callable[[AnyScheduler, Executor], T]) -> T:
        """Runs `function` in the engine's thread, between two steps."""
        self.check_can_answer()
        result: queue.SimpleQueue[Any] = queue.SimpleQueue()
        bound = partial(function, self._scheduler, self._executor)
        self._send(_Command(lambda: result.put(capture_error(bound, _CALL_FAILED)), result.put))
        return unwrap(result.get())

    def call_soon(self, function: Callable[[Executor], None]) -> None:
        """Like `call`, without waiting. Safe in a finalizer."""
        self._send(_Command(partial(capture_error, partial(function, self._executor), _CALL_FAILED)))

    def collective_rpc(self, function: Callable[..., T], *args: Any) -> list[T]:
        return self.call(lambda _, executor: executor.collective_rpc(function, *args))

    def set_profiler(self, profiler: StepProfiler | None) -> None:
        def switch(scheduler: AnyScheduler, executor: Executor) -> None:
            if profiler and self._profiler:
                raise CompileEngineError("Another profile of this engine is still open.")
            kernels = executor.collective_rpc(Worker.time_kernels, profiler is not None)[0]
            if profiler:
                profiler.start(scheduler)
            elif self._profiler and kernels:
                self._profiler.use_kernel_times(kernels)
            self._profiler = profiler

        self.call(switch)

    def gauges(self) -> Gauges:
        gauges = gauges_of(self._scheduler)
        return gauges._replace(waiting=gauges.waiting + len(self._outputs.parked))

    def close(self) -> None:
        # No lock here or in _send: a finalizer may call them in the middle of anything. SimpleQueue allows that.
        self._commands.put(None)
        self._executor.return_soon()
        while threading.current_thread() is not self._thread and self._thread.is_alive():
            if self._watchdog.stalled:
                return self._abandon(CLOSED)
            self._thread.join(0.1)

    def _activity(self) -> Any:
        """Nothing that the watchdog calls may raise, even as the engine stops."""
        with contextlib.suppress(OSError):
            return self._executor.activity() or time.clock_gettime_ns(self._cpu_clock)

    def _abandon(self, reason: str) -> None:
        """Does for the engine's thread, which hangs, what it would do as it stops."""
        self._stopped = self._stopped or reason
        self._executor.interrupt()
        for group in list(self._outputs.groups):
            group.deliver(ErrorInfo(reason))
        if self._command:
            self._command.refuse(ErrorInfo(reason))
        self._refuse_commands()
        self._commands.put(None)

    def _send(self, command: _Command) -> None:
        if self.stopped == FORKED:
            return command.refuse(ErrorInfo(FORKED))
        release_worker_threads()
        self._commands.put(command)
        self._executor.return_soon()
        if self.stopped:
            self._refuse_commands()

    # The engine's thread.

    def _run(self) -> None:
        reason = CLOSED
        try:
            limit_worker_threads(thread_count())
            self._watch()
            while self._run_commands() and not self._stopped:
                self._watchdog.work = object()
                self._step()
                self._encode()
                self._await_weights()
                self._await_masks()
        except BaseException as error:
            reason = ErrorInfo.of(error, "The engine has stopped").message
        self._between_steps(partial(self._stop, reason))

    def _watch(self) -> None:
        own = getattr(time, "pthread_getcpuclockid", lambda _: time.CLOCK_PROCESS_CPUTIME_ID)  # macOS has none
        self._cpu_clock = own(threading.get_ident())
        self._watchdog.start()

    def _step(self) -> None:
        started = time.perf_counter()
        step = self._scheduler.schedule(self._executor.takes_several_steps and self._profiler is None)
        if not step.sequences:
            return
        scheduled = time.perf_counter()
        try:
            results, cost = self._executor.execute(step.plan, timed=self._profiler is not None)
        except BaseException as error:
            return self._fail_step(step.sequences, error)
        executed = time.perf_counter()
        self._finish(step, results)
        if self._profiler and cost:
            self._profiler.record(self._scheduler, step, cost, started, scheduled, executed)

    def _encode(self, budget: float = 0) -> None:
        """Within the scheduler's budget, unless another is given."""
        encoder = self.encoder
        ranks = self._scheduler.ranks
        self._drop_unwanted_image()  # its sequence may have had a prefix hit after all
        for rank in ranks:
            task = rank.encoder_task
            rank.encoder_task = None
            if task and not encoder.task and task.sequence in self._outputs:
                encoder.start(task)
        if task := encoder.task:
            self._watchdog.work = None  # ranks in other processes are idle meanwhile
            try:
                encoder.run(budget or min(rank.encoder_budget for rank in ranks))
            except Exception as error:
                encoder.cancel()
                self._fail([(self._outputs.group_of(task.sequence), ErrorInfo.of(error, "The vision encoder failed"))])

    def _await_weights(self) -> None:
        """Fails the requests whose mix could not be built. If nothing runs, it waits briefly for a build."""
        ranks = self._scheduler.ranks
        awaited = [pair for rank in ranks for pair in rank.awaiting_weights.items()]
        if not awaited:
            return
        errors = {sequence: error for sequence, adapter in awaited if (error := adapter.error)}
        self._fail({self._outputs.group_of(sequence): error for sequence, error in errors.items()}.items())
        if not any(rank.running for rank in ranks) and not self.encoder.task:
            builds = {adapter.build for _, adapter in awaited if adapter.build}
            futures.wait(builds, _BUILD_POLL_S, futures.FIRST_COMPLETED)

    def _await_masks(self, in_flight: Container[Any] = ()) -> None:
        """Gives the parked sequences whose masks have come back to the scheduler. If it is idle, it waits briefly."""
        if not self._outputs.parked:
            return
        is_idle = not any(rank.running or rank.waiting for rank in self._scheduler.ranks)
        sequences, (updates, outputs, failures) = self._outputs.resume(MASK_POLL_S if is_idle else 0, in_flight)
        for sequence, update in zip(sequences, updates, strict=True):
            if not update.finished:
                sequence.token_ids = [*sequence.token_ids, *update.token_ids]
                sequence.token_mask = update.token_mask
                self._scheduler.add(sequence)
        self._fail(failures.items())
        self._outputs.deliver(outputs)

    def _finish(self, step: SchedulerOutput, results: Sequence[ChunkResult], launched: bool = False) -> None:
        updates, outputs, failures = self._outputs.process(step, results)
        self._scheduler.update(step, updates, launched)
        if self._outputs.parked:
            for sequence in self._outputs.parked.keys() & step.sequences:
                self._scheduler.remove(sequence)
        self._fail(failures.items())
        self._outputs.deliver(outputs)

    def _run_commands(self) -> bool:
        """Until there are none and there is work. False means stop."""
        while not self._has_work() or not self._commands.empty():
            if self._commands.empty():
                release_worker_threads()
            self._watchdog.work = None
            self._command = self._commands.get()
            self._watchdog.work = object()
            if self._command is None:
                return False
            self._between_steps(self._command.run)
            self._command = None
        return True

    def _has_work(self) -> bool:
        return bool(self._outputs.groups)

    def _between_steps(self, run: Callable[[], object]) -> None:
        run()

    def _add(self, group: RequestGroup) -> None:
        self._outputs.add(group)
        for state in group.states:
            self._scheduler.add(state.sequence)

    def _abort(self, states: Sequence[RequestState]) -> None:
        for state in states:
            self._scheduler.remove(state.sequence)
            self._outputs.remove(state.sequence)
        self._drop_unwanted_image()

    def _drop_unwanted_image(self) -> None:
        if self.encoder.task and self.encoder.task.sequence not in self._outputs:
            self.encoder.cancel()

    def _fail(self, failures: Iterable[tuple[RequestGroup, ErrorInfo]]) -> None:
        for group, error in failures:
            self._abort(group.states)
            group.deliver(error)

    def _fail_step(self, sequences: Iterable[Any], error: BaseException) -> None:
        # The step's blocks are already in the prefix cache, and may be half written.
        for rank in self._scheduler.ranks:
            rank.caches.forget_prefixes()
        groups = dict.fromkeys(map(self._outputs.group_of, sequences))
        if threading.current_thread() is not self._thread:  # a caller is stepping through it
            self._fail((group, ErrorInfo(f"A step failed: {first_line(error)}")) for group in groups)
            raise error
        self._fail(dict.fromkeys(groups, ErrorInfo.of(error, "A step failed")).items())
        # If even a dummy step fails, as after a fault on a GPU, this ends the loop.
        self._executor.execute(decode_step(1))

    def _stop(self, reason: str) -> None:
        self._watchdog.close()
        self._executor.close()
        self._stopped = self._stopped or reason
        self._command = None
        self._fail([(group, ErrorInfo(reason)) for group in self._outputs.groups])
        self._refuse_commands()

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if command := self._commands.get_nowait():
                    command.refuse(ErrorInfo(self.stopped or CLOSED))


def _stop_loop(commands: queue.SimpleQueue[_Command | None], reason: str) -> None:
    def fail() -> None:
        raise CompileEngineError(reason)

    commands.put(_Command(fail))
