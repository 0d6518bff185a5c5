"""Builds the tensors that a program spec's weights stand for, holding each weight in memory once."""

import ctypes
import math
import mmap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compile_engine.console import progress
from compile_engine.metadata.graph_inputs import Quantized, Shard, Weight
from compile_engine.metadata.program_spec import ProgramSpec, TensorSpec
from compile_engine.ops.linear import pack_into
from compile_engine.ops.quantization.int8 import quantized, scales_of
from compile_engine.ops.twelve_bit import encode_into
from compile_engine.quant.rounding import rounded
from compile_engine.quant.weight import QuantizedWeight, State, dense
from compile_engine.runner.memory import untouched

_ALIGNMENT = 64
_BITS: dict[Quantized | None, int] = {Quantized.INT4: 4, Quantized.INT8: 8}


def state_shard(read: Callable[[set[str]], State], spec: ProgramSpec, rank: int) -> State:
    """A checkpoint's tensors are mapped, so a rank reads from the disk only what it takes here."""
    names = {name for weight in spec.weights for name in weight.names}
    state = read(names)
    distinct: dict[Any, Any] = {}
    own = {}
    for name in names:
        shard = spec.shards.get(name)
        whole = state[name]
        key = (_place(whole), repr(shard))  # tied weights stay one tensor
        if key not in distinct:
            distinct[key] = _shard_of(whole, shard, rank) if shard else whole
        own[name] = distinct[key]
    return own


def _shard_of(whole: Tensor | QuantizedWeight, shard: Shard, rank: int) -> Tensor | QuantizedWeight:
    if isinstance(whole, Tensor):
        return shard.take(whole, rank)
    return whole.shard(shard.dim, shard.take(torch.arange(whole.shape[shard.dim]), rank, dim=0))


def _place(value: Tensor | QuantizedWeight) -> Any:
    return (value.device, value.data_ptr(), value.shape, value.stride()) if isinstance(value, Tensor) else id(value)


def build_weights(
    wanted: Mapping[Weight, TensorSpec],
    state: State,
    owned: bool,
    device: torch.device,
    twelve_bit: bool = False,
    memory: Callable[[int], Tensor] | None = None,
) -> dict[Weight, Tensor]:
    """Empties `state` as it goes. If `owned`, nobody else uses its tensors, and their pages are given up too.

    On a CPU, `memory` may supply zeroed bytes to hold them all. With `twelve_bit`, the last of those stay unused.
    """
    places = {name: _place(value) for name, value in state.items()}
    # Tied weights have two names and one place.
    keys = {
        w: (*map(places.get, w.names), w.transposed, w.int8, w.heads, w.quantized or spec) for w, spec in wanted.items()
    }
    distinct = {key: weight for weight, key in keys.items()}
    values = {places[name]: state[name] for weight in distinct.values() for name in weight.names}
    formats = {weight: _as_quantized(weight, state) for weight in distinct.values() if weight.quantized}
    specs = {w: TensorSpec("uint8", (formats[w].nbytes,)) if w.quantized else wanted[w] for w in distinct.values()}
    state.clear()
    uses = Counter(places[name] for weight in distinct.values() for name in weight.names)
    release = _page_releaser() if owned else lambda tensor: None
    arena = _Arena(list(specs.values()), device, memory)
    built = {}
    for key, weight in progress(distinct.items(), "Loading weights"):
        spec = specs[weight]
        if weight.quantized:
            built[key] = arena.take(spec)
            staging = built[key] if device.type == "cpu" else torch.zeros_like(built[key], device="cpu")
            built[key].copy_(formats.pop(weight).pack_into(staging))
        else:
            parts = [dense(values[places[name]]) for name in weight.names]
            if heads := weight.heads:
                parts = [parts[0].unflatten(0, (heads.count, -1))[:, heads.start : heads.stop]]
            parts = [part.mT if weight.transposed else part for part in parts]
            may_shrink = twelve_bit and weight.packed and (spec.dtype, len(spec.shape)) == ("bfloat16", 3)
            if may_shrink and (encoded := arena.encode(parts, spec)) is not None:
                built[key] = encoded
            else:
                built[key] = arena.take(spec)
                _fill(built[key], _quantize(parts, weight.int8) if weight.int8 else parts, weight.packed)
        uses.subtract(places[name] for name in weight.names)
        for place in {places[name] for name in weight.names if not uses[places[name]]}:
            value = values.pop(place)
            for tensor in [value] if isinstance(value, Tensor) else value.sources:
                release(tensor)
    return {weight: built[key] for weight, key in keys.items()}


def _as_quantized(weight: Weight, state: State) -> QuantizedWeight:
    parts = []
    for name in weight.names:
        value = state[name]
        # A matrix that was quantized along its other dimension can only be kept as floats.
        if isinstance(value, Tensor) or value.transposed != weight.transposed:
            value = QuantizedWeight.of_floats(name, dense(value), weight.transposed)
        parts.append(value)
    joined = QuantizedWeight.concat(parts)
    bits = _BITS.get(weight.quantized)
    return joined.map(lambda matrix: rounded(matrix, bits)) if bits else joined


def _quantize(parts: list[Tensor], which: str) -> list[Tensor]:
    """Some rows at a time, since quantization goes through float32."""
    convert = quantized if which == "values" else scales_of
    return [torch.cat([convert(rows) for rows in part.split(max(2**20 // part[0].numel(), 1))]) for part in parts]


def _fill(tensor: Tensor, parts: list[Tensor], packed: bool) -> None:
    if packed and tensor.dim() == 4:  # experts
        for to, matrix in zip(tensor, parts[0], strict=True):
            pack_into(to, [matrix])
    elif packed:
        pack_into(tensor, parts)
    elif len(parts) == 1:
        tensor.copy_(parts[0])
    else:
        for rows, part in zip(tensor.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part)


class _Arena:
    """On a CPU, one mapping of huge pages, filled in the order of use: a decode step reads it from end to end."""

    def __init__(self, specs: list[TensorSpec], device: torch.device, memory: Callable[[int], Tensor] | None) -> None:
        size = sum(_aligned(_nbytes(spec)) for spec in specs) if device.type == "cpu" else 0
        self._flat = memory(size) if memory else untouched([size], torch.uint8, huge_pages=True)
        self._device = device
        self._end = 0

    def take(self, spec: TensorSpec) -> Tensor:
        if self._device.type != "cpu":
            return torch.empty(_shape(spec), dtype=spec.torch_dtype, device=self._device)
        start = self._end
        self._end = self._end + _aligned(_nbytes(spec))
        return tensor_in(self._flat, start, _shape(spec), spec.torch_dtype)

    def encode(self, parts: list[Tensor], spec: TensorSpec) -> Tensor | None:
        """None if the matrix must keep its 16 bits, and is the next to be taken."""
        size = encode_into(self._flat[self._end :][: _nbytes(spec)], parts)
        return self.take(TensorSpec("uint8", (size,))) if size else None


def _shape(spec: TensorSpec) -> list[int]:
    """A stack starts with the model's own row."""
    return [1 if isinstance(size, str) else size for size in spec.shape]


def _nbytes(spec: TensorSpec) -> int:
    return math.prod(_shape(spec)) * spec.torch_dtype.itemsize


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def tensor_in(flat: Tensor, start: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With a storage of its own, since compilers guard on the offset in the storage and on aliasing."""
    own = torch.from_numpy(flat.numpy()[start : start + math.prod(shape) * dtype.itemsize])
    return own.view(dtype).view(tuple(shape))


def _page_releaser() -> Callable[[Tensor], Any]:
    """A checkpoint is mapped whole, so the pages that we read would count as ours until the last tensor is done."""
    try:
        lines = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return lambda tensor: None
    files = [[int(address, 16) for address in line[0].split("-")] for line in lines if line[4] != "0"]
    madvise = ctypes.CDLL(None).madvise

    def release(tensor: Tensor) -> None:
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = (tensor.data_ptr() + extent * tensor.itemsize) // mmap.PAGESIZE * mmap.PAGESIZE
        if any(low <= start < end <= high for low, high in files):
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)

    return release
