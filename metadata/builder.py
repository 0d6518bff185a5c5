"""Turns a plan into the step's record, as an ordered list of small steps that each add a few fields."""

from array import array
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


def _by_token(values: Sequence[int], fields: Mapping[str, Any]) -> np.ndarray:
    """From one value for each chunk."""
    return _array(values) if fields["num_decodes"] == len(values) else _array(values).repeat(fields["query_lens"])


def tokens(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """A chunk's positions go on from its context, be that a prefix hit, an earlier chunk or earlier decodes."""
    token_ids = _array([token_id for chunk in plan.chunks for token_id in chunk.token_ids])
    shifts = _by_token(fields["seq_lens"] - fields["query_starts"][1:], fields)
    return {"token_ids": token_ids, "positions": np.arange(len(token_ids)) + shifts}


def blocks(groups: int, plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    index, place = np.divmod(fields["positions"], BLOCK_SIZE)
    owners, found = _by_token(range(len(plan.chunks)), fields), {}
    for group in range(groups):
        rows, flat = [chunk.block_ids[group] if chunk.block_ids else () for chunk in plan.chunks], array("q")
        for row in rows:
            flat.extend(row)
        lengths = _array([*map(len, rows)])
        width = max(index.max() + 1, lengths.max(), plan.table_width)
        tables = np.full((len(rows), width), NO_BLOCK, np.int64)
        tables[np.arange(width) < lengths[:, None]] = flat
        own = tables[owners, index]
        found[of_group("slot_mapping", group)] = np.where(own == NO_BLOCK, -1, own * BLOCK_SIZE + place)
        found[of_group("block_tables", group)] = np.maximum(tables, 0, out=tables)
    return found


def variants(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """Each token's adapter and RoPE scaling."""
    return {
        "adapter_slots": _by_token([chunk.adapter_slot for chunk in plan.chunks], fields),
        "rotary_offsets": _by_token([chunk.rotary_offset for chunk in plan.chunks], fields),
        "adapter_rank": plan.adapter_rank,
        "num_adapters": len(plan.adapters),
    }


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
            rows += range(start - 1 - len(chunk.drafts), start) if chunk.drafts else (start - 1,)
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
