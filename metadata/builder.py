"""Turns a plan into the step's record, as an ordered list of small steps that each add a few fields."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, StepPlan
from compile_engine.metadata.record import StepMetadata, of_group
from compile_engine.metadata.transfer import StepBuffer

Fields = dict[str, Any]  # by the record's names: a numpy array for a tensor, anything else as it is
BuildStep = Callable[[StepPlan, Mapping[str, Any]], Fields]


def lengths(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    query_lens = tuple(len(chunk.token_ids) for chunk in plan.chunks)
    context_lens = tuple(chunk.context_len for chunk in plan.chunks)
    num_decodes = query_lens.count(1)
    assert all(length > 1 for length in query_lens[num_decodes:]), "decodes come first, and no chunk is empty"
    return {
        "query_lens": query_lens,
        "context_lens": context_lens,
        "num_decodes": num_decodes,
        "query_starts": np.array((0, *query_lens), np.int64).cumsum(),
        "seq_lens": np.add(context_lens, query_lens, dtype=np.int64),
    }


def tokens(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """A chunk's positions go on from its context, be that a prefix hit, an earlier chunk or earlier decodes."""
    token_ids = np.fromiter(chain.from_iterable(chunk.token_ids for chunk in plan.chunks), np.int64)
    shifts = fields["seq_lens"] - fields["query_starts"][1:]
    return {"token_ids": token_ids, "positions": np.arange(len(token_ids)) + shifts.repeat(fields["query_lens"])}


def blocks(groups: int, plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    longest = -(-fields["seq_lens"].max() // BLOCK_SIZE)
    width = max(longest, plan.table_width, *(len(each.block_ids) // groups for each in plan.chunks))
    ids = np.full((len(plan.chunks), width * groups), NO_BLOCK, np.int64)
    for row, chunk in zip(ids, plan.chunks, strict=True):
        row[: len(chunk.block_ids)] = chunk.block_ids
    sequences = np.arange(len(ids)).repeat(fields["query_lens"])
    index, place = np.divmod(fields["positions"], BLOCK_SIZE)
    found = {}
    for group in range(groups):
        tables = ids[:, group::groups]
        found[of_group("slot_mapping", group)] = np.maximum(tables[sequences, index] * BLOCK_SIZE + place, -1)
        found[of_group("block_tables", group)] = np.maximum(tables, 0, order="C")
    return found


def variants(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """Each token's adapter and rotary scaling."""
    per_chunk = np.array([(chunk.adapter_slot, chunk.rotary_offset) for chunk in plan.chunks], np.int64)
    return {
        "adapter_slots": per_chunk[:, 0].repeat(fields["query_lens"]),
        "rotary_offsets": per_chunk[:, 1].repeat(fields["query_lens"]),
        "adapter_rank": plan.adapter_rank,
    }


def logit_rows(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """For each chunk in turn: the rows that it scores, then those that it draws from."""
    rows: list[int] = []
    start = 0
    for chunk in plan.chunks:
        if chunk.score:
            first = start + chunk.score.first_row
            rows.extend(range(first, first + len(chunk.score.token_ids)))
        start += len(chunk.token_ids)
        if chunk.draw:
            rows.extend(range(start - 1 - len(chunk.drafts), start))
    return {"host_logit_rows": tuple(rows), "logit_rows": np.array(rows, np.int64)}


def empty_sequences(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    count = plan.min_sequences - len(plan.chunks)
    if count <= 0:
        return {}
    tables = {
        name: np.pad(each, ((0, count), (0, 0))) for name, each in fields.items() if name.startswith("block_tables")
    }
    starts = np.pad(fields["query_starts"], (0, count), "edge")
    return tables | {"query_starts": starts, "seq_lens": np.pad(fields["seq_lens"], (0, count))}


def token_types(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, for encoders."""
    types = (chunk.token_types or [0] * len(chunk.token_ids) for chunk in plan.chunks)
    return {"token_types": np.fromiter(chain.from_iterable(types), np.int64)}


def padded_batch(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, after `token_types`, for an encoder that cannot run on a flat row."""
    mask = np.arange(max(fields["query_lens"])) < np.array(fields["query_lens"])[:, None]
    ids, types = np.zeros(mask.shape, np.int64), np.zeros(mask.shape, np.int64)
    ids[mask], types[mask] = fields["token_ids"], fields["token_types"]
    return {"padded_ids": ids, "padded_types": types, "padded_mask": mask.astype(np.int64)}


class MetadataBuilder:
    """`extra_steps` run last, so that an attention back end can add to the fields or replace them."""

    def __init__(self, device: torch.device, groups: int = 1, extra_steps: Sequence[BuildStep] = ()) -> None:
        self._device = device
        self._steps: list[BuildStep] = [
            lengths,
            tokens,
            partial(blocks, groups),
            variants,
            logit_rows,
            empty_sequences,
            *extra_steps,
        ]

    def fields(self, plan: StepPlan) -> Fields:
        fields: Fields = {}
        for step in self._steps:
            fields |= step(plan, fields)
        return fields

    def build(self, plan: StepPlan) -> StepMetadata:
        fields = self.fields(plan)
        if self._device.type == "cpu":
            return record_of(fields, {name: torch.from_numpy(each) for name, each in arrays_in(fields).items()})
        return record_of(fields, StepBuffer(arrays_in(fields), self._device).tensors)


def arrays_in(fields: Fields) -> dict[str, np.ndarray]:
    return {name: each for name, each in fields.items() if isinstance(each, np.ndarray)}


def record_of(fields: Fields, tensors: Mapping[str, torch.Tensor]) -> StepMetadata:
    own: Fields = {
        name: tensors.get(name, each) for name, each in fields.items() if name in StepMetadata.__annotations__
    }
    return StepMetadata(**own, extra={name: each for name, each in tensors.items() if name not in own})
