"""This module maps a file, and then copies it to huge pages at the same address while it is in use.

Decoding reads huge pages faster than a file's pages, and the copy is safe from any later damage to
the file.
"""

import ctypes
import mmap
import os
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from compile_engine.runner.memory import MAP_NORESERVE, promised_bytes

_HUGE_PAGE_BYTES = 2 << 20
_CHUNK_BYTES = 32 << 20
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE_FIXED = 3
_libc = ctypes.CDLL(None)


def map_into_huge_pages(descriptor: int, nbytes: int, wait: bool) -> Tensor:
    """Returns the file's first `nbytes`, mapped privately.

    A thread copies them, unless they are few or `wait` is set.

    The caller may close the file at once.
    """
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
    # The file is mapped at a huge page's boundary, within a region that is unmapped with the last
    # tensor.
    region = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE_BYTES, flags=flags | mmap.MAP_ANONYMOUS)
    region_bytes = torch.frombuffer(region, dtype=torch.uint8)
    padding = -region_bytes.data_ptr() % _HUGE_PAGE_BYTES
    flat = region_bytes[padding : padding + nbytes]
    address = flat.data_ptr()
    _mmap(address, nbytes, flags | _MAP_FIXED, descriptor)

    arguments = (weakref.ref(region), address, nbytes, os.dup(descriptor))
    promised_bytes[address] = nbytes  # so that the KV pool does not count on the memory that the copy will take
    if wait or nbytes <= _CHUNK_BYTES:
        _move_to_huge_pages(*arguments)
    else:
        name = "weights of compile_engine"
        threading.Thread(target=_move_to_huge_pages, args=arguments, name=name, daemon=True).start()
    return flat


def _move_to_huge_pages(region: weakref.ref[mmap.mmap], address: int, nbytes: int, descriptor: int) -> None:
    """Moves chunk after chunk, and closes `descriptor`.

    After an error, the rest stays mapped from the file.
    """
    try:
        if not hasattr(_libc, "mremap"):
            return
        for offset in range(0, nbytes, _CHUNK_BYTES):
            held_region = region()  # which keeps it mapped while this chunk moves
            if held_region is None:
                return
            chunk_bytes = min(_CHUNK_BYTES, nbytes - offset)
            _move_chunk(descriptor, offset, chunk_bytes, address + offset)
            promised_bytes[address] = nbytes - offset - chunk_bytes
            del held_region
    except OSError:
        pass
    finally:
        promised_bytes.pop(address, None)
        os.close(descriptor)


def _move_chunk(descriptor: int, offset: int, nbytes: int, destination: int) -> None:
    """Reads a part of the file into fresh huge pages, and puts those at `destination`.

    mremap puts the copy in the place of its original at once, so a step may be reading the weights
    meanwhile.
    """
    span_bytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = _mmap(0, span_bytes + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    padding = -mapping % _HUGE_PAGE_BYTES
    copy = mapping + padding
    try:
        with suppress(OSError):  # the kernel was built without huge pages
            _call_libc("madvise", copy, span_bytes, mmap.MADV_HUGEPAGE)
        buffer = (ctypes.c_char * nbytes).from_address(copy)
        if os.preadv(descriptor, [buffer], offset) != nbytes:
            raise OSError("the file was cut short")
        _call_libc("mremap", copy, span_bytes, span_bytes, _MREMAP_MAYMOVE_FIXED, destination)
    except OSError:
        _call_libc("munmap", mapping, span_bytes + _HUGE_PAGE_BYTES)
        raise
    # The padding on both sides of the copy is still mapped.
    if padding:
        _call_libc("munmap", mapping, padding)
    _call_libc("munmap", copy + span_bytes, _HUGE_PAGE_BYTES - padding)


def _mmap(address: int, nbytes: int, flags: int, descriptor: int = -1) -> int:
    return _call_libc("mmap", address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)


def _call_libc(name: str, *arguments: int) -> int:
    function = _libc[name]
    function.restype = ctypes.c_ssize_t
    result = function(*map(ctypes.c_ssize_t, arguments))
    if result == -1:
        raise OSError(f"{name} failed")
    return result
