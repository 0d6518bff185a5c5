"""A profiler records what each step did and where its time went, while a profile is open."""

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from compile_engine.engine.gauges import gauges_of
from compile_engine.executor.worker import StepCost
from compile_engine.runner.kernel_times import OTHER_KERNELS
from compile_engine.scheduler.batch import SchedulerOutput
from compile_engine.scheduler.data_parallel import AnyScheduler


class StepRecord(NamedTuple):
    start_s: float  # since the profile began
    seconds: float
    prefill_tokens: int
    decode_tokens: int
    adapters: tuple[str, ...]
    preemptions: int
    running: int
    waiting: int


class StepPhases(NamedTuple):
    """These times are in seconds. What is left of the step is its output processing."""

    scheduler: float
    executor: float
    ops: dict[str, tuple[float, int]]  # with their calls


class StepTimes(NamedTuple):
    """These are readings of `time.perf_counter`."""

    started: float
    scheduled: float
    executed: float
    ended: float


class StepProfiler:
    def __init__(self) -> None:
        self.steps: list[StepRecord] = []
        self.phases: list[StepPhases] = []
        self.calls: Counter[str] = Counter()
        self._op_seconds: dict[str, float] = defaultdict(float)
        self._scheduler_s = 0.0
        self._executor_s = 0.0
        self._program_s = 0.0
        self._outputs_s = 0.0

    def start(self, scheduler: AnyScheduler) -> None:
        self._origin = time.perf_counter()
        self._preemptions = gauges_of(scheduler).preemptions

    def record(self, scheduler: AnyScheduler, step: SchedulerOutput, cost: StepCost, times: StepTimes) -> None:
        phases = StepPhases(
            scheduler=times.scheduled - times.started, executor=times.executed - times.scheduled, ops=cost.ops
        )
        self._scheduler_s += phases.scheduler
        self._executor_s += phases.executor
        self._program_s += cost.program_s
        self._outputs_s += times.ended - times.executed
        for name, (seconds, calls) in cost.ops.items():
            self._op_seconds[name] += seconds
            self.calls[name] += calls

        decodes = [chunk for chunk in step.plan.chunks if len(chunk.token_ids) == 1 + len(chunk.drafts)]
        decode_tokens = sum(len(chunk.token_ids) for chunk in decodes)
        adapter_names = {sequence.variant.name for sequence in step.sequences if sequence.variant.name}
        gauges = gauges_of(scheduler)
        record = StepRecord(
            start_s=times.started - self._origin,
            seconds=times.ended - times.started,
            prefill_tokens=step.plan.num_tokens - decode_tokens,
            decode_tokens=decode_tokens,
            adapters=tuple(sorted(adapter_names)),
            preemptions=gauges.preemptions - self._preemptions,
            running=gauges.running,
            waiting=gauges.waiting,
        )
        self._preemptions = gauges.preemptions
        self.phases.append(phases)
        self.steps.append(record)

    def use_kernel_times(self, ops: dict[str, tuple[float, int]]) -> None:
        """Takes a GPU's own times for all steps. What the host has timed there are only the launches."""
        self._op_seconds = {name: seconds for name, (seconds, _) in ops.items() if name != OTHER_KERNELS}
        self.calls = Counter({name: calls for name, (_, calls) in ops.items() if calls})
        self._program_s = sum(seconds for name, (seconds, _) in ops.items() if name != "sample_tokens")

    def seconds(self) -> dict[str, float]:
        """Returns the time of each op, and of each part of the steps around the ops."""
        ops = dict(self._op_seconds)
        sampling = ops.get("sample_tokens", 0)
        return ops | {
            OTHER_KERNELS: self._program_s - (sum(ops.values()) - sampling),
            "metadata and logprobs": self._executor_s - self._program_s - sampling,
            "scheduler": self._scheduler_s,
            "text and delivery": self._outputs_s,
        }
