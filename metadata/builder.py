"""Turns a plan into the step's record, as an ordered list of small steps that each add a few fields."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from compile_engine.metadata.plan import BLOCK_SIZE, StepPlan
from compile_engine.metadata.record import StepMetadata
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


def blocks(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    width = max(
        -(-fields["seq_lens"].max() // BLOCK_SIZE), plan.table_width, *(len(each.block_ids) for each in plan.chunks)
    )
    tables = np.zeros((len(plan.chunks), width), np.int64)
    for table, chunk in zip(tables, plan.chunks, strict=True):
        table[: len(chunk.block_ids)] = chunk.block_ids
    sequences = np.arange(len(tables)).repeat(fields["query_lens"])
    index, place = np.divmod(fields["positions"], BLOCK_SIZE)
    slots = tables[sequences, index] * BLOCK_SIZE + place
    if fillers := [i for i, chunk in enumerate(plan.chunks) if not chunk.block_ids]:
        slots[np.isin(sequences, fillers)] = -1
    return {"block_tables": tables, "slot_mapping": slots}


def variants(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """Each token's adapter and rotary scaling."""
    per_chunk = np.array([(chunk.adapter_slot, chunk.rotary_offset) for chunk in plan.chunks], np.int64)
    return {
        "adapter_slots": per_chunk[:, 0].repeat(fields["query_lens"]),
        "rotary_offsets": per_chunk[:, 1].repeat(fields["query_lens"]),
        "adapter_rank": plan.adapter_rank,
    }


def logit_rows(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """For each chunk in turn: the rows that it scores, then the row that it draws from."""
    rows: list[int] = []
    start = 0
    for chunk in plan.chunks:
        if chunk.score:
            first = start + chunk.score.first_row
            rows.extend(range(first, first + len(chunk.score.token_ids)))
        start += len(chunk.token_ids)
        if chunk.draw:
            rows.append(start - 1)
    return {"host_logit_rows": tuple(rows), "logit_rows": np.array(rows, np.int64)}


class MetadataBuilder:
    """`extra_steps` run last, so that an attention back end can add to the fields or replace them."""

    def __init__(self, device: torch.device, extra_steps: Sequence[BuildStep] = ()) -> None:
        self._device = device
        self._steps: list[BuildStep] = [lengths, tokens, blocks, variants, logit_rows, *extra_steps]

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
    return StepMetadata(**{**fields, **tensors})
