"""Notes what each step did and where its time went, while a profile is open."""

import time
from collections import Counter
from typing import NamedTuple

from compile_engine.metadata.plan import ChunkResult
from compile_engine.ops.timing import OpTimer
from compile_engine.scheduling.scheduler import Scheduler, Step
from compile_engine.worker import Worker


class StepRecord(NamedTuple):
    start_s: float  # since the profile began
    seconds: float
    prefill_tokens: int
    decode_tokens: int
    adapters: tuple[str, ...]
    preemptions: int
    running: int
    waiting: int


class Recorder:
    """A step calls `begin`, `run` and `end`, in that order."""

    def __init__(self) -> None:
        self.steps: list[StepRecord] = []
        self._timer = OpTimer()
        self._seconds: dict[str, float] = dict.fromkeys(("scheduler", "worker", "program", "text"), 0.0)
        self._origin = self._began = self._lap = time.perf_counter()
        self._preemptions = 0

    def _charge(self, part: str) -> None:
        now = time.perf_counter()
        self._seconds[part] += now - self._lap
        self._lap = now

    def begin(self, scheduler: Scheduler) -> None:
        self._began = self._lap = time.perf_counter()
        self._preemptions = scheduler.preemptions

    def run(self, worker: Worker, step: Step) -> list[ChunkResult]:
        self._charge("scheduler")
        before = worker.program.seconds
        with self._timer.timing():
            results = worker.run(step.plan)
        self._seconds["program"] += worker.program.seconds - before
        self._charge("worker")
        return results

    def end(self, scheduler: Scheduler, step: Step) -> None:
        self._charge("text")
        decodes = sum(len(chunk.token_ids) == 1 for chunk in step.plan.chunks)
        adapters = tuple(sorted({each.variant.name for each in step.sequences if each.variant.name}))
        counts = (scheduler.preemptions - self._preemptions, len(scheduler.running), len(scheduler.waiting))
        times = (self._began - self._origin, self._lap - self._began)
        self.steps.append(StepRecord(*times, step.plan.num_tokens - decodes, decodes, adapters, *counts))

    def calls(self) -> Counter[str]:
        return Counter({name: calls for name, (_, calls) in self._timer.totals().items()})

    def seconds(self) -> dict[str, float]:
        ops = {name: seconds for name, (seconds, _) in self._timer.totals().items()}
        drawing = ops.get("sample_tokens", 0)
        return ops | {
            "fused kernels and other ops": self._seconds["program"] - (sum(ops.values()) - drawing),
            "metadata and logprobs": self._seconds["worker"] - self._seconds["program"] - drawing,
            "scheduler": self._seconds["scheduler"],
            "text and delivery": self._seconds["text"],
        }
