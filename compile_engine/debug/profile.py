"""What `engine.profile()` gives: a timeline of the steps, and the time per op."""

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

_MOST_BARS = 400
_MOST_LANES = 12
_MOST_ROWS = 30


class _Bar(NamedTuple):
    """One step, or the mean of several that follow each other."""

    start_s: float
    seconds: float
    prefill_tokens: float
    decode_tokens: float
    adapters: frozenset[str]
    text: str


class Profile:
    """A context manager. It records every step of the engine while it is open, whoever made the requests."""

    def __init__(self, client: EngineClient) -> None:
        self._profiler = StepProfiler()
        self._profiling: AbstractContextManager[None] | None = client.profiling(self._profiler)

    @property
    def steps(self) -> list[StepRecord]:
        return list(self._profiler.steps)

    @property
    def ops(self) -> dict[str, float]:
        """Seconds by op, most first. With the work around the program, they add up to the steps' time."""
        return dict(sorted(self._profiler.seconds().items(), key=lambda item: -item[1]))

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file for Perfetto or chrome://tracing."""
        events = list(trace_events(self.steps, self._profiler.phases))
        try:
            Path(path).expanduser().write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        except OSError as error:
            raise CompileEngineError(f"Cannot write the trace: {first_line(error)}") from None

    def __enter__(self) -> Self:
        if self._profiling is None:
            raise CompileEngineError("This profile has been used. Call profile() again for a new one.")
        profiling = self._profiling
        self._profiling = None
        self._open = ExitStack()
        self._open.enter_context(profiling)
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    @property
    def summary(self) -> str:
        steps = self.steps
        prefill = sum(step.prefill_tokens for step in steps)
        decode = sum(step.decode_tokens for step in steps)
        seconds = sum(step.seconds for step in steps)
        return f"{len(steps)} steps in {seconds:.3f} s: {prefill} prefill tokens and {decode} decode tokens."

    @property
    def op_table(self) -> Table:
        total = sum(self.ops.values()) or 1
        calls = self._profiler.calls
        rows = [
            (name, f"{seconds * 1e3:.1f}", f"{seconds / total:.1%}", f"{calls.get(name, '')}")
            for name, seconds in self.ops.items()
        ]
        return Table("Time per op", ("Op", "ms", "Share", "Calls"), rows)

    def _timeline(self) -> Table:
        rows = []
        # Steps that look alike share a row.
        for _, group in itertools.groupby(enumerate(self.steps), lambda item: item[1][2:6]):
            numbers, steps = zip(*group, strict=True)
            first = steps[0]
            mean_ms = sum(step.seconds for step in steps) / len(steps) * 1e3
            span = f"{numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else f"{numbers[0]}"
            counts = (first.prefill_tokens, first.decode_tokens, first.preemptions)
            rows.append((span, f"{first.start_s:.3f}", f"{mean_ms:.1f}", *map(str, counts), ", ".join(first.adapters)))
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [("...", *[""] * 6)]
        header = ("Steps", "Start (s)", "ms a step", "Prefill", "Decode", "Preempted", "Adapters")
        return Table("Timeline", header, rows)

    def __repr__(self) -> str:
        return "\n\n".join([self.summary, self._timeline().text(), self.op_table.text()])

    def _repr_html_(self) -> str:
        steps = self.steps
        count = -(-len(steps) // _MOST_BARS) or 1
        bars = [_bar(start, steps[start : start + count]) for start in range(0, len(steps), count)]
        lanes = [name for name, _ in Counter(name for step in steps for name in step.adapters).most_common(_MOST_LANES)]
        return render("profile.html", profile=self, bars=bars, lanes=lanes)


def _bar(number: int, steps: Sequence[StepRecord]) -> _Bar:
    prefill = sum(step.prefill_tokens for step in steps) / len(steps)
    decode = sum(step.decode_tokens for step in steps) / len(steps)
    ms = sum(step.seconds for step in steps) / len(steps) * 1e3
    adapters = frozenset(name for step in steps for name in step.adapters)
    text = f"Step {number}" if len(steps) == 1 else f"Mean of steps {number} to {number + len(steps) - 1}"
    text += f": {prefill:.0f} prefill and {decode:.0f} decode tokens, {ms:.1f} ms, {steps[0].waiting} waiting"
    end = steps[-1].start_s + steps[-1].seconds
    return _Bar(steps[0].start_s, end - steps[0].start_s, prefill, decode, adapters, text)
