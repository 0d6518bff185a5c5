"""A vision encoder's weights in the compile cache. A start opens the file, and the first image reads it.

An open file outlives its entry, so neither the checkpoint nor the cache need still be there by then.
"""

import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from compile_engine.cache.store import Cache
from compile_engine.compiler.stored_weights import WEIGHTS, is_sealed, seal
from compile_engine.errors import CompileEngineError, ErrorInfo
from compile_engine.quant.weight import State

EncoderWeights = State | ErrorInfo  # or why the checkpoint has none that can be used
_FILE = "encoder.pickle"


class StoredEncoder:
    """The file has the checkpoint's version and then the weights, both pickled."""

    def __init__(self, descriptor: int, start: int) -> None:
        self._descriptor = descriptor
        self._start = start
        weakref.finalize(self, os.close, descriptor)

    def read(self) -> EncoderWeights:
        with open(self._descriptor, "rb", closefd=False) as file:
            if not is_sealed(file):
                raise CompileEngineError("its vision encoder was damaged in the compile cache. Start the engine again")
            file.seek(self._start)
            return pickle.load(file)  # the cache is private, and holds code anyway


def store_encoder(cache: Cache, key: Any, label: str, version: Any, read: Callable[[], EncoderWeights]) -> None:
    """Stores what `read` gives, unless the cache has this `version`. Raises OSError if there is no room."""
    if open_encoder(cache, key, version):
        return
    weights = read()
    size = 0 if isinstance(weights, ErrorInfo) else sum(tensor.nbytes for tensor in weights.values())
    with cache.replacing(WEIGHTS, [key, _FILE], label, size) as folder, open(folder / _FILE, "wb") as file:
        pickle.dump(version, file)
        pickle.dump(weights, file)
        seal(file)


def open_encoder(cache: Cache, key: Any, version: Any) -> StoredEncoder | None:
    """Returns None on a miss."""
    with suppress(OSError), ExitStack() as stack:
        if folder := cache.trusted(cache.folder(WEIGHTS, [key, _FILE])):
            file = stack.enter_context(open(folder / _FILE, "rb"))
            if is_sealed(file) and pickle.load(file) == version:
                cache.touch(folder)
                return StoredEncoder(os.dup(file.fileno()), file.tell())
    return None
