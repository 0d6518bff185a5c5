"""A profile in Chrome's Trace Event Format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from compile_engine.engine.step_profiler import StepPhases, StepRecord

_STEPS, _OPS = 1, 2  # tracks


def trace_events(steps: Sequence[StepRecord], phases: Sequence[StepPhases]) -> Iterator[dict[str, Any]]:
    """An op's calls in a step are timed together, so the ops have a track of their own, where they lie end to end."""
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "compile_engine"}}
    for track, name in ((_STEPS, "Steps"), (_OPS, "Time per op in each step")):
        yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
    for step, own in zip(steps, phases, strict=False):
        start = step.start_s
        end = step.start_s + step.seconds
        scheduled = start + own.scheduler
        ran = start + own.scheduler + own.executor
        kind = "mixed" if step.prefill_tokens and step.decode_tokens else "prefill" if step.prefill_tokens else "decode"
        yield _slice(_STEPS, kind, start, end, {name: getattr(step, name) for name in StepRecord._fields[2:]})
        yield _slice(_STEPS, "scheduler", start, scheduled, {})
        yield _slice(_STEPS, "model", scheduled, ran, {})
        yield _slice(_STEPS, "text and delivery", ran, end, {})
        for name, (seconds, calls) in own.ops.items():
            yield _slice(_OPS, name, scheduled, scheduled := scheduled + seconds, {"calls": calls})
        counts = {"running": step.running, "waiting": step.waiting}
        yield {"ph": "C", "name": "sequences", "pid": 1, "ts": round(end * 1e6), "args": counts}


def _slice(track: int, name: str, start: float, end: float, args: dict[str, Any]) -> dict[str, Any]:
    """In whole microseconds, so that rounding makes no slice overlap the next."""
    first = round(start * 1e6)
    last = round(end * 1e6)
    return {"ph": "X", "name": name, "pid": 1, "tid": track, "ts": first, "dur": last - first, "args": args}
