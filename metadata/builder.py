"""Turns a plan into the step's record, as an ordered list of small steps that each add a few fields."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from operator import add
from typing import Any

import numpy as np
import torch

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, NO_SLOT, StepPlan
from compile_engine.metadata.step import StepBuffer, StepMetadata, of_group

Fields = dict[str, Any]  # by the record's names: a numpy array for a tensor, anything else as it is
BuildStep = Callable[[StepPlan, Mapping[str, Any]], Fields]


# The steps work on lists. A model's weights flush every cache between two steps, and then each different numpy
# function costs as much as some hundred items of a list.


def _array(numbers: Sequence[int]) -> np.ndarray:
    return np.array(numbers, np.int64)


def sequences(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    query_lens = tuple([len(chunk.token_ids) for chunk in plan.chunks])
    context_lens = tuple([chunk.context_len for chunk in plan.chunks])
    num_decodes = query_lens.count(1)
    assert min(query_lens[num_decodes:], default=2) > 1, "decodes come first, and no chunk is empty"
    return {
        "query_lens": query_lens,
        "context_lens": context_lens,
        "num_decodes": num_decodes,
        "query_starts": _array([0, *accumulate(query_lens)]),
        "seq_lens": _array([*map(add, context_lens, query_lens)]),
        "state_slots": _array([chunk.state_slot for chunk in plan.chunks]),
    }


def tokens(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """A chunk's positions go on from its context, be that a prefix hit, an earlier chunk or earlier decodes."""
    token_ids: list[int] = []
    positions: list[int] = []
    for chunk in plan.chunks:
        token_ids += chunk.token_ids
        positions += range(chunk.context_len, chunk.context_len + len(chunk.token_ids))
    return {"token_ids": _array(token_ids), "positions": _array(positions)}


def blocks(groups: int, plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    ends = [*map(add, fields["context_lens"], fields["query_lens"])]
    width = max(-(-max(ends) // BLOCK_SIZE), plan.table_width, plan.longest_table)
    found = {}
    for group in range(groups):
        tables = np.zeros((len(ends), width), np.int64)
        slots: list[int] = []
        for row, (chunk, end) in enumerate(zip(plan.chunks, ends, strict=True)):
            ids = chunk.block_ids[group] if chunk.block_ids else ()
            slots += _slots(ids, chunk.context_len, end)
            tables[row, : len(ids)] = [max(block, 0) for block in ids] if NO_BLOCK in ids else ids
        found[of_group("slot_mapping", group)], found[of_group("block_tables", group)] = _array(slots), tables
    return found


def _slots(block_ids: Sequence[int], start: int, end: int) -> list[int]:
    """Of the positions [start, end)."""
    slots: list[int] = []
    while start < end:
        index, place = divmod(start, BLOCK_SIZE)
        count = min(BLOCK_SIZE - place, end - start)
        if index < len(block_ids) and block_ids[index] != NO_BLOCK:
            slots += range(first := block_ids[index] * BLOCK_SIZE + place, first + count)
        else:
            slots += [-1] * count
        start += count
    return slots


def variants(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """Each token's adapter and RoPE scaling."""
    slots: list[int] = []
    offsets: list[int] = []
    for chunk in plan.chunks:
        slots += [chunk.adapter_slot] * len(chunk.token_ids)
        offsets += [chunk.rotary_offset] * len(chunk.token_ids)
    return {"adapter_slots": _array(slots), "rotary_offsets": _array(offsets), "adapter_rank": plan.adapter_rank}


def logit_rows(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """For each chunk in turn: the rows that it scores, then those that it samples from."""
    rows: list[int] = []
    start = 0
    for chunk in plan.chunks:
        if chunk.prompt_logprobs:
            first = start + chunk.prompt_logprobs.first_row
            rows.extend(range(first, first + len(chunk.prompt_logprobs.token_ids)))
        start += len(chunk.token_ids)
        if chunk.sample:
            rows.extend(range(start - 1 - len(chunk.drafts), start))
    return {"host_logit_rows": tuple(rows), "logit_rows": _array(rows)}


def empty_sequences(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    count = plan.min_sequences - len(plan.chunks)
    if count <= 0:
        return {}
    names = [name for name in fields if name.startswith("block_tables")]
    tables = {name: np.pad(fields[name], ((0, count), (0, 0))) for name in names}
    starts = np.pad(fields["query_starts"], (0, count), "edge")
    slots = np.pad(fields["state_slots"], (0, count), constant_values=NO_SLOT)
    return tables | {"query_starts": starts, "state_slots": slots, "seq_lens": np.pad(fields["seq_lens"], (0, count))}


def token_types(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, for encoders."""
    types = (chunk.token_types or [0] * len(chunk.token_ids) for chunk in plan.chunks)
    return {"token_types": np.fromiter(chain.from_iterable(types), np.int64)}


def padded_batch(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, after `token_types`, for an encoder that cannot run on a flattened batch."""
    mask = np.arange(max(fields["query_lens"])) < np.array(fields["query_lens"])[:, None]
    ids, types = np.zeros(mask.shape, np.int64), np.zeros(mask.shape, np.int64)
    ids[mask], types[mask] = fields["token_ids"], fields["token_types"]
    return {"padded_ids": ids, "padded_types": types, "padded_mask": mask.astype(np.int64)}


class MetadataBuilder:
    """`extra_steps` run last, so that an attention back end can add to the fields or replace them."""

    def __init__(self, device: torch.device, groups: int = 1, extra_steps: Sequence[BuildStep] = ()) -> None:
        self._device = device
        standard: list[BuildStep] = [sequences, tokens, partial(blocks, groups), variants, logit_rows, empty_sequences]
        self._steps = [*standard, *extra_steps]

    def fields(self, plan: StepPlan) -> Fields:
        fields: Fields = {}
        for step in self._steps:
            fields |= step(plan, fields)
        return fields

    def build(self, plan: StepPlan) -> StepMetadata:
        fields = self.fields(plan)
        if self._device.type == "cpu":
            return record_of(fields, {name: torch.from_numpy(array) for name, array in arrays_in(fields).items()})
        return record_of(fields, StepBuffer(arrays_in(fields), self._device).tensors)


def arrays_in(fields: Fields) -> dict[str, np.ndarray]:
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}


def record_of(fields: Fields, tensors: Mapping[str, torch.Tensor]) -> StepMetadata:
    own: Fields = {name: tensors.get(name, fields[name]) for name in fields if name in StepMetadata.__annotations__}
    return StepMetadata(**own, extra={name: tensor for name, tensor in tensors.items() if name not in own})
