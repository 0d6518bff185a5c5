"""A profile is what `engine.profile()` returns: a timeline of the steps, and the time per op."""

import itertools
import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from compile_engine.debug.chrome_trace import trace_events
from compile_engine.debug.rendering import Table, render
from compile_engine.engine.client import EngineClient
from compile_engine.engine.step_profiler import StepProfiler, StepRecord
from compile_engine.errors import CompileEngineError, first_line

_MAX_BARS = 400
_MAX_ADAPTER_LANES = 12
_MAX_TIMELINE_ROWS = 30
_TIMELINE_HEADER = ("Steps", "Start (s)", "ms a step", "Prefill", "Decode", "Preempted", "Adapters")


class _Bar(NamedTuple):
    """A bar of the chart stands for one step, or for the mean of several that follow each other."""

    start_s: float
    seconds: float
    prefill_tokens: float
    decode_tokens: float
    adapters: frozenset[str]
    text: str


class Profile:
    """A profile is a context manager.

    While it is open it records every step, whoever made the requests.
    """

    def __init__(self, client: EngineClient) -> None:
        self._profiler = StepProfiler()
        self._profiling: AbstractContextManager[None] | None = client.profiling(self._profiler)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        if self._profiling is None:
            raise CompileEngineError("This profile has been used. Call profile() again for a new one.")
        profiling = self._profiling
        self._profiling = None  # so that a profile that a notebook keeps does not keep the engine
        self._exit_stack.enter_context(profiling)
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    @property
    def steps(self) -> list[StepRecord]:
        return list(self._profiler.steps)

    @property
    def ops(self) -> dict[str, float]:
        """Returns the seconds by op, most first.

        With the work around the program, they add up to the steps' time.
        """
        return dict(sorted(self._profiler.seconds().items(), key=lambda item: -item[1]))

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file for Perfetto or chrome://tracing."""
        events = list(trace_events(self.steps, self._profiler.phases))
        try:
            Path(path).expanduser().write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        except OSError as error:
            raise CompileEngineError(f"Cannot write the trace: {first_line(error)}") from None

    @property
    def summary(self) -> str:
        steps = self.steps
        prefill = sum(step.prefill_tokens for step in steps)
        decode = sum(step.decode_tokens for step in steps)
        seconds = sum(step.seconds for step in steps)
        return f"{len(steps)} steps in {seconds:.3f} s: {prefill} prefill tokens and {decode} decode tokens."

    @property
    def op_table(self) -> Table:
        total_s = sum(self.ops.values()) or 1
        calls = self._profiler.calls
        rows = [
            (name, f"{seconds * 1e3:.1f}", f"{seconds / total_s:.1%}", str(calls.get(name, "")))
            for name, seconds in self.ops.items()
        ]
        return Table("Time per op", ("Op", "ms", "Share", "Calls"), rows)

    def _timeline(self) -> Table:
        """Returns a table in which steps that follow each other and look alike share a row."""
        rows = []
        first_number = 0
        for _, group in itertools.groupby(self.steps, _load_of):
            alike_steps = list(group)
            rows.append(_timeline_row(first_number, alike_steps))
            first_number += len(alike_steps)
        if len(rows) > _MAX_TIMELINE_ROWS:
            kept_at_each_end = _MAX_TIMELINE_ROWS // 2
            ellipsis = ["..."] + [""] * (len(_TIMELINE_HEADER) - 1)
            rows = [*rows[:kept_at_each_end], ellipsis, *rows[-kept_at_each_end:]]
        return Table("Timeline", _TIMELINE_HEADER, rows)

    def __repr__(self) -> str:
        return "\n\n".join([self.summary, self._timeline().text(), self.op_table.text()])

    def _repr_html_(self) -> str:
        steps = self.steps
        steps_per_bar = max(-(-len(steps) // _MAX_BARS), 1)
        bars = [_bar(start, steps[start : start + steps_per_bar]) for start in range(0, len(steps), steps_per_bar)]
        steps_by_adapter = Counter(name for step in steps for name in step.adapters)
        lanes = [name for name, _ in steps_by_adapter.most_common(_MAX_ADAPTER_LANES)]
        return render("profile.html", profile=self, bars=bars, lanes=lanes)


def _load_of(step: StepRecord) -> object:
    return step.prefill_tokens, step.decode_tokens, step.adapters, step.preemptions


def _timeline_row(first_number: int, steps: Sequence[StepRecord]) -> list[str]:
    first = steps[0]
    numbers = str(first_number)
    if len(steps) > 1:
        numbers += f" to {first_number + len(steps) - 1}"
    return [
        numbers,
        f"{first.start_s:.3f}",
        f"{_mean_ms(steps):.1f}",
        str(first.prefill_tokens),
        str(first.decode_tokens),
        str(first.preemptions),
        ", ".join(first.adapters),
    ]


def _bar(first_number: int, steps: Sequence[StepRecord]) -> _Bar:
    first = steps[0]
    last = steps[-1]
    prefill = sum(step.prefill_tokens for step in steps) / len(steps)
    decode = sum(step.decode_tokens for step in steps) / len(steps)
    title = f"Step {first_number}"
    if len(steps) > 1:
        title = f"Mean of steps {first_number} to {first_number + len(steps) - 1}"
    tokens = f"{prefill:.0f} prefill and {decode:.0f} decode tokens"
    return _Bar(
        start_s=first.start_s,
        seconds=last.start_s + last.seconds - first.start_s,
        prefill_tokens=prefill,
        decode_tokens=decode,
        adapters=frozenset(name for step in steps for name in step.adapters),
        text=f"{title}: {tokens}, {_mean_ms(steps):.1f} ms, {first.waiting} waiting",
    )


def _mean_ms(steps: Sequence[StepRecord]) -> float:
    return sum(step.seconds for step in steps) / len(steps) * 1e3
