"""This module makes a step's arrays: from its plan, or by advancing those of the decode step before it."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.fields import (
    CHANGING_ATTRIBUTES,
    FIELDS,
    Advance,
    Axis,
    StepField,
    field_named,
    numbered_name,
)
from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, Chunk, StepPlan
from compile_engine.metadata.step import StepLayout, StepMetadata, own_storage, upload_all

Arrays = dict[str, np.ndarray]  # by the names of fields.py
_IMAGE_FIELDS = ("image_rows", "bidirectional_span", "rope_shifts")


class StepArrays(NamedTuple):
    """This is a step on the host, before its arrays become the tensors of a StepMetadata."""

    layout: StepLayout
    arrays: Arrays


class MetadataBuilder:
    """A builder makes the fields that every model reads, and the optional ones among `wanted`."""

    def __init__(self, device: torch.device, num_groups: int = 1, wanted: Collection[str] = ()) -> None:
        self._device = device
        self._num_groups = num_groups
        self._wanted = {name: field_named(name) for name in wanted if name != "counts"}
        copied = [field for field in FIELDS if field.source]
        self._copied = [field for field in copied if not field.optional or field.name in self._wanted]
        self._num_rope_axes = sum(field.name == "rope_shifts" for field in self._wanted.values())
        self._takes_images = any(field.name in _IMAGE_FIELDS for field in self._wanted.values())

    def build(self, plan: StepPlan) -> StepMetadata:
        return self.upload(self.arrays(plan))

    def arrays(self, plan: StepPlan) -> StepArrays:
        layout = _layout(plan)
        arrays = {field.name: _from_source(field, plan, layout) for field in self._copied}
        arrays |= _lengths_and_positions(layout)
        arrays |= _blocks(plan, layout, arrays["positions"], self._num_groups)
        if self._takes_images:
            arrays |= _images(plan, layout, arrays["query_starts"], self._num_rope_axes)
        if "token_types" in self._wanted:
            arrays["token_types"] = _token_types(plan)
        if "padded_ids" in self._wanted:
            arrays |= _padded_batch(plan, layout, arrays["token_ids"])
        if missing := self._wanted.keys() - arrays.keys():
            raise KeyError(f"The step field {min(missing)} has no source, and MetadataBuilder does not compute it.")
        declared = {name: values.astype(field_named(name).dtype, copy=False) for name, values in arrays.items()}
        return StepArrays(layout, declared)

    def upload(self, step: StepArrays) -> StepMetadata:
        """Returns the step's record. On a CPU, its tensors share the arrays' memory."""
        tensors: Mapping[str, Tensor] = upload_all(step.arrays, self._device)
        if self._device.type != "cpu":
            tensors = {name: own_storage(tensor) for name, tensor in tensors.items()}
        return StepMetadata.of(step.layout, tensors)


def _layout(plan: StepPlan) -> StepLayout:
    query_lens = tuple(map(len, plan.columns.token_ids))
    num_decodes = query_lens.count(1)
    assert min(query_lens[num_decodes:], default=2) > 1, "decodes come first, and no chunk is empty"
    return StepLayout(
        query_lens=query_lens,
        context_lens=plan.columns.context_len,
        logit_rows=_logit_rows(plan, query_lens),
        num_decodes=num_decodes,
        adapter_rank=plan.adapter_rank,
        num_adapters=len(plan.adapters),
    )


def _logit_rows(plan: StepPlan, query_lens: Sequence[int]) -> tuple[int, ...]:
    """Returns, for each chunk in turn, the rows that it scores and then those that it samples from."""
    columns = plan.columns
    if all(columns.sample) and not any(columns.prompt_logprobs) and not any(columns.drafts):
        return tuple((np.cumsum(query_lens) - 1).tolist())
    rows: list[int] = []
    start = 0
    for chunk in plan.chunks:
        end = start + len(chunk.token_ids)
        if chunk.prompt_logprobs:
            first = start + chunk.prompt_logprobs.first_row
            rows.extend(range(first, first + len(chunk.prompt_logprobs.token_ids)))
        if chunk.sample:
            rows.extend(range(end - 1 - len(chunk.drafts), end))
        start = end
    return tuple(rows)


def _for_each_token(by_chunk: np.ndarray, layout: StepLayout) -> np.ndarray:
    if layout.num_decodes == len(by_chunk):
        return by_chunk
    return by_chunk.repeat(layout.query_lens)


def _from_source(field: StepField, plan: StepPlan, layout: StepLayout) -> np.ndarray:
    """Copies a field from the chunks. A chunk's one value is repeated for a field along the tokens."""
    assert field.source
    column = getattr(plan.columns, field.source)
    if field.axis == Axis.SEQUENCES:
        return np.fromiter(column, field.dtype)
    if field.source_has_tokens:
        return np.fromiter(chain.from_iterable(column), field.dtype, sum(layout.query_lens))
    return _for_each_token(np.fromiter(column, field.dtype), layout)


def _lengths_and_positions(layout: StepLayout) -> Arrays:
    """A chunk's positions go on from its context, be that a prefix hit, an earlier chunk or earlier decodes."""
    lengths = np.fromiter((0, *layout.query_lens), np.int64)
    query_starts = lengths.cumsum()
    context_lens = np.fromiter(layout.context_lens, np.int64)
    index_to_position = _for_each_token(context_lens - query_starts[:-1], layout)
    return {
        "query_starts": query_starts,
        "seq_lens": context_lens + lengths[1:],
        "positions": np.arange(query_starts[-1]) + index_to_position,
        "logit_rows": np.fromiter(layout.logit_rows, np.int64),
    }


def _blocks(plan: StepPlan, layout: StepLayout, positions: np.ndarray, num_groups: int) -> Arrays:
    block_indices, places = np.divmod(positions, BLOCK_SIZE)
    chunk_indices = _for_each_token(np.arange(len(plan.chunks)), layout)
    arrays = {}
    for group in range(num_groups):
        rows = [block_ids[group] if block_ids else () for block_ids in plan.columns.block_ids]
        width = max(int(block_indices.max()) + 1, max(map(len, rows)))
        # The scheduler's rows are arrays, which are copied as bytes. Bytes of 255 make NO_BLOCK.
        packed_rows = (row if type(row) is array else array("q", row) for row in rows)
        table_bytes = b"".join([row.tobytes().ljust(8 * width, b"\xff") for row in packed_rows])
        table = np.frombuffer(table_bytes, np.int64).reshape(-1, width)
        blocks = table[chunk_indices, block_indices]
        arrays[numbered_name("slot_mapping", group)] = np.where(blocks == NO_BLOCK, -1, blocks * BLOCK_SIZE + places)
        arrays[numbered_name("block_tables", group)] = np.maximum(table, 0)
    return arrays


def _images(plan: StepPlan, layout: StepLayout, query_starts: np.ndarray, num_rope_axes: int) -> Arrays:
    """`image_rows` index the image tables, which hold the features in the order of the chunks, from row 1 on."""
    image_rows = np.zeros(query_starts[-1], np.int64)
    bidirectional_span = np.zeros(query_starts[-1], np.int64)
    text_shifts = _for_each_token(np.fromiter(plan.columns.rope_shift, np.int64), layout)
    rope_shifts = [text_shifts.copy() for _ in range(num_rope_axes)]
    next_row = 1
    for index in compress(range(len(plan.chunks)), plan.columns.images):
        images = plan.columns.images[index]
        start = query_starts[index]
        image_rows[start + images.places] = np.arange(next_row, next_row + len(images.places))
        next_row += len(images.places)
        bidirectional_span[start : start + len(images.bidirectional_span)] = images.bidirectional_span
        for shifts, image_shifts in zip(rope_shifts, images.rope_shifts, strict=True):
            shifts[start : start + len(image_shifts)] = image_shifts
    arrays = {numbered_name("rope_shifts", axis): shifts for axis, shifts in enumerate(rope_shifts)}
    return arrays | {"image_rows": image_rows, "bidirectional_span": bidirectional_span}


def _token_types(plan: StepPlan) -> np.ndarray:
    by_chunk = (chunk.token_types or [0] * len(chunk.token_ids) for chunk in plan.chunks)
    return np.fromiter(chain.from_iterable(by_chunk), np.int64)


def _padded_batch(plan: StepPlan, layout: StepLayout, token_ids: np.ndarray) -> Arrays:
    mask = np.arange(max(layout.query_lens)) < np.array(layout.query_lens)[:, None]
    padded_ids = np.zeros(mask.shape, np.int64)
    padded_ids[mask] = token_ids
    padded_types = np.zeros(mask.shape, np.int64)
    padded_types[mask] = _token_types(plan)
    return {"padded_ids": padded_ids, "padded_types": padded_types, "padded_mask": mask}


class NewBlocks(NamedTuple):
    """These are the entries that the block tables gain in one decode step."""

    rows: Sequence[int] = ()
    columns: Sequence[int] = ()
    block_ids: Sequence[Sequence[int]] = ()  # for each KV cache group


class PersistentBatch:
    """While the same sequences decode, their arrays are advanced in place, which is cheaper than building them again.

    The arrays may be padded. They may also lack the block tables, whose owner then enters the NewBlocks itself.
    """

    def __init__(self, plan: StepPlan, arrays: Arrays, table_width: int) -> None:
        """Takes over the arrays of a plan for which `can_persist` holds."""
        num_rows = len(plan.chunks)
        self.layout = StepLayout(  # without any padding
            query_lens=(1,) * num_rows,
            context_lens=plan.columns.context_len,
            logit_rows=tuple(range(num_rows)),
            num_decodes=num_rows,
            adapter_rank=plan.adapter_rank,
            num_adapters=len(plan.adapters),
        )
        self._max_position = table_width * BLOCK_SIZE - 1
        self._refilled: list[tuple[StepField, np.ndarray]] = []
        self._incremented: list[np.ndarray] = []
        self._slot_mappings: list[np.ndarray] = []
        self._block_tables: list[np.ndarray] = []
        for name, padded_values in arrays.items():
            field = field_named(name)
            values = padded_values[:num_rows]
            if field.advance == Advance.REFILL:
                self._refilled.append((field, values))
            elif field.advance in (Advance.POSITION, Advance.LENGTH):
                self._incremented.append(values)
            elif field.advance == Advance.KV_SLOT:
                self._incremented.append(values)
                self._slot_mappings.append(values)
            elif field.advance == Advance.KV_BLOCKS:
                self._block_tables.append(values)
            elif field.advance != Advance.KEEP:
                raise NotImplementedError(f"The step field {name} cannot be advanced as {field.advance}.")
        # A change in any other attribute of the chunks ends the batch, so a new attribute can never go stale.
        changing = {*CHANGING_ATTRIBUTES, *(field.source for field, _ in self._refilled)}
        self._is_constant = [name not in changing for name in Chunk._fields]
        self._constants = list(compress(plan.columns, self._is_constant))

    @staticmethod
    def can_persist(plan: StepPlan) -> bool:
        """Tells whether each chunk is a decode of a real sequence, which samples one token and does nothing else."""
        columns = plan.columns
        if plan.num_tokens != len(plan.chunks) or not all(columns.allocation_id) or not all(columns.sample):
            return False
        return not any(columns.prompt_logprobs) and not any(columns.images) and not any(columns.token_types)

    def advance(self, plan: StepPlan) -> NewBlocks | None:
        """Makes the arrays those of `plan`, or returns None if that is not the next decode of the same sequences."""
        if not self._is_followed_by(plan):
            return None
        positions = plan.columns.context_len
        self.layout = self.layout._replace(context_lens=positions)
        for field, values in self._refilled:
            values[:] = _from_source(field, plan, self.layout)
        for values in self._incremented:
            values += 1
        rows = [row for row, position in enumerate(positions) if position % BLOCK_SIZE == 0]
        if not rows:
            return NewBlocks()

        columns = [positions[row] // BLOCK_SIZE for row in rows]
        block_ids = []
        for group, slot_mapping in enumerate(self._slot_mappings):
            blocks = [plan.chunks[row].block_ids[group][column] for row, column in zip(rows, columns, strict=True)]
            block_ids.append(blocks)
            slot_mapping[rows] = np.multiply(blocks, BLOCK_SIZE)
            if self._block_tables:
                self._block_tables[group][rows, columns] = blocks
        return NewBlocks(rows=rows, columns=columns, block_ids=block_ids)

    def _is_followed_by(self, plan: StepPlan) -> bool:
        positions = plan.columns.context_len
        if list(positions) != [position + 1 for position in self.layout.context_lens]:
            return False
        if plan.adapter_rank != self.layout.adapter_rank or len(plan.adapters) != self.layout.num_adapters:
            return False
        if max(positions) > self._max_position or not self.can_persist(plan):
            return False
        return list(compress(plan.columns, self._is_constant)) == self._constants
