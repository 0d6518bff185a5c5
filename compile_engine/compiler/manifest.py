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

from compile_engine.compiler.cache import Cache, machine, source_digest
from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.compiler.eviction import LABEL
from compile_engine.compiler.stored_weights import has_weights, map_weights
from compile_engine.config import EngineConfig
from compile_engine.hf.file_versions import FileVersions, file_versions
from compile_engine.hf.hub import absolute
from compile_engine.metadata.graph_inputs import CompileTarget, Weight
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle

_KIND, _FILE = "manifest", "manifest.pickle"
_LIBRARIES = ("transformers", "tokenizers", "safetensors", "jinja2", "numpy")
_SOURCES = ("metadata", "ops", "passes", "hf", "compiler", "quant", "text", "engine", "runner")
STORED_ROPE_ROWS = 2**18


@dataclass(frozen=True)
class Manifest:
    location: str
    name: str
    target: CompileTarget
    compile_info: CompileInfo
    vocab_size: int
    generation_fields: Mapping[str, Any]  # as the checkpoint has them
    config_end_tokens: frozenset[int]  # for a checkpoint that names none elsewhere
    uncounted: int | None  # see hf/positions.py
    max_model_len: int | None  # the option, or what a token indexer has made of it
    limit_note: str
    is_capped: bool  # by that indexer, below the model's own length
    rope_lengths: Sequence[int]  # of each table
    revision: str | None
    tokenizer: Tokenizer | None
    bundle: Callable[[], "ModelBundle"]  # for adapters and embeddings. After a warm start, it cannot read weights
    placeholder_ids: frozenset[int] = frozenset()  # the tokens that stand for media, if it takes images
    rope_tables: Sequence[RopeTable] = ()  # up to STORED_ROPE_ROWS
    weights: Mapping[Weight, Tensor] | None = None  # from the cache
    is_warm: bool = False  # whether it was itself read from there


class Checkpoint(NamedTuple):
    """A model on disk with its options, as the cache knows it."""

    location: str
    key: list[Any]
    versions: Sequence[FileVersions]  # of the model's files, and then of any others that the options name


class _Stored(NamedTuple):
    versions: Sequence[FileVersions]
    code: Mapping[str, tuple[str, int, int]]  # transformers' modules for the model: the file, its size and its time
    weights_key: Any
    manifest: bytes
    tokenizer: bytes | None  # these two are pickled functions
    bundle: bytes


def identify(model: Any, config: EngineConfig) -> Checkpoint | None:
    """None for what no manifest can stand for: an object in memory, or code of the user's."""
    own, template = config.model, config.model.chat_template
    is_on_disk = isinstance(model, str | os.PathLike) and isinstance(own.tokenizer, str | os.PathLike | None)
    if not is_on_disk or own.trust_remote_code or config.passes.extra_passes or config.parallel.executor:
        return None
    others = [own.tokenizer] if own.tokenizer else []
    others += [template] if template and ("{" not in template or os.path.isfile(template)) else []
    places = [absolute(os.path.expanduser(place)) for place in (model, *others)]
    versions = [file_versions(places[0], own.revision), *map(file_versions, places[1:])]
    # The options that bear on the manifest. The others apply to it.
    options = dataclasses.replace(
        own, served_model_name=None, generation_config="auto", tokenizer=None, max_capture_bytes=0
    )
    guarded = config.compile.debug, config.compile.backend is not None, bool(config.compile.warmup_shapes)
    graph = config.passes, config.images.max_images > 0
    checks = os.environ.get("AOTI_RUNTIME_CHECK_INPUTS")
    settings = repr((options, dataclasses.replace(config.device, device="cpu"), graph, guarded, checks))
    key = [places, settings, machine(), [*map(version, _LIBRARIES)], source_digest(*_SOURCES), sys.version]
    found = [files for files in versions if files]
    return Checkpoint(os.path.expanduser(model), key, found) if len(found) == len(versions) else None


def write_manifest(
    cache: Cache, checkpoint: Checkpoint, manifest: Manifest, code: Sequence[str], weights_key: Any, *functions: Any
) -> None:
    """`code` names transformers' modules for the model, and `functions` are the last two fields of _Stored."""
    info = manifest.compile_info._replace(traces=0)
    plain = dataclasses.replace(manifest, compile_info=info, tokenizer=None, bundle=None, weights=None)  # type: ignore[arg-type]
    files = {name: _code_version(str(sys.modules[name].__file__)) for name in code}
    stored = _Stored(checkpoint.versions, files, weights_key, pickle.dumps(plain), *functions)
    cache.write(_KIND, checkpoint.key, {_FILE: pickle.dumps(stored), LABEL: os.fsencode(checkpoint.location)})


def has_manifest(cache: Cache, checkpoint: Checkpoint) -> bool:
    stored = _stored(cache, checkpoint)
    return stored is not None and has_weights(cache, stored.weights_key, checkpoint.versions[0])


def read_manifest(cache: Cache, checkpoint: Checkpoint) -> Manifest | None:
    stored = _stored(cache, checkpoint)
    if stored is None:
        return None
    if (weights := map_weights(cache, stored.weights_key, checkpoint.versions[0])) is None:
        return None
    tokenizer, saved = Tokenizer(pickle.loads(stored.tokenizer)()) if stored.tokenizer else None, stored.bundle
    names = dict.fromkeys(("location", "name"), checkpoint.location)  # as it is spelled now
    bundle = cache_once(lambda: pickle.loads(saved)())
    return dataclasses.replace(
        pickle.loads(stored.manifest), **names, tokenizer=tokenizer, bundle=bundle, weights=weights, is_warm=True
    )


def _stored(cache: Cache, checkpoint: Checkpoint) -> _Stored | None:
    if not (files := cache.read(_KIND, checkpoint.key)):
        return None
    stored: _Stored = pickle.loads(files[_FILE])  # the cache is private, and holds code anyway
    is_same_code = all(os.path.exists(own[0]) and _code_version(own[0]) == own for own in stored.code.values())
    return stored if is_same_code and stored.versions == checkpoint.versions else None


def _code_version(file: str) -> tuple[str, int, int]:
    return file, os.path.getsize(file), int(os.path.getmtime(file))
