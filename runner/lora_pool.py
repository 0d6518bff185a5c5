"""The LoRA pool keeps the adapters that have a slot in the tensors that the model reads."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.graph_inputs import AdapterArena, AdapterIndex
from compile_engine.metadata.lora_weights import ALIGNMENT, LoRAShard, PackedAdapter
from compile_engine.metadata.step import own_storage, upload
from compile_engine.ops.lora import PLACE_FIELDS, Entry, host_place
from compile_engine.runner.memory import first_gap, zeros_on
from compile_engine.runner.model import CompiledModel

_HEADROOM = 1.5
_MOST_RESERVED_STACK_ROWS = 257


class _Resident(NamedTuple):
    key: bytes
    place: range  # in the arena
    vector_names: tuple[str, ...]
    matrices: tuple[Tensor, ...]  # those that are read in place, and so must stay alive


class LoRAPool:
    """Beyond what is reserved, the pool takes memory at first use, and gives it back when adapters are dropped.

    Its index says where each slot's matrices are. A stack is a vector of the model, with a row for each slot.
    """

    def __init__(self, model: CompiledModel, max_loras: int, in_place: bool) -> None:
        """With `in_place`, the kernels read an adapter where it is, and the arena stays empty."""
        self._model = model
        self._weights = model.weights
        self._in_place = in_place
        self._residents: dict[int, _Resident] = {}
        self._on_host: dict[int, PackedAdapter] = {}  # each slot's latest
        self._reserved_numbers = ALIGNMENT
        self._least_stack_rows = 1
        self._step_bytes = 0
        self._stacks = {source.names[0]: source for source in model.spec.weights if source.stacked}

        sites = list(self._weights.specs(AdapterIndex))
        parts_by_site = [len(site.names) for site in sites]
        self._num_slots = max_loras + 1
        index_shape = (sum(parts_by_site) + 1, self._num_slots, len(Entry._fields))
        self._index = torch.zeros(index_shape, dtype=torch.int64, device=model.device)
        *site_indices, model.added_tokens_index = map(own_storage, self._index.split([*parts_by_site, 1]))
        self._weights.bind(dict(zip(sites, site_indices, strict=True)))

        arena_spec = self._weights.specs(AdapterArena).get(AdapterArena())
        self._arena = torch.zeros(0, dtype=arena_spec.torch_dtype if arena_spec else torch.float32)
        self._resize_arena(0)

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes + self.stack_nbytes

    @property
    def stack_nbytes(self) -> int:
        """Returns the size of the stacks, without the model's own rows."""
        return sum(self._weights[source][1:].nbytes for source in self._stacks.values())

    @property
    def num_residents(self) -> int:
        return len(self._residents)

    def reserve(self, nbytes: int, step_bytes: int) -> None:
        """Reserves `nbytes`. Within that nothing moves, so CUDA graphs hold. Growing leaves `step_bytes` free."""
        self._reserved_numbers = max(nbytes // self._arena.itemsize, ALIGNMENT)
        self._least_stack_rows = self._num_slots if self._num_slots <= _MOST_RESERVED_STACK_ROWS else 1
        self._resize_arena(0)
        self._resize_stacks(self._least_stack_rows)
        self._step_bytes = step_bytes

    def idle_adapter(self) -> PackedAdapter:
        """Returns an adapter that changes nothing, but makes the adapter kernels run."""
        entries = torch.zeros_like(self._index[:, 0], device="cpu")
        shard = LoRAShard(matrices=(torch.zeros(ALIGNMENT),), entries=entries, vectors={})
        return PackedAdapter(key=b"idle", shards=(shard,), rank=0)

    def hold(self, adapters: Mapping[int, Any]) -> None:
        """Makes sure that each of these slots has its adapter."""
        for slot, adapter in adapters.items():  # a rank is sent only the key of one that it has had
            if slot not in self._on_host or self._on_host[slot].key != adapter.key:
                self._on_host[slot] = adapter
        wanted = {slot: self._on_host[slot] for slot in adapters}
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._fill_slots(wanted)

        # There is no room for two arenas at once, or for adapters that are idle.
        self._evict(kept_keys=())
        needed = sum(adapter.shards[0].numel for adapter in wanted.values())
        if needed > len(self._arena):
            self._use_arena(self._arena.new_empty(0))
            try:
                self._resize_arena(needed, headroom=1)
            except torch.OutOfMemoryError:
                self._resize_arena(0)
                raise
        return self._fill_slots(wanted)

    def keep_only(self, keys: Collection[bytes]) -> None:
        """Drops every adapter whose key is not in `keys`."""
        self._on_host = {slot: adapter for slot, adapter in self._on_host.items() if adapter.key in keys}
        self._evict(keys)

    def _fill_slots(self, adapters: Mapping[int, PackedAdapter]) -> None:
        for slot, adapter in adapters.items():
            if slot not in self._residents or self._residents[slot].key != adapter.key:
                (shard,) = adapter.shards
                self._vacate(slot)
                self._fill(slot, adapter.key, shard)

    def _evict(self, kept_keys: Collection[bytes]) -> None:
        for slot, resident in list(self._residents.items()):
            if resident.key not in kept_keys:
                self._vacate(slot)
        if len(self._arena) > max(2 * _HEADROOM * self._numbers_in_use(), self._reserved_numbers):
            self._resize_arena(0)
        if not any(resident.vector_names for resident in self._residents.values()):
            self._resize_stacks(self._least_stack_rows)

    def _numbers_in_use(self) -> int:
        return sum(len(resident.place) for resident in self._residents.values())

    def _vacate(self, slot: int) -> None:
        self._index[:, slot] = 0
        if resident := self._residents.pop(slot, None):
            for name in resident.vector_names:
                stack = self._weights[self._stacks[name]]
                stack[slot] = stack[0]

    def _fill(self, slot: int, key: bytes, shard: LoRAShard) -> None:
        # All that can run out of memory comes before the first write.
        count = 0 if self._in_place else shard.numel
        start = first_gap([resident.place for resident in self._residents.values()], count)
        if start + count > len(self._arena):
            self._resize_arena(count)
            start = self._numbers_in_use()
        if shard.vectors:
            self._resize_stacks(self._num_slots)

        if self._in_place:
            self._index[:, slot] = _at_host_places(shard)
        else:
            pieces = self._arena[start : start + count].split([len(flat) for flat in shard.matrices])
            for piece, flat in zip(pieces, shard.matrices, strict=True):
                piece.copy_(flat, non_blocking=True)
            self._index[:, slot] = upload(_moved(shard.entries, start).numpy(), torch.int64, self._index.device)
        for name, vector in shard.vectors.items():
            self._weights[self._stacks[name]][slot].copy_(vector, non_blocking=True)
        self._residents[slot] = _Resident(
            key=key,
            place=range(start, start + count),
            vector_names=tuple(shard.vectors),
            matrices=shard.matrices if self._in_place else (),
        )

    def _resize_arena(self, room: int, headroom: float = _HEADROOM) -> None:
        """Closes the gaps, and leaves at least `room` numbers free at the end."""
        needed = self._numbers_in_use() + room
        size = self._reserved_numbers if needed <= self._reserved_numbers else int(needed * headroom)
        arena = self._arena if size == len(self._arena) else self._new_arena(size)
        end = 0
        for slot, resident in sorted(self._residents.items(), key=lambda item: item[1].place.start):
            old_place = resident.place
            new_place = range(end, end + len(old_place))
            numbers = self._arena[old_place.start : old_place.stop]
            if arena is self._arena:  # the two places may overlap
                numbers = numbers.clone()
            arena[new_place.start : new_place.stop] = numbers
            self._index[:, slot] = _moved(self._index[:, slot], new_place.start - old_place.start)
            self._residents[slot] = resident._replace(place=new_place)
            end = new_place.stop
        self._use_arena(arena)

    def _use_arena(self, arena: Tensor) -> None:
        self._arena = arena
        if AdapterArena() in self._weights:
            self._weights.bind({AdapterArena(): arena})

    def _new_arena(self, size: int) -> Tensor:
        """Returns zeros. Beyond the reserve they must leave room for the largest step, on every rank."""
        device = self._model.device
        if size <= self._reserved_numbers:
            return zeros_on(device, [size], self._arena.dtype, huge_pages=True)
        arena = None
        with contextlib.suppress(torch.OutOfMemoryError):
            _room_for_a_step = torch.empty(self._step_bytes, dtype=torch.uint8, device=device)
            arena = zeros_on(device, [size], self._arena.dtype, huge_pages=True)
        if self._model.communicator.any(arena is None, device) or arena is None:
            raise torch.OutOfMemoryError("The step's adapters do not fit the GPU. Lower kv_cache_tokens or max_loras.")
        return arena

    def _resize_stacks(self, rows: int) -> None:
        """Resizes all stacks or none, since they share one dynamic size."""
        stacks = {source: self._weights[source] for source in self._stacks.values()}
        resized = {source: stack[:1].repeat(rows, 1) for source, stack in stacks.items() if len(stack) != rows}
        self._weights.bind(resized)


def _moved(entries: Tensor, distance: int) -> Tensor:
    """Returns the entries with their places moved. A place of 0 means that there is no such matrix, and stays."""
    moved = entries.clone()
    moved[:, PLACE_FIELDS] += distance * (entries[:, PLACE_FIELDS] > 0)
    return moved


def _at_host_places(shard: LoRAShard) -> Tensor:
    """Returns the shard's entries, with each offset replaced by where that matrix is in host memory."""
    entries = shard.entries.clone()
    offsets = shard.entries[:, PLACE_FIELDS]
    start = 0
    for flat in shard.matrices:
        is_in_this_or_later = offsets >= max(start, 1)
        places = host_place(flat, offsets - start)
        entries[:, PLACE_FIELDS] = torch.where(is_in_this_or_later, places, entries[:, PLACE_FIELDS])
        start += len(flat)
    return entries


def staged(adapter: PackedAdapter, dtype: torch.dtype, pinned: bool) -> PackedAdapter:
    """Returns the adapter in the arena's dtype, so that filling a slot is one copy, asynchronous if `pinned`.

    All shards get one size. So the ranks' arenas move together, and they capture their graphs again together.
    """
    size = max(shard.numel for shard in adapter.shards)
    shards = []
    for shard in adapter.shards:
        joined = torch.empty(size, dtype=dtype, pin_memory=pinned)
        start = 0
        for flat in shard.matrices:
            joined[start : start + len(flat)].copy_(flat)
            start += len(flat)
        vectors = {name: vector.pin_memory() if pinned else vector for name, vector in shard.vectors.items()}
        shards.append(shard._replace(matrices=(joined,), vectors=vectors))
    return dataclasses.replace(adapter, shards=tuple(shards))
