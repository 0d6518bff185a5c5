"""This module reads a GGUF file, or the parts of a split one. It checks every count, offset and size before use."""

import math
import mmap
import re
import struct
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.ops.quantization.weight_format import Codes
from compile_engine.quant.ggml import REFUSED_TYPES, TYPES, BlockType
from compile_engine.quant.weight import Matrix, QuantizedWeight, Rows

_SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# These are GGUF's numbers for the types of values. A scalar has its code for `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_UINT32 = "I"
_UINT64 = "Q"
_SIGNATURE = b"GGUF"
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")
_MAX_DIMS = 4
_MAX_ITEMS = 1 << 22


class GGUFTensor(NamedTuple):
    label: str  # for errors
    shape: tuple[int, ...]  # in torch's order
    type: BlockType
    data: Tensor  # the mapped bytes
    scales: Tensor | None = None  # a factor for each matrix in it

    def floats(self) -> Tensor:
        """Returns the values: a view of the file if they are floats there, and otherwise dequantized to float32."""
        if self.type.dtype:
            return self.data.view(self.type.dtype).view(self.shape)
        return self.weight().dequantize().view(self.shape)

    def weight(self) -> QuantizedWeight:
        """Returns the tensor without decoding it. Dimensions before the last two count experts."""
        in_features = self.shape[-1]
        out_features = self.shape[-2] if len(self.shape) > 1 else 1
        blocks_by_expert = self.data.view(-1, out_features, in_features // self.type.weights, self.type.nbytes)

        def decode(expert: int, rows: Rows) -> Codes:
            codes = self.type.decode(blocks_by_expert[expert][rows])
            return codes if self.scales is None else codes.times(float(self.scales[expert]))

        experts = []
        for expert, blocks in enumerate(blocks_by_expert):
            matrix = Matrix(
                label=self.label,
                out_features=out_features,
                in_features=in_features,
                decode=partial(decode, expert),
                sources=[blocks],
            )
            experts.append([matrix])
        return QuantizedWeight(experts, is_stack=len(self.shape) > 2)


class GGUFFile(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GGUFTensor]


def split_names(name: str) -> list[str]:
    """Returns the file names of all parts of a split file, from that of any part. Any other name stands alone."""
    suffix = _SPLIT_SUFFIX.search(name)
    if not suffix:
        return [name]
    stem = name[: suffix.start()]
    num_parts = max(int(suffix[2]), 1)
    return [f"{stem}-{number:05d}-of-{suffix[2]}.gguf" for number in range(1, num_parts + 1)]


def read_gguf(path: Path) -> GGUFFile:
    """Maps a file, or all parts of a split one, whose path and metadata are then those of the first part."""
    paths = [path.with_name(name) for name in split_names(path.name)]
    if not paths[0].exists():
        paths = [path]
    parts = [_read_part(part_path) for part_path in paths]
    first, *later_parts = parts
    tensors: dict[str, GGUFTensor] = {}
    for part in parts:
        tensors.update(part.tensors)

    stated_parts = first.metadata.get("split.count") or 1
    stated_tensors = first.metadata.get("split.tensors.count", len(tensors))
    parts_agree = all(part.metadata.get("split.count") == stated_parts for part in later_parts)
    if stated_parts != len(parts) or stated_tensors != len(tensors) or not parts_agree:
        raise CompileEngineError(
            f"{path} is one of {stated_parts} parts with {stated_tensors} tensors, "
            f"but {len(parts)} with {len(tensors)} were found. "
            "The parts must stand side by side, under their own names."
        )
    for number, part in enumerate(later_parts, 1):
        # Only the first part's metadata is used, so a later one may say nothing else.
        expected = first.metadata | {"split.no": number}
        for key, value in part.metadata.items():
            if key != "general.alignment" and value != expected.get(key):
                raise CompileEngineError(f"{part.path} is no part of {first.path}: its {key!r} does not fit.")
    return first._replace(tensors=_with_scales(tensors))


def _with_scales(tensors: dict[str, GGUFTensor]) -> dict[str, GGUFTensor]:
    """Moves each `X.scale` of an FP4 or FP8 matrix into `X.weight`, and drops the scales of activations and caches."""
    result = {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        scale_name = name.removesuffix("weight") + "scale"
        if tensor.type.takes_scale and scale_name in result:
            scale = result.pop(scale_name)
            if math.prod(scale.shape) != math.prod(tensor.shape[:-2]):
                raise UnsupportedModelError(f"{scale.label} must have one number for each matrix of {name!r}.")
            result[name] = tensor._replace(scales=scale.floats().flatten())
    return result


def _read_part(path: Path) -> GGUFFile:
    try:
        with path.open("rb") as stream:
            if stream.read(len(_SIGNATURE)) != _SIGNATURE:
                raise ValueError("it does not begin with GGUF's signature")
            mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)
            return _Reader(path, mapping).read_file()
    except OSError as error:
        raise CompileEngineError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise CompileEngineError(f"{path} is truncated or damaged: {error}.") from None


class _TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: BlockType
    offset: int  # in bytes, from the start of the tensors' data


class _Reader:
    """A _Reader parses one mapped file, from after its signature. It raises ValueError if the file is damaged."""

    def __init__(self, path: Path, mapping: mmap.mmap) -> None:
        self._path = path
        self._mapping = mapping
        self._position = len(_SIGNATURE)

    def read_file(self) -> GGUFFile:
        version = self._number(_UINT32)
        if version not in (2, 3):
            problem = "is big-endian" if version >> 16 else f"has GGUF version {version}"
            raise UnsupportedModelError(f"{self._path} {problem}. Little-endian versions 2 and 3 are supported.")
        num_tensors = self._count()
        num_keys = self._count()
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._string()
            if key in metadata:
                raise ValueError(f"the key {key!r} is there twice")
            metadata[key] = self._value()
        infos = [self._tensor_info() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 4 or alignment & (alignment - 1):
            raise ValueError("its alignment is not a power of two")
        return GGUFFile(self._path, metadata, self._map_tensors(infos, alignment))

    def _map_tensors(self, infos: list[_TensorInfo], alignment: int) -> dict[str, GGUFTensor]:
        """Returns the tensors, whose data begins at the first aligned byte after the header."""
        data_start = self._position + (-self._position % alignment)
        file_bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)
        tensors = {}
        previous_end = data_start
        for info in sorted(infos, key=lambda info: info.offset):
            start = data_start + info.offset
            end = start + math.prod(info.shape) // info.type.weights * info.type.nbytes
            if start < previous_end or info.offset % alignment or info.name in tensors:
                raise ValueError(f"the tensor {info.name!r} is misplaced, or there twice")
            if end > len(file_bytes):
                raise ValueError(f"the tensor {info.name!r} ends at byte {end}, and the file at {len(file_bytes)}")
            label = f"{info.name!r} in {self._path}"
            tensors[info.name] = GGUFTensor(label, info.shape, info.type, file_bytes[start:end])
            previous_end = end
        return tensors

    def _tensor_info(self) -> _TensorInfo:
        name = self._string()
        num_dims = self._number(_UINT32)
        if not 1 <= num_dims <= _MAX_DIMS:
            raise ValueError(f"the tensor {name!r} has {num_dims} dimensions")
        shape = tuple(reversed(self._numbers(_UINT64, num_dims)))
        type_number = self._number(_UINT32)
        offset = self._number(_UINT64)
        if type_number not in TYPES:
            type_name = REFUSED_TYPES.get(type_number, type_number)
            supported = ", ".join(block_type.name for block_type in TYPES.values())
            raise UnsupportedModelError(
                f"{name!r} in {self._path} has the type {type_name}, which is not supported. These are: {supported}."
            )
        block_type = TYPES[type_number]
        if not all(shape) or shape[-1] % block_type.weights:
            raise ValueError(f"the tensor {name!r} of shape {list(shape)} is not whole blocks of {block_type.name}")
        return _TensorInfo(name, shape, block_type, offset)

    def _advance(self, nbytes: int) -> int:
        """Moves past so many bytes, and returns where they begin."""
        start = self._position
        if nbytes > len(self._mapping) - start:
            raise ValueError(f"its header runs past its end, at byte {start}")
        self._position += nbytes
        return start

    def _numbers(self, code: str, count: int) -> list[Any]:
        start = self._advance(count * struct.calcsize(code))
        return list(struct.unpack_from(f"<{count}{code}", self._mapping, start))

    def _number(self, code: str) -> Any:
        start = self._advance(struct.calcsize(code))
        return struct.unpack_from(f"<{code}", self._mapping, start)[0]

    def _count(self) -> int:
        start = self._position
        count = self._number(_UINT64)
        if count > _MAX_ITEMS:
            raise ValueError(f"it counts {count} items at byte {start}")
        return count

    def _string(self) -> str:
        start = self._advance(self._number(_UINT64))
        return self._mapping[start : self._position].decode(errors="replace")

    def _value(self) -> Any:
        value_type = self._number(_UINT32)
        if value_type == _STRING:
            return self._string()
        if value_type != _ARRAY:
            return self._number(self._scalar_code(value_type))
        item_type = self._number(_UINT32)
        count = self._count()
        if item_type == _STRING:
            return [self._string() for _ in range(count)]
        return self._numbers(self._scalar_code(item_type), count)

    def _scalar_code(self, value_type: int) -> str:
        if value_type not in _SCALARS:
            raise ValueError(f"a value before byte {self._position} has the unknown type {value_type}")
        return _SCALARS[value_type]
