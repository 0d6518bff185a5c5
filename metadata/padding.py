"""Pads a step to a fixed size, for whatever needs fixed shapes."""

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence

from compile_engine.metadata.plan import Chunk, StepPlan


def next_size(sizes: Sequence[int], needed: int) -> int | None:
    """The least of the ascending `sizes` that is enough."""
    at = bisect_left(sizes, needed)
    return sizes[at] if at < len(sizes) else None


def filler(tokens: int) -> Chunk:
    """A sequence with no blocks. It writes nowhere, and what it computes from block 0 is never read."""
    return Chunk([0] * tokens, 0, ())


def with_decodes(plan: StepPlan, count: int) -> StepPlan:
    """For a step of decodes only. The real ones keep their rows."""
    return dataclasses.replace(plan, chunks=(*plan.chunks, *[filler(1)] * (count - len(plan.chunks))))
