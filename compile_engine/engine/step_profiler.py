"""Records what each step did and where its time went, while a profile is open."""

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from compile_engine.engine.gauges import gauges_of
from compile_engine.executor.worker import StepCost
from compile_engine.runner.kernel_times import OTHER_KERNELS
from compile_engine.scheduler.data_parallel import AnyScheduler
from compile_engine.scheduler.scheduler import SchedulerOutput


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
    """In seconds. What is left of the step is its output processing."""

    scheduler: float
    executor: float
    ops: dict[str, tuple[float, int]]  # with their calls


class StepProfiler:
    def __init__(self) -> None:
        self.steps: list[StepRecord] = []
        self.phases: list[StepPhases] = []
        self.calls: Counter[str] = Counter()
        self._op_seconds: dict[str, float] = defaultdict(float)
        self._scheduler_s = self._executor_s = self._program_s = self._outputs_s = 0.0

    def start(self, scheduler: AnyScheduler) -> None:
        self._origin = time.perf_counter()
        self._preemptions = gauges_of(scheduler).preemptions

    def record(
        self,
        scheduler: AnyScheduler,
        step: SchedulerOutput,
        cost: StepCost,
        started: float,
        scheduled: float,
        ran: float,
    ) -> None:
        ended = time.perf_counter()
        self._scheduler_s += scheduled - started
        self._executor_s += ran - scheduled
        self._program_s += cost.program_s
        self._outputs_s += ended - ran
        for name, (seconds, calls) in cost.ops.items():
            self._op_seconds[name] += seconds
            self.calls[name] += calls
        decodes = sum(len(each.token_ids) for each in step.plan.chunks if len(each.token_ids) == 1 + len(each.drafts))
        adapters = tuple(sorted({sequence.variant.name for sequence in step.sequences if sequence.variant.name}))
        gauges = gauges_of(scheduler)
        counts = (gauges.preemptions - self._preemptions, gauges.running, gauges.waiting)
        times = (started - self._origin, ended - started)
        self._preemptions = gauges.preemptions
        self.phases.append(StepPhases(scheduled - started, ran - scheduled, cost.ops))
        self.steps.append(StepRecord(*times, step.plan.num_tokens - decodes, decodes, adapters, *counts))

    def use_kernel_times(self, ops: dict[str, tuple[float, int]]) -> None:
        """A GPU's, for all steps. What the host has timed there are only the launches."""
        self._op_seconds = {name: seconds for name, (seconds, _) in ops.items() if name != OTHER_KERNELS}
        self.calls = Counter({name: calls for name, (_, calls) in ops.items() if calls})
        self._program_s = sum(seconds for name, (seconds, _) in ops.items() if name != "sample_tokens")

    def seconds(self) -> dict[str, float]:
        ops = dict(self._op_seconds)
        sampling = ops.get("sample_tokens", 0)
        return ops | {
            OTHER_KERNELS: self._program_s - (sum(ops.values()) - sampling),
            "metadata and logprobs": self._executor_s - self._program_s - sampling,
            "scheduler": self._scheduler_s,
            "text and delivery": self._outputs_s,
        }
