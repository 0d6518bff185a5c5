"""This module copies one rank's deltas into a flat tensor for each dtype, and writes their index."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.lora.deltas import LoRADelta
from compile_engine.lora.targets import Part
from compile_engine.metadata.lora_weights import ALIGNMENT, LoRAShard
from compile_engine.ops.lora import STORED_DTYPES, Entry, float_bits
from compile_engine.runner.memory import untouched


def lay_out(deltas: Sequence[tuple[Part, LoRADelta]], num_parts: int) -> LoRAShard:
    """Packs the deltas in the order of their use, with each `up` just after its `down`."""
    deltas = sorted(deltas, key=lambda pair: pair[0].row)
    layout = _Layout()
    for part, delta in deltas:
        for field, tensor in delta.tensors.items():
            layout.place(tensor, may_be_tied=field == "whole" and not part.head)
    matrices = layout.fill()

    entries = [Entry()] * (num_parts + 1)  # the last is for the LM head's added tokens
    down_shapes = {}
    for part, delta in deltas:
        offsets = {field: layout.offset_of(tensor) for field, tensor in delta.tensors.items()}
        entries[part.row] = Entry(
            start=part.start,
            width=part.width,
            rank=0 if delta.up is None else len(delta.up),
            scaling=float_bits(delta.scaling),
            **offsets,
        )
        if delta.down is not None:
            down_shapes[part.row] = tuple(delta.down.shape)
    return LoRAShard(
        matrices=matrices,
        entries=torch.tensor(entries, dtype=torch.int64),
        vectors={},
        down_shapes=down_shapes,
    )


def entry_column(shard: LoRAShard, field: str) -> Tensor:
    """Returns one field of `Entry`, for all parts."""
    return shard.entries[:, Entry._fields.index(field)]


def largest_rank(shards: Sequence[LoRAShard]) -> int:
    return max(int(entry_column(shard, "rank").max()) for shard in shards)


class _Place(NamedTuple):
    dtype: torch.dtype
    offset: int  # in the flat tensor of that dtype


class _Layout:
    """A _Layout first gives every tensor its place, and then copies them all."""

    def __init__(self) -> None:
        self._lengths = dict.fromkeys(STORED_DTYPES, ALIGNMENT)  # so that no offset is 0
        self._places: dict[int, _Place] = {}  # by a tensor's id, since the parts of a matrix share tensors
        self._to_copy: list[Tensor] = []
        self._replacements: list[Tensor] = []
        self._starts: dict[torch.dtype, int] = {}  # of each flat tensor, when they are laid end to end

    def place(self, tensor: Tensor, may_be_tied: bool) -> None:
        if id(tensor) in self._places:
            return
        if may_be_tied:
            # An LM head shares the place of its tied embedding, which may have more rows, for
            # added tokens.
            for earlier in self._replacements:
                if torch.equal(earlier[: len(tensor)], tensor):
                    self._places[id(tensor)] = self._places[id(earlier)]
                    return
            self._replacements.append(tensor)
        dtype = torch.float32 if tensor.dim() == 1 else tensor.dtype
        self._places[id(tensor)] = _Place(dtype, self._lengths[dtype])
        self._lengths[dtype] += math.ceil(tensor.numel() / ALIGNMENT) * ALIGNMENT
        self._to_copy.append(tensor)

    def fill(self) -> tuple[Tensor, ...]:
        """Returns a flat tensor for each dtype that is in use, with the placed tensors in it."""
        flats = {}
        start = 0
        for dtype, length in self._lengths.items():
            if length > ALIGNMENT:
                flats[dtype] = untouched([length], dtype, huge_pages=True)
                self._starts[dtype] = start
                start += length

        # numpy copies a transposed matrix several times as fast as torch does.
        arrays = {dtype: _as_integers(flat) for dtype, flat in flats.items()}
        for tensor in self._to_copy:
            dtype, offset = self._places[id(tensor)]
            target = arrays[dtype][offset : offset + tensor.numel()].reshape(tensor.shape)
            target[...] = _as_integers(tensor.to(dtype))
        return tuple(flats.values())

    def offset_of(self, tensor: Tensor) -> int:
        """Returns the tensor's offset in the flat tensors of `fill`, laid end to end."""
        dtype, offset = self._places[id(tensor)]
        return self._starts[dtype] + offset


def _as_integers(tensor: Tensor) -> Any:
    """Views the tensor's bits as a numpy array of integers, since numpy has no bfloat16."""
    dtype = torch.int16 if tensor.itemsize == 2 else torch.int32
    return tensor.view(dtype).numpy()
