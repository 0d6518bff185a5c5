"""The core of `async_scheduling`: the host schedules and launches a step while the device runs the one before.

    device   forward 1          sample 1  forward 2                       sample 2  forward 3
    host     schedule 2, launch 2   wait  process 1, sample 2, schedule 3, launch 3     wait

A step's sampling is launched only once the results before it are processed, so penalties and grammars are the serial
loop's. A request that stops has one more token computed, which is dropped.
"""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

from compile_engine.engine.core import EngineCore
from compile_engine.executor.worker import Worker
from compile_engine.metadata.plan import ChunkResult, StepPlan
from compile_engine.scheduler.scheduler import Scheduler, SchedulerOutput

_NO_STEP = SchedulerOutput((), StepPlan(()))


class AsyncCore(EngineCore):
    _scheduler: Scheduler
    _in_flight = _NO_STEP

    def _has_work(self) -> bool:
        return bool(self._in_flight.sequences) or super()._has_work()

    def _step(self) -> None:
        previous = self._in_flight
        self._in_flight = _NO_STEP
        if self._profiler and not previous.sequences:  # a profile times each step by itself
            return super()._step()
        executor = self._executor
        step = _NO_STEP if self._profiler else self._scheduler.schedule()
        try:
            if step.sequences:
                executor.with_plan(Worker.forward, step.plan)
            if previous.sequences:
                self._finish_live(previous, executor.collective_rpc(Worker.results)[0])
            if step.sequences:
                executor.collective_rpc(Worker.sample, self._scheduler.launched(step))
                self._in_flight = step
        except BaseException as error:
            self._fail_step(filter(self._outputs.__contains__, (*previous.sequences, *step.sequences)), error)

    def _await_masks(self, in_flight: Container[Any] = ()) -> None:
        """A sequence may be parked after its next step was launched. It stays so until that step has ended."""
        super()._await_masks(self._in_flight.sequences)

    def _finish_live(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> None:
        """Some of its sequences may have stopped or been cancelled since it was scheduled."""
        live = [i for i, sequence in enumerate(step.sequences) if sequence in self._outputs]
        if len(live) < len(results):
            plan = dataclasses.replace(step.plan, chunks=tuple(step.plan.chunks[i] for i in live))
            step = SchedulerOutput(tuple(step.sequences[i] for i in live), plan)
            results = [results[i] for i in live]
        self._finish(step, results, launched=True)
