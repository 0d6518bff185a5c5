"""This module builds the tensors that a program spec's weights stand for, and holds each weight in memory once."""

import ctypes
import math
import mmap
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from compile_engine.console import progress
from compile_engine.metadata.graph_inputs import Quantized, Shard, Weight
from compile_engine.metadata.model_spec import ModelSpec, TensorSpec
from compile_engine.ops.linear import pack_into
from compile_engine.ops.quantization.int8 import quantized, scales_of
from compile_engine.ops.twelve_bit import encode_into
from compile_engine.quant.rounding import rounded
from compile_engine.quant.weight import QuantizedWeight, State, dense
from compile_engine.runner.memory import untouched

_ALIGNMENT_BYTES = 64
_BITS: dict[Quantized | None, int] = {Quantized.INT4: 4, Quantized.INT8: 8}
_libc = ctypes.CDLL(None)


def state_shard(read: Callable[[set[str]], State], spec: ModelSpec, rank: int) -> State:
    """Returns a rank's shard of each tensor.

    They are mapped, so a rank reads from the disk only what it takes here.
    """
    names = {name for weight in spec.weights for name in weight.names}
    state = read(names)
    distinct: dict[Hashable, Tensor | QuantizedWeight] = {}
    rank_state = {}
    for name in names:
        shard = spec.shards.get(name)
        value = state[name]
        key = (_storage_key(value), repr(shard))  # tied weights stay one tensor
        if key not in distinct:
            distinct[key] = _shard_of(value, shard, rank) if shard else value
        rank_state[name] = distinct[key]
    return rank_state


def _shard_of(value: Tensor | QuantizedWeight, shard: Shard, rank: int) -> Tensor | QuantizedWeight:
    if isinstance(value, Tensor):
        return shard.take(value, rank)
    indices = shard.take(torch.arange(value.shape[shard.dim]), rank, dim=0)
    return value.shard(shard.dim, indices)


def _storage_key(value: Tensor | QuantizedWeight) -> Hashable:
    """Returns a key that is equal for tied weights, which have two names and one storage."""
    if isinstance(value, Tensor):
        return value.device, value.data_ptr(), value.shape, value.stride()
    return id(value)


def build_weights(
    wanted: Mapping[Weight, TensorSpec],
    state: State,
    owned: bool,
    device: torch.device,
    twelve_bit: bool = False,
    allocate: Callable[[int], Tensor] | None = None,
    shows_progress: bool = True,
) -> dict[Weight, Tensor]:
    """Builds the `wanted` weights from the checkpoint's tensors, and empties `state`.

    If `owned`, nobody else uses those tensors, and their pages are given up as the weights are
    built. On a CPU, `allocate` may supply zeroed bytes to hold all weights. With `twelve_bit`, the
    last of those bytes stay unused.
    """
    # Weights that are made in the same way from the same storage have one key, and are built once.
    keys = {weight: _recipe_key(weight, spec, state) for weight, spec in wanted.items()}
    distinct = {key: weight for weight, key in keys.items()}

    quantized_weights = {weight: _as_quantized(weight, state) for weight in distinct.values() if weight.quantized}
    specs = {weight: wanted[weight] for weight in distinct.values()}
    for weight in quantized_weights:  # the graph does not know the format, which decides the size
        specs[weight] = TensorSpec("uint8", (quantized_weights[weight].nbytes,))
    sources = _SourceTensors(state, list(distinct.values()), releases_pages=owned)
    state.clear()

    arena = _Arena(list(specs.values()), device, allocate)
    built = {}
    for key, weight in progress(distinct.items(), "Loading weights") if shows_progress else distinct.items():
        if weight.quantized:
            built[key] = _build_quantized(quantized_weights.pop(weight), specs[weight], arena)
        else:
            built[key] = _build_dense(weight, sources.dense_parts(weight), specs[weight], arena, twelve_bit)
        sources.done_with(weight)
    return {weight: built[key] for weight, key in keys.items()}


def _recipe_key(weight: Weight, spec: TensorSpec, state: State) -> Hashable:
    storages = tuple(_storage_key(state[name]) for name in weight.names)
    return storages, weight.transposed, weight.int8, weight.heads, weight.quantized or spec


def _as_quantized(weight: Weight, state: State) -> QuantizedWeight:
    parts = []
    for name in weight.names:
        value = state[name]
        # A matrix that was quantized along its other dimension can only be kept as floats.
        if isinstance(value, Tensor) or value.transposed != weight.transposed:
            value = QuantizedWeight.of_floats(name, dense(value), weight.transposed)
        parts.append(value)
    joined = QuantizedWeight.concat(parts)
    if bits := _BITS.get(weight.quantized):
        return joined.map(lambda matrix: rounded(matrix, bits))
    return joined


def _build_quantized(weight: QuantizedWeight, spec: TensorSpec, arena: "_Arena") -> Tensor:
    tensor = arena.take(spec)
    staging = tensor if tensor.is_cpu else torch.zeros_like(tensor, device="cpu")
    return tensor.copy_(weight.pack_into(staging))


def _build_dense(weight: Weight, parts: list[Tensor], spec: TensorSpec, arena: "_Arena", twelve_bit: bool) -> Tensor:
    if heads := weight.heads:
        rows_by_head = parts[0].unflatten(0, (heads.count, -1))
        parts = [rows_by_head[:, heads.start : heads.stop]]
    if weight.transposed:
        parts = [part.mT for part in parts]

    is_bfloat16_matrix = weight.packed and spec.dtype == "bfloat16" and len(spec.shape) == 3
    if twelve_bit and is_bfloat16_matrix:
        encoded = arena.take_encoded(parts, spec)
        if encoded is not None:
            return encoded

    tensor = arena.take(spec)
    if weight.int8:
        parts = _quantize(parts, weight.int8)
    _fill(tensor, parts, weight.packed)
    return tensor


def _quantize(parts: list[Tensor], which: str) -> list[Tensor]:
    """Converts some rows at a time, since quantization goes through float32."""
    convert = quantized if which == "values" else scales_of
    return [torch.cat([convert(rows) for rows in part.split(max(2**20 // part[0].numel(), 1))]) for part in parts]


def _fill(tensor: Tensor, parts: list[Tensor], packed: bool) -> None:
    """Writes the concatenation of `parts` into `tensor`."""
    if packed and tensor.dim() == 4:  # a matrix for each expert
        for destination, matrix in zip(tensor, parts[0], strict=True):
            pack_into(destination, [matrix])
    elif packed:
        pack_into(tensor, parts)
    elif len(parts) == 1:
        tensor.copy_(parts[0])
    else:
        destinations = tensor.split([len(part) for part in parts])
        for destination, part in zip(destinations, parts, strict=True):
            destination.copy_(part)


class _SourceTensors:
    """The source tensors are the checkpoint's.

    Each is dropped as soon as the last weight that needs it is built.
    """

    def __init__(self, state: State, weights: Sequence[Weight], releases_pages: bool) -> None:
        names = [name for weight in weights for name in weight.names]
        self._keys = {name: _storage_key(state[name]) for name in names}
        self._values = {self._keys[name]: state[name] for name in names}
        self._uses_left = Counter(self._keys[name] for name in names)
        self._mapped_ranges = _file_mappings() if releases_pages else []

    def dense_parts(self, weight: Weight) -> list[Tensor]:
        return [dense(self._values[self._keys[name]]) for name in weight.names]

    def done_with(self, weight: Weight) -> None:
        for name in weight.names:
            key = self._keys[name]
            self._uses_left[key] -= 1
            if self._uses_left[key]:
                continue
            value = self._values.pop(key)
            tensors = [value] if isinstance(value, Tensor) else value.sources
            for tensor in tensors:
                self._release_pages(tensor)

    def _release_pages(self, tensor: Tensor) -> None:
        """Gives up a tensor's pages, if they are mapped from a file.

        A checkpoint is one mapping, so the pages that we read would count as ours until its last
        tensor is done.
        """
        last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end_address = tensor.data_ptr() + (last_element + 1) * tensor.itemsize
        # Only whole pages are released, since the first and the last may hold other tensors too.
        start = _round_up(tensor.data_ptr(), mmap.PAGESIZE)
        end = end_address // mmap.PAGESIZE * mmap.PAGESIZE
        if any(mapping.start <= start < end <= mapping.stop for mapping in self._mapped_ranges):
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _file_mappings() -> list[range]:
    """Lists the address ranges in which this process has mapped a file. Only Linux tells."""
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return []
    ranges = []
    for line in lines:
        addresses, _permissions, _offset, _device, inode, *_path = line.split()
        if inode != "0":
            start, end = addresses.split("-")
            ranges.append(range(int(start, 16), int(end, 16)))
    return ranges


class _Arena:
    """An arena gives out the weights' memory.

    On a CPU it is one mapping of huge pages, filled in the order of use, so a decode step reads it
    from end to end.
    """

    def __init__(self, specs: list[TensorSpec], device: torch.device, allocate: Callable[[int], Tensor] | None) -> None:
        nbytes = 0
        if device.type == "cpu":
            nbytes = sum(_round_up(_nbytes(spec), _ALIGNMENT_BYTES) for spec in specs)
        self._flat = allocate(nbytes) if allocate else untouched([nbytes], torch.uint8, huge_pages=True)
        self._device = device
        self._used_bytes = 0

    def take(self, spec: TensorSpec) -> Tensor:
        if self._device.type != "cpu":
            return torch.empty(_shape(spec), dtype=spec.torch_dtype, device=self._device)
        offset = self._used_bytes
        self._used_bytes += _round_up(_nbytes(spec), _ALIGNMENT_BYTES)
        return tensor_in(self._flat, offset, _shape(spec), spec.torch_dtype)

    def take_encoded(self, parts: list[Tensor], spec: TensorSpec) -> Tensor | None:
        """Encodes a matrix in 12 bits.

        Returns None if it must keep its 16 bits, and then it must be taken next.
        """
        room = self._flat[self._used_bytes : self._used_bytes + _nbytes(spec)]
        encoded_bytes = encode_into(room, parts)
        if not encoded_bytes:
            return None
        return self.take(TensorSpec("uint8", (encoded_bytes,)))


def _shape(spec: TensorSpec) -> list[int]:
    """Returns the shape at load.

    The one dynamic size is that of a stack, which starts with the base model's row.
    """
    return [1 if isinstance(size, str) else size for size in spec.shape]


def _nbytes(spec: TensorSpec) -> int:
    return math.prod(_shape(spec)) * spec.torch_dtype.itemsize


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def tensor_in(flat: Tensor, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor over the bytes of `flat` from `offset` on.

    It has a storage of its own, since compilers guard on the offset in the storage and on aliasing.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    raw = torch.from_numpy(flat.numpy()[offset : offset + nbytes])
    return raw.view(dtype).view(tuple(shape))
