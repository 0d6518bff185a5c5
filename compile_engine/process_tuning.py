"""These functions tune Python's cycle collector and the C library's allocator, for a quick start and a lean server."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_M_ARENA_MAX = -8  # as in glibc's malloc.h
_CORES_PER_ARENA = 4


@contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the cycle collector, which would spend a fifth of an import's time on objects that stay."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # These move the objects to the oldest generation, which spares them two scans.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


@contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Hides the objects so far from the collector. A full collection over torch and transformers takes 0.3 s."""
    if gc.get_freeze_count():  # the program has frozen its own, and it is not for us to thaw them
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def limit_malloc_arenas() -> None:
    """Has new threads share glibc's arenas, unless the environment sets their number.

    An arena keeps up to 64 MiB of freed memory, and by default each core has eight. So a server's
    memory would grow whenever a large request first fell to another of its threads.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt(_M_ARENA_MAX, max((os.cpu_count() or 1) // _CORES_PER_ARENA, 2))
