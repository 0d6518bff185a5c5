"""This module writes a profile in Chrome's Trace Event Format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from compile_engine.engine.step_profiler import StepPhases, StepRecord

Event = dict[str, Any]
_STEPS_TRACK = 1
_OPS_TRACK = 2


def trace_events(steps: Sequence[StepRecord], phases: Sequence[StepPhases]) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "compile_engine"}}
    for track, name in ((_STEPS_TRACK, "Steps"), (_OPS_TRACK, "Time per op in each step")):
        yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
    for step, step_phases in zip(steps, phases, strict=False):
        yield from _step_events(step, step_phases)


def _step_events(step: StepRecord, phases: StepPhases) -> Iterator[Event]:
    start_s = step.start_s
    scheduled_s = start_s + phases.scheduler
    executed_s = scheduled_s + phases.executor
    end_s = start_s + step.seconds
    details = step._asdict()
    del details["start_s"], details["seconds"]
    yield _slice(_STEPS_TRACK, _kind_of(step), start_s, end_s, details)
    yield _slice(_STEPS_TRACK, "scheduler", start_s, scheduled_s, {})
    yield _slice(_STEPS_TRACK, "model", scheduled_s, executed_s, {})
    yield _slice(_STEPS_TRACK, "text and delivery", executed_s, end_s, {})

    # An op's calls in a step are timed together, so the ops have a track of their own, where they
    # lie end to end.
    op_start_s = scheduled_s
    for name, (seconds, calls) in phases.ops.items():
        op_end_s = op_start_s + seconds
        yield _slice(_OPS_TRACK, name, op_start_s, op_end_s, {"calls": calls})
        op_start_s = op_end_s

    sequences = {"running": step.running, "waiting": step.waiting}
    yield {"ph": "C", "name": "sequences", "pid": 1, "ts": _microseconds(end_s), "args": sequences}


def _kind_of(step: StepRecord) -> str:
    if step.prefill_tokens and step.decode_tokens:
        return "mixed"
    return "prefill" if step.prefill_tokens else "decode"


def _slice(track: int, name: str, start_s: float, end_s: float, args: dict[str, Any]) -> Event:
    # Both ends are rounded, and not the duration, so that no slice overlaps the next.
    start_us = _microseconds(start_s)
    duration_us = _microseconds(end_s) - start_us
    return {"ph": "X", "name": name, "pid": 1, "tid": track, "ts": start_us, "dur": duration_us, "args": args}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
