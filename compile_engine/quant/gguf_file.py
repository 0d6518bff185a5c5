"""Reads a GGUF file, or the parts of a split one. Every count, offset and size is checked before it is used."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.quant.ggml import REFUSED_TYPES, TYPES, BlockType
from compile_engine.quant.weight import Matrix, QuantizedWeight

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_MAX_DIMS = 4
_MAX_ITEMS = 1 << 22


class GGUFTensor(NamedTuple):
    label: str
    shape: tuple[int, ...]  # in torch's order
    type: BlockType
    data: Tensor  # the mapped bytes

    def floats(self) -> Tensor:
        if self.type.dtype:
            return self.data.view(self.type.dtype).view(self.shape)
        return self._replace(shape=(math.prod(self.shape[:-1]), self.shape[-1])).weight().dequantize().view(self.shape)

    def weight(self) -> QuantizedWeight:
        *_, rows, depth = 1, *self.shape
        blocks = self.data.view(-1, rows, depth // self.type.weights, self.type.nbytes)

        def matrix(own: Tensor) -> Matrix:
            return Matrix(self.label, rows, depth, lambda index: self.type.decode(own[index]), [own])

        return QuantizedWeight([[matrix(own)] for own in blocks], is_stack=len(self.shape) > 2)


class GGUFFile(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GGUFTensor]


def split_names(name: str) -> list[str]:
    """All parts, from the name of any."""
    if not (found := SPLIT.search(name)):
        return [name]
    return [f"{name[: found.start()]}-{n:05d}-of-{found[2]}.gguf" for n in range(1, max(int(found[2]), 1) + 1)]


def read_gguf(path: Path) -> GGUFFile:
    paths = [path.with_name(name) for name in split_names(path.name)]
    first, *others = parts = [_read_part(part) for part in (paths if paths[0].exists() else [path])]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    count = first.metadata.get("split.count") or 1
    total = first.metadata.get("split.tensors.count", len(tensors))
    if (
        count != len(parts)
        or total != len(tensors)
        or any(part.metadata.get("split.count") != count for part in others)
    ):
        problem = f"is one of {count} parts with {total} tensors, but {len(parts)} with {len(tensors)} were found"
        raise CompileEngineError(f"{path} {problem}. The parts must stand side by side, under their own names.")
    for number, part in enumerate(others, 1):
        # Only the first part's metadata is used, so a later one may say nothing else.
        expected = first.metadata | {"split.no": number}
        for key, value in part.metadata.items():
            if key != "general.alignment" and value != expected.get(key):
                raise CompileEngineError(f"{part.path} is no part of {first.path}: its {key!r} does not fit.")
    return first._replace(tensors=tensors)


def _read_part(path: Path) -> GGUFFile:
    try:
        with path.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ValueError("it does not begin with GGUF's signature")
            return _Reader(path, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY)).file()
    except OSError as error:
        raise CompileEngineError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise CompileEngineError(f"{path} is truncated or damaged: {error}.") from None


class _Reader:
    def __init__(self, path: Path, pages: mmap.mmap) -> None:
        self._path = path
        self._pages = pages
        self._at = 4

    def file(self) -> GGUFFile:
        if (version := self._number("I")) not in (2, 3):
            problem = "is big-endian" if version >> 16 else f"has GGUF version {version}"
            raise UnsupportedModelError(f"{self._path} {problem}. Little-endian versions 2 and 3 are supported.")
        num_tensors = self._count()
        num_keys = self._count()
        metadata: dict[str, Any] = {}
        for _ in range(num_keys):
            key = self._string()
            if key in metadata:
                raise ValueError(f"the key {key!r} is there twice")
            metadata[key] = self._value(self._number("I"))
        entries = [self._entry() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 4 or alignment & alignment - 1:
            raise ValueError("its alignment is not a power of two")
        start = self._at + -self._at % alignment
        end = 0
        tensors = {}
        data = torch.frombuffer(self._pages, dtype=torch.uint8)
        for offset, name, shape, kind in sorted(entries, key=lambda entry: entry[0]):
            size = math.prod(shape) // kind.weights * kind.nbytes
            if offset < end or offset % alignment or name in tensors:
                raise ValueError(f"the tensor {name!r} is misplaced, or there twice")
            if start + (end := offset + size) > len(data):
                raise ValueError(f"the tensor {name!r} ends at byte {start + end}, and the file at {len(data)}")
            tensors[name] = GGUFTensor(f"{name!r} in {self._path}", shape, kind, data[start + offset : start + end])
        return GGUFFile(self._path, metadata, tensors)

    def _entry(self) -> tuple[int, str, tuple[int, ...], BlockType]:
        name = self._string()
        dims = self._number("I")
        if not 1 <= dims <= _MAX_DIMS:
            raise ValueError(f"the tensor {name!r} has {dims} dimensions")
        shape = tuple(self._numbers("Q", dims)[::-1])
        number = self._number("I")
        offset = self._number("Q")
        if number not in TYPES:
            known = ", ".join(kind.name for kind in TYPES.values())
            problem = f"has the type {REFUSED_TYPES.get(number, number)}, which is not supported. These are: {known}"
            raise UnsupportedModelError(f"{name!r} in {self._path} {problem}.")
        if not all(shape) or shape[-1] % TYPES[number].weights:
            raise ValueError(f"the tensor {name!r} of shape {list(shape)} is not whole blocks of {TYPES[number].name}")
        return offset, name, shape, TYPES[number]

    def _take(self, size: int) -> int:
        if size > len(self._pages) - self._at:
            raise ValueError(f"its header runs past its end, at byte {self._at}")
        self._at += size
        return self._at - size

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack_from(f"<{count}{code}", self._pages, self._take(count * struct.calcsize(code))))

    def _number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._pages, self._take(struct.calcsize(code)))[0]

    def _count(self) -> int:
        if (count := self._number("Q")) > _MAX_ITEMS:
            raise ValueError(f"it counts {count} items at byte {self._at - 8}")
        return count

    def _string(self) -> str:
        start = self._take(self._number("Q"))
        return self._pages[start : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        count = None
        if kind == _ARRAY:
            kind = self._number("I")
            count = self._count()
        if kind == _STRING:
            return self._string() if count is None else [self._string() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value before byte {self._at} has the unknown type {kind}")
        return self._number(_SCALARS[kind]) if count is None else self._numbers(_SCALARS[kind], count)
