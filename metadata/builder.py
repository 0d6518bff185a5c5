"""Turns a plan into the step's record, as an ordered list of small steps that each add a few fields."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, NO_SLOT, StepPlan
from compile_engine.metadata.step import StepBuffer, StepMetadata, of_group

Fields = dict[str, Any]  # by the record's names: a numpy array for a tensor, anything else as it is
BuildStep = Callable[[StepPlan, Mapping[str, Any]], Fields]


# The steps take the plan by columns, and so run no Python for each decode of a large batch.


def _array(numbers: Iterable[int]) -> np.ndarray:
    return np.fromiter(numbers, np.int64)


def sequences(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    query_lens = tuple(map(len, plan.columns.token_ids))
    context_lens = plan.columns.context_len
    num_decodes = query_lens.count(1)
    assert min(query_lens[num_decodes:], default=2) > 1, "decodes come first, and no chunk is empty"
    lengths = _array((0, *query_lens))
    return {
        "query_lens": query_lens,
        "context_lens": context_lens,
        "num_decodes": num_decodes,
        "query_starts": lengths.cumsum(),
        "seq_lens": _array(context_lens) + lengths[1:],
        "state_slots": _array(plan.columns.state_slot),
    }


def _by_token(values: np.ndarray, fields: Mapping[str, Any]) -> np.ndarray:
    """From one value for each chunk."""
    return values if fields["num_decodes"] == len(values) else values.repeat(fields["query_lens"])


def tokens(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """A chunk's positions go on from its context, be that a prefix hit, an earlier chunk or earlier decodes."""
    token_ids = _array(chain.from_iterable(plan.columns.token_ids))
    shifts = _by_token(fields["seq_lens"] - fields["query_starts"][1:], fields)
    return {"token_ids": token_ids, "positions": np.arange(len(token_ids)) + shifts}


def blocks(groups: int, plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    index, place = np.divmod(fields["positions"], BLOCK_SIZE)
    owners = _by_token(np.arange(len(plan.chunks)), fields)
    found = {}
    for group in range(groups):
        rows = [own[group] if own else () for own in plan.columns.block_ids]
        width = max(int(index.max()) + 1, plan.table_width, max(map(len, rows)))
        # The scheduler's rows are arrays, which are copied as bytes. Bytes of 255 make NO_BLOCK.
        padded = [(row if type(row) is array else array("q", row)).tobytes().ljust(8 * width, b"\xff") for row in rows]
        tables = np.frombuffer(b"".join(padded), np.int64).reshape(-1, width)
        own = tables[owners, index]
        found[of_group("slot_mapping", group)] = np.where(own == NO_BLOCK, -1, own * BLOCK_SIZE + place)
        found[of_group("block_tables", group)] = np.maximum(tables, 0)
    return found


def variants(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """Each token's adapter and RoPE scaling."""
    return {
        "adapter_slots": _by_token(_array(plan.columns.adapter_slot), fields),
        "rotary_offsets": _by_token(_array(plan.columns.rotary_offset), fields),
        "adapter_rank": plan.adapter_rank,
        "num_adapters": len(plan.adapters),
    }


def logit_rows(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """For each chunk in turn: the rows that it scores, then those that it samples from."""
    if all(plan.columns.sample) and not any(plan.columns.prompt_logprobs) and not any(plan.columns.drafts):
        last = fields["query_starts"][1:] - 1
        return {"host_logit_rows": tuple(last.tolist()), "logit_rows": last}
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


def steering_slots(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, for hook points."""
    return {"steering_slots": _by_token(_array(plan.columns.steering_slot), fields)}


def image_tokens(axes: int, plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, for a model that takes images. `image_rows` index the image tables, in the chunks' order."""
    rows, bidirectional_span = np.zeros((2, len(fields["token_ids"])), np.int64)
    shifts = [_by_token(_array(plan.columns.rope_shift), fields) for _ in range(axes)]
    count = 1
    for number in compress(range(len(plan.chunks)), plan.columns.images):
        start = fields["query_starts"][number]
        own = plan.columns.images[number]
        rows[start + own.places] = np.arange(count, count := count + len(own.places))
        for whole, part in zip((bidirectional_span, *shifts), (own.bidirectional_span, *own.rope_shifts), strict=True):
            whole[start : start + len(part)] = part
    return {
        "image_rows": rows,
        "bidirectional_span": bidirectional_span,
        **{f"rope_shifts_{i}": x for i, x in enumerate(shifts)},
    }


def padded_batch(plan: StepPlan, fields: Mapping[str, Any]) -> Fields:
    """An extra step, after `token_types`, for an encoder that cannot run on a flattened batch."""
    mask = np.arange(max(fields["query_lens"])) < np.array(fields["query_lens"])[:, None]
    ids = np.zeros(mask.shape, np.int64)
    types = np.zeros(mask.shape, np.int64)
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
