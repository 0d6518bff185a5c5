"""This module keeps a vision encoder's weights in the compile cache.

A start opens the file, and the first image reads it. An open file outlives its entry, so neither
the checkpoint nor the cache need still be there by then.
"""

import os
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from compile_engine.cache.store import Cache
from compile_engine.compiler.stored_weights import WEIGHTS, is_sealed, seal
from compile_engine.errors import CompileEngineError, ErrorInfo
from compile_engine.hf.files.versions import FileVersions
from compile_engine.quant.weight import State, dense

if TYPE_CHECKING:
    from compile_engine.hf.source import ModelSource

EncoderWeights = State | ErrorInfo  # the error says why the checkpoint has no weights that can be used
_FILE = "encoder.pickle"


class StoredEncoder:
    """A stored encoder is an open file, which has the checkpoint's version and then the weights, both pickled."""

    def __init__(self, descriptor: int, weights_offset: int) -> None:
        self._descriptor = descriptor
        self._weights_offset = weights_offset
        weakref.finalize(self, os.close, descriptor)

    def read(self) -> EncoderWeights:
        with open(self._descriptor, "rb", closefd=False) as file:
            if not is_sealed(file):
                raise CompileEngineError("its vision encoder was damaged in the compile cache. Start the engine again")
            file.seek(self._weights_offset)
            return pickle.load(file)  # the cache is private, and holds code anyway


def copy_encoder(source: "ModelSource") -> EncoderWeights:
    """Copies the vision encoder's weights.

    If the checkpoint lacks them, the model still serves text.
    """
    from compile_engine.hf.vision_tower import tower_names

    names = tower_names(source.meta_model)
    try:
        state = source.read_state(names)
        return {name: dense(state[name]).detach().to("cpu", copy=True) for name in names & state.keys()}
    except CompileEngineError as error:
        return ErrorInfo(str(error).replace(source.location or source.name, source.name))


def store_encoder(cache: Cache, key: str, version: FileVersions, read: Callable[[], EncoderWeights]) -> None:
    """Stores what `read` returns, unless the cache has this `version` of the checkpoint.

    Raises OSError if there is no room, and FilesChangedError if the checkpoint has changed by the
    end of the read.
    """
    if open_encoder(cache, key, version):
        return
    weights = read()
    version.check_unchanged()
    nbytes = 0
    if not isinstance(weights, ErrorInfo):
        nbytes = sum(tensor.nbytes for tensor in weights.values())
    with cache.replacing(WEIGHTS, [key, _FILE], version.name, nbytes) as folder, open(folder / _FILE, "wb") as file:
        pickle.dump(version, file)
        pickle.dump(weights, file)
        seal(file)


def open_encoder(cache: Cache, key: str, version: FileVersions) -> StoredEncoder | None:
    """Returns None on a miss."""
    folder = cache.trusted(cache.folder(WEIGHTS, [key, _FILE]))
    if folder is None:
        return None
    with suppress(OSError), open(folder / _FILE, "rb") as file:
        if is_sealed(file) and pickle.load(file) == version:
            cache.touch(folder)
            return StoredEncoder(os.dup(file.fileno()), weights_offset=file.tell())
    return None
