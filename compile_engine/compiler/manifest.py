"""All that a start needs to know of a model. A warm start reads it from the cache, and so needs no transformers."""

import dataclasses
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache as cache_once
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from compile_engine.cache.eviction import LABEL
from compile_engine.cache.store import Cache, machine, source_digest
from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.compiler.content_digests import content_digest
from compile_engine.compiler.stored_encoder import EncoderWeights, open_encoder
from compile_engine.compiler.stored_weights import has_weights, map_weights
from compile_engine.config import EngineConfig
from compile_engine.errors import CompileEngineError
from compile_engine.hf.files.side_files import SideFiles
from compile_engine.hf.files.versions import FileVersions
from compile_engine.hf.pinned_model import PinnedModel, pin_model
from compile_engine.metadata.graph_inputs import CompileTarget, Weight
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle

_KIND = "manifest"
_FILE = "manifest.pickle"
_LIBRARIES = ("transformers", "tokenizers", "safetensors", "jinja2", "numpy")
_SOURCES = ("metadata", "ops", "passes", "hf", "compiler", "quant", "text", "startup", "frontend", "runner", "cache")
STORED_ROPE_ROWS = 2**18


@dataclass(frozen=True)
class Manifest:
    name: str  # the model's location as the user typed it, or else its type
    has_location: bool
    target: CompileTarget
    compile_info: CompileInfo
    vocab_size: int
    generation_fields: Mapping[str, Any]  # as the checkpoint has them
    config_end_tokens: frozenset[int]  # for a checkpoint that names none elsewhere
    padding_token_id: int | None  # see hf/positions.py
    max_model_len: int | None  # the option, or what a token indexer has made of it
    limit_note: str
    is_capped: bool  # by that indexer, below the model's own length
    rope_lengths: Sequence[int]  # of each table
    revision: str | None
    side_files: SideFiles  # for the processor and the pooling, which are read at their first use
    tokenizer: Tokenizer | None
    bundle: Callable[[], "ModelBundle"]  # for adapters and embeddings. After a warm start, it cannot read weights
    placeholder_ids: frozenset[int] = frozenset()  # the tokens that stand for media, if it takes images
    rope_tables: Sequence[RopeTable] = ()  # up to STORED_ROPE_ROWS
    weights: Mapping[Weight, Tensor] | None = None  # from the cache
    read_encoder: Callable[[], EncoderWeights] | None = None  # if it takes images
    is_warm: bool = False  # whether it was itself read from the cache


class CheckpointKey(NamedTuple):
    """A model on disk with its options, as the cache knows it."""

    pinned: PinnedModel
    key: list[Any]

    @property
    def versions(self) -> list[FileVersions]:
        """The version of the model's files, and then those of any others that the options name."""
        return list(self.pinned.parts.values())


class _Stored(NamedTuple):
    versions: Sequence[FileVersions]
    digests: Sequence[str] | None  # of their content
    code: Mapping[str, tuple[str, int, int]]  # transformers' modules for the model: the file, its size and its time
    weights_key: Any
    has_encoder: bool
    manifest: bytes
    tokenizer: bytes | None  # these two are pickled functions
    bundle: bytes


def identify(model: Any, config: EngineConfig) -> CheckpointKey | None:
    """None for what no manifest can stand for: an object in memory, or code of the user's."""
    if config.model.trust_remote_code or config.passes.extra_passes or config.parallel.executor:
        return None
    pinned = pin_model(model, config)
    template = config.model.chat_template
    is_template_known = not template or pinned.template or "{" in template
    if not pinned.model or (config.model.tokenizer is not None and not pinned.tokenizer) or not is_template_known:
        return None
    places = [files.location for files in pinned.parts.values()]
    # The options that bear on the manifest. The others apply to it.
    options = dataclasses.replace(
        config.model, served_model_name=None, generation_config="auto", tokenizer=None, max_capture_bytes=0
    )
    guarded = config.compile.debug, config.compile.backend is not None, bool(config.compile.warmup_shapes)
    graph = config.passes, config.images.max_images > 0
    checks = os.environ.get("AOTI_RUNTIME_CHECK_INPUTS")
    settings = repr((options, dataclasses.replace(config.device, device="cpu"), graph, guarded, checks))
    key = [places, settings, machine(), [*map(version, _LIBRARIES)], source_digest(*_SOURCES), sys.version]
    return CheckpointKey(pinned, key)


def write_manifest(
    cache: Cache, checkpoint: CheckpointKey, manifest: Manifest, code: Sequence[str], weights_key: Any, *functions: Any
) -> None:
    """`code` names transformers' modules for the model, and `functions` are the last two fields of _Stored."""
    info = manifest.compile_info._replace(traces=0)
    plain = dataclasses.replace(manifest, compile_info=info, tokenizer=None, bundle=None, weights=None)  # type: ignore[arg-type]
    files = {name: _code_version(str(sys.modules[name].__file__)) for name in code}
    has_encoder = bool(info.spec.images.tables)
    digests = _digests(checkpoint)
    stored = _Stored(checkpoint.versions, digests, files, weights_key, has_encoder, pickle.dumps(plain), *functions)
    cache.write(_KIND, checkpoint.key, {_FILE: pickle.dumps(stored), LABEL: os.fsencode(manifest.name)})


def has_manifest(cache: Cache, checkpoint: CheckpointKey) -> bool:
    """Tells whether the cache has all of a manifest under the very stamps that the files have."""
    stored = _stored(cache, checkpoint)
    version = checkpoint.versions[0]
    if stored is None or stored.versions != checkpoint.versions or not has_weights(cache, stored.weights_key, version):
        return False
    return not stored.has_encoder or open_encoder(cache, stored.weights_key, version) is not None


def read_manifest(cache: Cache, checkpoint: CheckpointKey) -> Manifest | None:
    """Returns None on a miss. The result needs none of the checkpoint's files."""
    stored = _stored(cache, checkpoint)
    if stored is None or not _has_same_content(stored, checkpoint):
        return None
    version = stored.versions[0]
    encoder = open_encoder(cache, stored.weights_key, version) if stored.has_encoder else None
    if stored.has_encoder and encoder is None:
        return None
    if (weights := map_weights(cache, stored.weights_key, version)) is None:
        return None
    saved_bundle = stored.bundle
    return dataclasses.replace(
        pickle.loads(stored.manifest),
        name=checkpoint.versions[0].name,  # as it is spelled now
        tokenizer=Tokenizer(pickle.loads(stored.tokenizer)()) if stored.tokenizer else None,
        bundle=cache_once(lambda: pickle.loads(saved_bundle)()),
        weights=weights,
        read_encoder=encoder.read if encoder else None,
        is_warm=True,
    )


def _stored(cache: Cache, checkpoint: CheckpointKey) -> _Stored | None:
    if not (files := cache.read(_KIND, checkpoint.key)):
        return None
    stored: _Stored = pickle.loads(files[_FILE])  # the cache is private, and holds code anyway
    is_same_code = all(os.path.exists(own[0]) and _code_version(own[0]) == own for own in stored.code.values())
    return stored if is_same_code else None


def _has_same_content(stored: _Stored, checkpoint: CheckpointKey) -> bool:
    """Only the content can tell a chmod from a rewrite that has kept the size and the mtime."""
    if stored.versions == checkpoint.versions:
        return True
    if any(old.modified_in(new) for old, new in zip(stored.versions, checkpoint.versions, strict=True)):
        return False
    return stored.digests is not None and stored.digests == _digests(checkpoint)


def _digests(checkpoint: CheckpointKey) -> list[str] | None:
    """Returns None if a file cannot be read, or has changed since it was pinned."""
    try:
        return [content_digest(files) for files in checkpoint.versions]
    except CompileEngineError:
        return None


def _code_version(file: str) -> tuple[str, int, int]:
    return file, os.path.getsize(file), int(os.path.getmtime(file))
