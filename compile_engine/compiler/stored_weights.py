"""This module keeps packed weights in the compile cache, as one file that a start maps.

The file has the weights, a pickled index, the index's SHA-256 and the index's length. The weights
have no checksum, which would take longer than packing them. The file's time is set to a constant
instead, which any write would change.
"""

import hashlib
import mmap
import os
import pickle
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from compile_engine.cache.store import Cache
from compile_engine.compiler.huge_pages import map_into_huge_pages
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.compiler.weights import build_weights, tensor_in
from compile_engine.hf.files.versions import FileVersions
from compile_engine.metadata.graph_inputs import Weight

WEIGHTS = "weights"  # the kind of entry
_FILE = "weights.bin"
_SEALED_MTIME_S = 10**9
_CHECKSUM_BYTES = 32
_LENGTH_BYTES = 8


class _Place(NamedTuple):
    offset: int  # in bytes, from the start of the file
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Index(NamedTuple):
    version: FileVersions  # of the checkpoint
    places: Mapping[Weight, _Place]
    nbytes: int  # of the weights, which the index follows


def store_weights(cache: Cache, key: str, version: FileVersions, config: WorkerConfig) -> None:
    """Packs the weights straight into the file, unless the cache has this `version` of the checkpoint.

    Raises OSError if there is no room, and FilesChangedError if the checkpoint has changed by the
    end of the last read. Nothing is stored then.
    """
    with cache.lock(cache.folder(WEIGHTS, key)), ExitStack() as stack:
        if has_weights(cache, key, version):
            return
        # The size is known only once `build_weights` has read the formats of the checkpoint's
        # tensors.
        allocated: list[tuple[BinaryIO, Tensor]] = []

        def allocate(nbytes: int) -> Tensor:
            folder = stack.enter_context(cache.replacing(WEIGHTS, key, version.name, nbytes))
            file = stack.enter_context(open(folder / _FILE, "w+b"))
            flat = _map_for_writing(file, nbytes)
            allocated.append((file, flat))
            return flat

        weights = build_weights(
            config.spec.weights,
            config.read_state(),
            owned=True,
            device=torch.device("cpu"),
            twelve_bit=config.twelve_bit,
            allocate=allocate,
        )
        version.check_unchanged()
        file, flat = allocated.pop()
        index = _index_of(weights, flat.data_ptr(), version)
        del weights, flat  # which unmaps the file, before it is truncated
        _write_index(file, index)
        seal(file)


def map_weights(cache: Cache, key: str, version: FileVersions, wait: bool = False) -> dict[Weight, Tensor] | None:
    """Returns None on a miss.

    The weights move to memory of their own in a thread, or with `wait`, at once.
    """
    folder = cache.trusted(cache.folder(WEIGHTS, key))
    if folder is None:
        return None
    with suppress(OSError), open(folder / _FILE, "rb") as file:
        index = _read_index(file)
        if index.version == version:
            cache.touch(folder)
            flat = map_into_huge_pages(file.fileno(), index.nbytes, wait)
            # Tied weights have one place, and get one tensor.
            tensors = {
                place: tensor_in(flat, place.offset, place.shape, place.dtype) for place in set(index.places.values())
            }
            return {weight: tensors[place] for weight, place in index.places.items()}
    return None


def has_weights(cache: Cache, key: str, version: FileVersions) -> bool:
    folder = cache.trusted(cache.folder(WEIGHTS, key))
    if folder is None:
        return False
    with suppress(OSError), open(folder / _FILE, "rb") as file:
        return _read_index(file).version == version
    return False


def seal(file: BinaryIO) -> None:
    """Writes the file out, and sets its time to the constant."""
    file.flush()
    os.fsync(file.fileno())
    os.utime(file.fileno(), (_SEALED_MTIME_S, _SEALED_MTIME_S))


def is_sealed(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_mtime == _SEALED_MTIME_S


def _map_for_writing(file: BinaryIO, nbytes: int) -> Tensor:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, nbytes)  # a full disk is an error now, and would be a SIGBUS later
    else:
        file.truncate(nbytes)
    return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)


def _index_of(weights: Mapping[Weight, Tensor], base_address: int, version: FileVersions) -> _Index:
    places = {
        weight: _Place(tensor.data_ptr() - base_address, tuple(tensor.shape), tensor.dtype)
        for weight, tensor in weights.items()
    }
    end_address = max(tensor.data_ptr() + tensor.nbytes for tensor in weights.values())
    return _Index(version, places, nbytes=end_address - base_address)


def _write_index(file: BinaryIO, index: _Index) -> None:
    pickled = pickle.dumps(index)
    file.seek(index.nbytes)
    file.truncate()  # 12-bit weights leave the last bytes unused
    file.write(pickled)
    file.write(hashlib.sha256(pickled).digest())
    file.write(len(pickled).to_bytes(_LENGTH_BYTES))


def _read_index(file: BinaryIO) -> _Index:
    """Raises OSError if the file is damaged."""
    end = file.seek(-(_CHECKSUM_BYTES + _LENGTH_BYTES), os.SEEK_END)
    checksum = file.read(_CHECKSUM_BYTES)
    length = int.from_bytes(file.read(_LENGTH_BYTES))
    if is_sealed(file) and length <= end:
        file.seek(end - length)
        pickled = file.read(length)
        if hashlib.sha256(pickled).digest() == checksum:
            return pickle.loads(pickled)
    raise OSError("the file was changed")
