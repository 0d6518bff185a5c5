"""The adapters that have a slot, in the tensors that the program reads."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.graph_inputs import AdapterArena, AdapterIndex, Weight
from compile_engine.metadata.lora_weights import ALIGNMENT, LoRAShard, PackedAdapter
from compile_engine.metadata.step import own_storage, upload
from compile_engine.ops.lora import PLACE_FIELDS, Entry, host_place
from compile_engine.runner.memory import first_gap, zeros_on
from compile_engine.runner.program import CompiledProgram

_HEADROOM = 1.5
_MOST_RESERVED_STACK_ROWS = 257


class _Resident(NamedTuple):
    key: bytes
    place: range  # in the arena
    vectors: tuple[str, ...]
    matrices: tuple[Tensor, ...]  # those that are read in place


class LoRAPool:
    """Beyond what is reserved, its memory is taken at first use, and goes back when adapters are dropped."""

    def __init__(self, program: CompiledProgram, max_loras: int, in_place: bool) -> None:
        """`in_place`: the kernels read an adapter where it is, and the arena stays empty."""
        self._program = program
        self._in_place = in_place
        specs = dict(program.spec.inputs)
        sites = [source for source in specs if isinstance(source, AdapterIndex)]
        counts = [*(len(site.names) for site in sites), 1]
        shape = (sum(counts), max_loras + 1, len(Entry._fields))
        self._index = torch.zeros(shape, dtype=torch.int64, device=program.device)
        *indices, program.added_tokens_index = map(own_storage, self._index.split(counts))
        program.bind(dict(zip(sites, indices, strict=True)))
        self._stacks = {source.names[0]: source for source in specs if isinstance(source, Weight) and source.stacked}
        self._residents: dict[int, _Resident] = {}
        self._on_host: dict[int, PackedAdapter] = {}  # each slot's latest
        self._reserved = ALIGNMENT
        self._least_stack_rows = 1
        self._step_bytes = 0
        self._arena = torch.zeros(0, dtype=specs[AdapterArena()].torch_dtype if sites else torch.float32)
        self._resize_arena(0)

    @property
    def nbytes(self) -> int:
        return self._arena.nbytes + self.stack_nbytes

    @property
    def stack_nbytes(self) -> int:
        """Beyond the model's own rows."""
        return sum(self._program.bound(source)[1:].nbytes for source in self._stacks.values())

    @property
    def num_residents(self) -> int:
        return len(self._residents)

    def reserve(self, nbytes: int, step_bytes: int) -> None:
        """While adapters fit into `nbytes`, nothing moves, so CUDA graphs hold. Growing leaves `step_bytes` free."""
        self._reserved = max(nbytes // self._arena.itemsize, ALIGNMENT)
        self._least_stack_rows = self._index.shape[1] if self._index.shape[1] <= _MOST_RESERVED_STACK_ROWS else 1
        self._resize_arena(0)
        self._resize_stacks(self._least_stack_rows)
        self._step_bytes = step_bytes

    def idle_adapter(self) -> PackedAdapter:
        """It changes nothing, but makes the adapter kernels run."""
        entries = torch.zeros_like(self._index[:, 0], device="cpu")
        return PackedAdapter(b"idle", (LoRAShard((torch.zeros(ALIGNMENT),), entries, {}),), 0)

    def hold(self, adapters: Mapping[int, Any]) -> None:
        """Makes sure that each of these slots has its adapter."""
        for slot, adapter in adapters.items():  # a rank is sent only the key of one that it has had
            if slot not in self._on_host or self._on_host[slot].key != adapter.key:
                self._on_host[slot] = adapter
        adapters = {slot: self._on_host[slot] for slot in adapters}
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._hold(adapters)
        # There is no room for two arenas at once, or for adapters that are idle.
        self._evict(())
        if (needed := sum(adapter.shards[0].numel for adapter in adapters.values())) > len(self._arena):
            self._arena = self._arena.new_empty(0)
            self._program.bind({AdapterArena(): self._arena})
            try:
                self._resize_arena(needed, headroom=1)
            except torch.OutOfMemoryError:
                self._resize_arena(0)
                raise
        return self._hold(adapters)

    def _hold(self, adapters: Mapping[int, Any]) -> None:
        for slot, adapter in adapters.items():
            if slot not in self._residents or self._residents[slot].key != adapter.key:
                self._vacate(slot)
                self._fill(slot, adapter.key, *adapter.shards)

    def keep_only(self, keys: Collection[bytes]) -> None:
        self._on_host = {slot: adapter for slot, adapter in self._on_host.items() if adapter.key in keys}
        self._evict(keys)

    def _evict(self, keys: Collection[bytes]) -> None:
        """All but these."""
        for slot in [slot for slot, resident in self._residents.items() if resident.key not in keys]:
            self._vacate(slot)
        if len(self._arena) > max(2 * _HEADROOM * self._numbers_in_use(), self._reserved):
            self._resize_arena(0)
        if not any(resident.vectors for resident in self._residents.values()):
            self._resize_stacks(self._least_stack_rows)

    def _numbers_in_use(self) -> int:
        return sum(len(resident.place) for resident in self._residents.values())

    def _vacate(self, slot: int) -> None:
        self._index[:, slot] = 0
        if resident := self._residents.pop(slot, None):
            for name in resident.vectors:
                stack = self._program.bound(self._stacks[name])
                stack[slot] = stack[0]

    def _fill(self, slot: int, key: bytes, adapter: LoRAShard) -> None:
        """All that can run out of memory comes before the first write."""
        count = 0 if self._in_place else adapter.numel
        start = first_gap([resident.place for resident in self._residents.values()], count)
        if start + count > len(self._arena):
            self._resize_arena(count)
            start = self._numbers_in_use()
        if adapter.vectors:
            self._resize_stacks(self._index.shape[1])
        if self._in_place:
            self._index[:, slot] = _at_host_places(adapter)
        else:
            pieces = self._arena[start : start + count].split([len(flat) for flat in adapter.matrices])
            for piece, flat in zip(pieces, adapter.matrices, strict=True):
                piece.copy_(flat, non_blocking=True)
            self._index[:, slot] = upload(_moved(adapter.entries, start).numpy(), torch.int64, self._index.device)
        for name, vector in adapter.vectors.items():
            self._program.bound(self._stacks[name])[slot].copy_(vector, non_blocking=True)
        held = adapter.matrices if self._in_place else ()
        self._residents[slot] = _Resident(key, range(start, start + count), tuple(adapter.vectors), held)

    def _resize_arena(self, room: int, headroom: float = _HEADROOM) -> None:
        """Closes the gaps, and leaves at least `room` at the end."""
        needed = self._numbers_in_use() + room
        arena = self._arena
        end = 0
        size = self._reserved if needed <= self._reserved else int(needed * headroom)
        if size != len(arena):
            arena = self._new_arena(size)
        for slot, resident in sorted(self._residents.items(), key=lambda item: item[1].place.start):
            old = resident.place
            place = range(end, end + len(resident.place))
            numbers = self._arena[old.start : old.stop]
            arena[place.start : place.stop] = numbers.clone() if arena is self._arena else numbers
            self._index[:, slot] = _moved(self._index[:, slot], place.start - old.start)
            self._residents[slot], end = resident._replace(place=place), place.stop
        self._arena = arena
        self._program.bind({AdapterArena(): arena})

    def _new_arena(self, size: int) -> Tensor:
        """Beyond the reserve, it must leave what the largest step needs. All ranks move theirs, or none does."""
        device = self._program.device
        arena = None
        if size <= self._reserved:
            return zeros_on(device, [size], self._arena.dtype, huge_pages=True)
        with contextlib.suppress(torch.OutOfMemoryError):
            _for_steps = torch.empty(self._step_bytes, dtype=torch.uint8, device=device)
            arena = zeros_on(device, [size], self._arena.dtype, huge_pages=True)
        if self._program.communicator.any(arena is None, device) or arena is None:
            raise torch.OutOfMemoryError("The step's adapters do not fit the GPU. Lower kv_cache_tokens or max_loras.")
        return arena

    def _resize_stacks(self, rows: int) -> None:
        """All at once, since they share one dynamic size."""
        stacks = {source: self._program.bound(source) for source in self._stacks.values()}
        self._program.bind({source: old[:1].repeat(rows, 1) for source, old in stacks.items() if len(old) != rows})


def _moved(entries: Tensor, distance: int) -> Tensor:
    moved = entries.clone()
    moved[:, PLACE_FIELDS] += distance * (entries[:, PLACE_FIELDS] > 0)
    return moved


def _at_host_places(adapter: LoRAShard) -> Tensor:
    entries = adapter.entries.clone()
    offsets = adapter.entries[:, PLACE_FIELDS]
    start = 0
    for flat in adapter.matrices:
        is_here = offsets >= max(start, 1)
        entries[:, PLACE_FIELDS] = torch.where(is_here, host_place(flat, offsets - start), entries[:, PLACE_FIELDS])
        start += len(flat)
    return entries


def staged(adapter: PackedAdapter, dtype: torch.dtype, pinned: bool) -> PackedAdapter:
    """In the arena's dtype, so that filling a slot is one copy, which from pinned memory is asynchronous.

    All shards get one size. So the ranks' arenas move together, and they capture their graphs again together.
    """
    size = max(shard.numel for shard in adapter.shards)

    def joined(*tensors: Tensor) -> Tensor:
        whole = torch.empty(size, dtype=dtype, pin_memory=pinned)
        sizes = [*map(len, tensors)]
        for piece, tensor in zip(whole.split([*sizes, size - sum(sizes)]), tensors, strict=False):
            piece.copy_(tensor)
        return whole

    def stage(shard: LoRAShard) -> LoRAShard:
        vectors = {name: vector.pin_memory() if pinned else vector for name, vector in shard.vectors.items()}
        return shard._replace(matrices=(joined(*shard.matrices),), vectors=vectors)

    return dataclasses.replace(adapter, shards=tuple(map(stage, adapter.shards)))
