"""This module keeps a model's manifest in the compile cache, with all else that a warm start needs."""

import dataclasses
import functools
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

from torch import Tensor

from compile_engine.cache.eviction import LABEL
from compile_engine.cache.store import Cache, machine, source_digest
from compile_engine.compiler.content_digests import content_digest
from compile_engine.compiler.manifest import Manifest, ModelAssets
from compile_engine.compiler.stored_encoder import open_encoder
from compile_engine.compiler.stored_weights import has_weights, map_weights
from compile_engine.config import DRAFT_METHODS, EngineConfig
from compile_engine.errors import CompileEngineError
from compile_engine.hf.files.versions import FileVersions, pin_files
from compile_engine.hf.pinned_model import PinnedModel, pin_model
from compile_engine.metadata.graph_inputs import Weight
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.text.tokenizer import Tokenizer

STORED_ROPE_ROWS = 2**18

_KIND = "manifest"
_FILE = "manifest.pickle"
_LIBRARIES = ("transformers", "tokenizers", "safetensors", "jinja2", "numpy")
# Our packages and modules that compute a part of the entry, or whose classes are pickled in it.
_SOURCES = (
    "cache",
    "compiler",
    "config",
    "errors",
    "files",
    "hf",
    "metadata",
    "ops",
    "passes",
    "quant",
    "runner",
    "startup",
    "text",
)


class CheckpointKey(NamedTuple):
    """A checkpoint key stands for a model on disk and its options, in the compile cache."""

    pinned: PinnedModel
    key: list[Any]

    @property
    def versions(self) -> list[FileVersions]:
        """Returns the version of the model's files, and then those of any others that the options name."""
        return list(self.pinned.parts.values())

    @property
    def model_files(self) -> FileVersions:
        return self.versions[0]


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    """A saved model is what a cold start leaves for a warm one."""

    manifest: Manifest
    rope_tables: Sequence[RopeTable]  # with up to STORED_ROPE_ROWS rows each
    make_tokenizer: bytes | None  # a pickled function that returns what a Tokenizer wraps
    make_bundle: bytes  # a pickled function that returns the ModelBundle; unpickling it imports transformers


@dataclass(frozen=True, kw_only=True)
class CachedModel:
    """A cached model is what a warm start gets from the cache.

    It needs none of the checkpoint's files.
    """

    manifest: Manifest
    assets: ModelAssets
    packed_weights: Mapping[Weight, Tensor]
    rope_tables: Sequence[RopeTable]


class _CodeStamp(NamedTuple):
    path: str
    size: int
    mtime_s: int

    @classmethod
    def of(cls, path: str) -> "_CodeStamp":
        return cls(path, os.path.getsize(path), int(os.path.getmtime(path)))

    @property
    def is_current(self) -> bool:
        return os.path.exists(self.path) and self.of(self.path) == self


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """An entry says what its saved model was made from.

    The model is unpickled only if all that still holds.
    """

    versions: Sequence[FileVersions]
    content_digests: Sequence[str] | None
    model_code: Sequence[_CodeStamp]  # of transformers' modules for the model
    weights_key: str
    has_encoder: bool
    pickled_model: bytes


def identify(model: Any, config: EngineConfig) -> CheckpointKey | None:
    """Returns None for what no manifest can stand for: an object in memory, or code of the user's."""
    if config.model.trust_remote_code or config.passes.extra_passes or config.parallel.executor:
        return None
    pinned = pin_model(model, config)
    if not pinned.model:
        return None
    if config.model.tokenizer is not None and not pinned.tokenizer:
        return None
    template = config.model.chat_template
    if template and not pinned.template and "{" not in template:  # it is neither a file nor a template's text
        return None
    key = [
        [files.location for files in pinned.parts.values()],
        pinned.weights_key,
        _options_key(config),
        machine(),
        [version(library) for library in _LIBRARIES],
        source_digest(*_SOURCES),
        sys.version,
    ]
    return CheckpointKey(pinned, key)


def _drafter_key(speculative: str) -> Any:
    """Returns what tells two drafters apart. A head's config says which of the served model's layers it reads."""
    files = None if speculative in DRAFT_METHODS else pin_files(speculative, with_weights=False)
    if files is None:
        return speculative
    return files.commit or files.stamps


def _options_key(config: EngineConfig) -> str:
    """Spells the options that shape a manifest or the packed weights.

    The others are applied after those are read.
    """
    model_options = dataclasses.replace(
        config.model,
        served_model_name=None,
        generation_config="auto",
        tokenizer=None,
        max_capture_bytes=0,
    )
    options = (
        model_options,
        dataclasses.replace(config.device, device="cpu"),
        config.passes,
        config.images.max_images > 0,
        # These give recurrent layers their tapes, and a draft head its hook points.
        _drafter_key(config.speculation_on("cpu").as_text),
        config.speculation.num_speculative_tokens,
        # Each of these rules out 12-bit weights.
        config.compile.debug,
        config.compile.backend is not None,
        bool(config.compile.warmup_shapes),
        os.environ.get("AOTI_RUNTIME_CHECK_INPUTS"),
    )
    return repr(options)


def write_manifest(
    cache: Cache, checkpoint: CheckpointKey, model: SavedModel, *, weights_key: str, module_names: Sequence[str]
) -> None:
    """Stores a model whose weights are under `weights_key`.

    An edit to one of `module_names` makes it a miss.
    """
    entry = _Entry(
        versions=checkpoint.versions,
        content_digests=_content_digests(checkpoint),
        model_code=[_CodeStamp.of(str(sys.modules[name].__file__)) for name in module_names],
        weights_key=weights_key,
        has_encoder=bool(model.manifest.spec.images.tables),
        pickled_model=pickle.dumps(model),
    )
    cache.write(_KIND, checkpoint.key, {_FILE: pickle.dumps(entry), LABEL: os.fsencode(model.manifest.name)})


def has_manifest(cache: Cache, checkpoint: CheckpointKey) -> bool:
    """Tells whether the cache has all that a warm start needs, under the very stamps that the files have."""
    entry = _read_entry(cache, checkpoint)
    if entry is None or entry.versions != checkpoint.versions:
        return False
    if not has_weights(cache, entry.weights_key, checkpoint.model_files):
        return False
    return not entry.has_encoder or open_encoder(cache, entry.weights_key, checkpoint.model_files) is not None


def read_manifest(cache: Cache, checkpoint: CheckpointKey) -> CachedModel | None:
    """Returns None on a miss."""
    entry = _read_entry(cache, checkpoint)
    if entry is None or not _has_same_content(entry, checkpoint):
        return None
    stored_files = entry.versions[0]
    read_encoder = None
    if entry.has_encoder:
        encoder = open_encoder(cache, entry.weights_key, stored_files)
        if encoder is None:
            return None
        read_encoder = encoder.read
    packed_weights = map_weights(cache, entry.weights_key, stored_files)
    if packed_weights is None:
        return None

    saved: SavedModel = pickle.loads(entry.pickled_model)
    tokenizer = None
    if saved.make_tokenizer:
        tokenizer = Tokenizer(_call_pickled(saved.make_tokenizer))
    bundle = functools.cache(functools.partial(_call_pickled, saved.make_bundle))
    return CachedModel(
        # The user may have spelled the location in another way this time.
        manifest=dataclasses.replace(saved.manifest, location=checkpoint.model_files.name),
        assets=ModelAssets(tokenizer=tokenizer, bundle=bundle, read_encoder=read_encoder),
        packed_weights=packed_weights,
        rope_tables=saved.rope_tables,
    )


def _call_pickled(function: bytes) -> Any:
    return pickle.loads(function)()


def _read_entry(cache: Cache, checkpoint: CheckpointKey) -> _Entry | None:
    files = cache.read(_KIND, checkpoint.key)
    if not files:
        return None
    entry: _Entry = pickle.loads(files[_FILE])  # the cache is private, and holds code anyway
    if not all(stamp.is_current for stamp in entry.model_code):
        return None
    return entry


def _has_same_content(entry: _Entry, checkpoint: CheckpointKey) -> bool:
    if entry.versions == checkpoint.versions:
        return True
    if any(old.modified_in(new) for old, new in zip(entry.versions, checkpoint.versions, strict=True)):
        return False
    # Only the content can tell a chmod from a rewrite that has kept the size and the mtime.
    return entry.content_digests is not None and entry.content_digests == _content_digests(checkpoint)


def _content_digests(checkpoint: CheckpointKey) -> list[str] | None:
    """Returns None if a file cannot be read, or has changed since it was pinned."""
    try:
        return [content_digest(files) for files in checkpoint.versions]
    except CompileEngineError:
        return None
