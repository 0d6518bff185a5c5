"""Packed weights in the compile cache, as one file that a start maps.

The file has the weights, a pickled layout, its SHA-256 and its length. The weights have no checksum, which would take
longer than packing them. The file's time is set to a constant instead, which any write would change.
"""

import ctypes
import hashlib
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import torch
from torch import Tensor

from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.compiler.weights import build_weights, tensor_in
from compile_engine.metadata.graph_inputs import Weight
from compile_engine.runner.memory import MAP_NORESERVE, promised_bytes

WEIGHTS = "weights"  # the kind of entry
_FILE = "weights.bin"
_UNTOUCHED_S = 10**9
_TRAILER_BYTES = 32 + 8
_HUGE_PAGE = 2 << 20
_CHUNK = 32 << 20
_MAP_FIXED = 0x10
_MOVE_TO_FIXED = 3
_libc = ctypes.CDLL(None)


def store_weights(
    cache: Cache, key: Any, label: str, version: Any, config: WorkerConfig, check_unchanged: Callable[[], None]
) -> None:
    """Packs them into the file, unless it has this `version` of the checkpoint. Raises OSError if there is no room.

    Nothing is stored if `check_unchanged`, which is called after the last read, raises an error.
    """
    with cache.lock(cache.folder(WEIGHTS, key)), ExitStack() as stack:
        if has_weights(cache, key, version):
            return
        opened: list[tuple[BinaryIO, Tensor]] = []

        def memory(size: int) -> Tensor:
            file = stack.enter_context(
                open(stack.enter_context(cache.replacing(WEIGHTS, key, label, size)) / _FILE, "w+b")
            )
            # A full disk is an error now, and would be a SIGBUS later.
            os.posix_fallocate(file.fileno(), 0, size) if hasattr(os, "posix_fallocate") else file.truncate(size)
            opened.append((file, torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)))
            return opened[0][1]

        how = torch.device("cpu"), config.twelve_bit, memory
        built = build_weights(config.spec.weights, config.read_state(), True, *how)
        check_unchanged()
        file, flat = opened.pop()
        places = {source: (x.data_ptr() - flat.data_ptr(), tuple(x.shape), x.dtype) for source, x in built.items()}
        layout = pickle.dumps((version, places))
        end = max(x.data_ptr() + x.nbytes for x in built.values()) - flat.data_ptr()
        del built, flat  # which unmaps them
        file.truncate(file.seek(end))
        file.write(layout + hashlib.sha256(layout).digest() + len(layout).to_bytes(8))
        seal(file)


def seal(file: BinaryIO) -> None:
    """Writes the file out, and sets its time to the constant."""
    file.flush()
    os.fsync(file.fileno())
    os.utime(file.fileno(), (_UNTOUCHED_S, _UNTOUCHED_S))


def is_sealed(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_mtime == _UNTOUCHED_S


def map_weights(cache: Cache, key: Any, version: Any, wait: bool = False) -> dict[Weight, Tensor] | None:
    """None on a miss. They move to memory of their own in a thread, or if `wait`, at once."""
    with suppress(OSError), ExitStack() as stack:
        if not (folder := cache.trusted(cache.folder(WEIGHTS, key))):
            return None
        file = stack.enter_context(open(folder / _FILE, "rb"))
        size, stored, places = _layout(file)
        if stored != version:
            return None
        cache.touch(folder)
        region, flat = _mapped(file, size)
        promised_bytes[flat.data_ptr()] = size
        stack.callback(promised_bytes.pop, flat.data_ptr(), None)
        moving = weakref.ref(region), flat.data_ptr(), size, stack.pop_all(), file
        if wait or size <= _CHUNK:
            _move_to_huge_pages(*moving)
        else:
            threading.Thread(
                target=_move_to_huge_pages, args=moving, name="weights of compile_engine", daemon=True
            ).start()
        distinct = {place: tensor_in(flat, *place) for place in set(places.values())}
        return {source: distinct[place] for source, place in places.items()}
    return None


def has_weights(cache: Cache, key: Any, version: Any) -> bool:
    with suppress(OSError):
        if folder := cache.trusted(cache.folder(WEIGHTS, key)):
            with open(folder / _FILE, "rb") as file:
                return _layout(file)[1] == version
    return False


def _layout(file: BinaryIO) -> tuple[int, Any, dict[Weight, Any]]:
    """The weights' size, the checkpoint's version and each weight's place. Raises OSError if the file is damaged."""
    end = file.seek(-_TRAILER_BYTES, os.SEEK_END)
    digest = file.read(32)
    length = int.from_bytes(file.read())
    size = file.seek(max(end - length, 0))
    if not is_sealed(file) or length > end or hashlib.sha256(layout := file.read(length)).digest() != digest:
        raise OSError("the file was changed")
    version, places = pickle.loads(layout)
    return size, version, places


def _mapped(file: BinaryIO, size: int) -> tuple[mmap.mmap, Tensor]:
    """Privately, at a huge page's boundary, within a region that is unmapped with the last tensor."""
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
    region = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=flags | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    flat = whole[-whole.data_ptr() % _HUGE_PAGE :][:size]
    _map(flat.data_ptr(), size, flags | _MAP_FIXED, file.fileno())
    return region, flat


def _map(address: int, size: int, flags: int, descriptor: int = -1) -> int:
    return _call("mmap", address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)


def _call(name: str, *arguments: int) -> int:
    function = _libc[name]
    function.restype = ctypes.c_ssize_t
    if (result := function(*map(ctypes.c_ssize_t, arguments))) == -1:
        raise OSError(f"{name} failed")
    return result


def _move_to_huge_pages(
    region: weakref.ref[mmap.mmap], address: int, size: int, closing: ExitStack, file: BinaryIO
) -> None:
    """Decoding reads huge pages faster than a file's, and they are safe from any later damage to the file.

    mremap puts each copy in the place of its original at once, so a step may be reading them meanwhile.
    """
    with closing, suppress(OSError):
        for start in range(0, size if hasattr(_libc, "mremap") else 0, _CHUNK):
            if (alive := region()) is None:  # which also keeps it mapped through this turn
                return
            count = min(_CHUNK, size - start)
            span = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
            fresh = _map(0, span + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            before = -fresh % _HUGE_PAGE
            try:
                with suppress(OSError):  # a kernel built without them
                    _call("madvise", fresh + before, span, mmap.MADV_HUGEPAGE)
                if os.preadv(file.fileno(), [(ctypes.c_char * count).from_address(fresh + before)], start) != count:
                    raise OSError("the file was cut short")
                _call("mremap", fresh + before, span, span, _MOVE_TO_FIXED, address + start)
            except OSError:
                _call("munmap", fresh, span + _HUGE_PAGE)
                raise
            for edge, length in ((fresh, before), (fresh + before + span, _HUGE_PAGE - before)):
                if length:
                    _call("munmap", edge, length)
            promised_bytes[address] = size - start - count
            del alive
