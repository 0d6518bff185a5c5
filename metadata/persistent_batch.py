"""Advances the fields of a decode step to those of the next, which is cheaper than building them again."""

import functools
from typing import NamedTuple

import numpy as np

from compile_engine.metadata.builder import Fields
from compile_engine.metadata.plan import BLOCK_SIZE, StepPlan
from compile_engine.metadata.step import of_group


class NewBlocks(NamedTuple):
    """The entries that the block tables gain."""

    rows: np.ndarray
    columns: np.ndarray
    block_ids: np.ndarray  # [groups, rows]


@functools.cache
def _in_flight(count: int) -> tuple[tuple[int], ...]:
    return tuple((~row,) for row in range(count))


def follows(plan: StepPlan, last: StepPlan) -> bool:
    """Whether both are decodes of the same sequences, in the same rows. See `Chunk.token_ids`."""
    return plan.columns.token_ids == last.columns.token_ids == _in_flight(len(plan.chunks))


def advance(fields: Fields, plan: StepPlan, groups: int) -> NewBlocks:
    """In place, for a plan that `follows`. The fields may be padded, and their block tables are left as they are."""
    count = len(plan.chunks)
    fields["positions"][:count] += 1
    fields["seq_lens"][:count] += 1
    rows = np.flatnonzero(fields["positions"][:count] % BLOCK_SIZE == 0)
    chunks = [plan.chunks[row] for row in rows.tolist()]
    ids = [[chunk.block_ids[group][chunk.context_len // BLOCK_SIZE] for chunk in chunks] for group in range(groups)]
    new = NewBlocks(rows, fields["positions"][rows] // BLOCK_SIZE, np.array(ids, np.int64))
    for group, block_ids in enumerate(new.block_ids):
        slots = fields[of_group("slot_mapping", group)]
        slots[:count] += 1
        slots[rows] = block_ids * BLOCK_SIZE
    return new
