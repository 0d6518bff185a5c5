"""This module stores what a cold start has made, so that the next start is a warm one."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from compile_engine.cache.store import Cache, digest, source_digest
from compile_engine.compiler.build import ModelBundle
from compile_engine.compiler.kernels import load_model_kernels
from compile_engine.compiler.stored_encoder import EncoderWeights, copy_encoder, open_encoder, store_encoder
from compile_engine.compiler.stored_manifest import (
    STORED_ROPE_ROWS,
    CheckpointKey,
    SavedModel,
    has_manifest,
    write_manifest,
)
from compile_engine.compiler.stored_weights import map_weights, store_weights
from compile_engine.config import EngineConfig
from compile_engine.errors import first_line, logger
from compile_engine.hf.draft_heads.head import DraftHead
from compile_engine.hf.meta_model import saved_structure
from compile_engine.hf.tokenizer import saved_form
from compile_engine.metadata.graph_inputs import Task, Weight
from compile_engine.startup.cold_start import TracedModel, worker_config
from compile_engine.startup.context_length import build_rope_tables
from compile_engine.startup.device_policy import takes_twelve_bits


@dataclass(frozen=True)
class StoredWeights:
    """The stored weights are those that the cache has of a model.

    A field is None if the cache lacks that part.
    """

    packed_weights: Mapping[Weight, Tensor] | None = None
    read_encoder: Callable[[], EncoderWeights] | None = None


def is_storable(model: TracedModel) -> bool:
    bundle = model.bundle
    return bundle.spec_key is not None and bundle.source.task == Task.GENERATE and not bundle.target.triton


def store(
    model: TracedModel, checkpoint: CheckpointKey, config: EngineConfig, cache: Cache, with_manifest: bool = True
) -> None:
    """Stores the weights and the manifest, if there is room.

    Raises FilesChangedError rather than store a blend.
    """
    if has_manifest(cache, checkpoint):
        return
    spec = model.manifest.spec
    load_model_kernels(cache, spec, model.manifest.target)  # they encode the 12-bit weights
    key = _weights_key(model.bundle, checkpoint, config)
    try:
        store_weights(cache, key, checkpoint.model_files, worker_config(model.bundle, spec, config))
        if spec.images.tables:
            store_encoder(cache, key, checkpoint.model_files, partial(copy_encoder, model.bundle.source))
    except OSError as error:
        logger.info("The packed weights are not cached, so each start packs them: %s", first_line(error))
        return
    if with_manifest:
        _store_manifest(model, checkpoint, config, cache, key)


def open_stored_weights(
    model: TracedModel, checkpoint: CheckpointKey, config: EngineConfig, cache: Cache
) -> StoredWeights:
    key = _weights_key(model.bundle, checkpoint, config)
    encoder = None
    if model.manifest.spec.images.tables:
        encoder = open_encoder(cache, key, checkpoint.model_files)
    return StoredWeights(
        packed_weights=map_weights(cache, key, checkpoint.model_files, wait=True),
        read_encoder=encoder.read if encoder else None,
    )


def _weights_key(bundle: ModelBundle, checkpoint: CheckpointKey, config: EngineConfig) -> str:
    """Returns the key of the packed weights and of the vision encoder's.

    The spec's key covers the layouts, through the source of `ops` and `compiler`. No layout depends
    on the flags that the kernels are built with. One that does must be added here, and to the
    manifest's key.
    """
    key = [
        checkpoint.model_files.location,
        checkpoint.pinned.weights_key,
        bundle.source.revision,
        bundle.spec_key,
        takes_twelve_bits(bundle.target, config),
        source_digest("quant", "errors"),  # an ErrorInfo may be pickled in the place of the encoder's weights
    ]
    return digest(key)


def _store_manifest(
    model: TracedModel, checkpoint: CheckpointKey, config: EngineConfig, cache: Cache, weights_key: str
) -> None:
    checkpoint.pinned.check_unchanged()
    manifest = model.manifest
    rope_tables = build_rope_tables(model.bundle, config, manifest.max_model_len, STORED_ROPE_ROWS)
    all_modules = {type(module).__module__ for module in model.bundle.source.meta_model.modules()}
    model_modules = sorted(name for name in all_modules if name.startswith("transformers.models."))
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # then every start is a cold one
        saved = SavedModel(
            # A warm start counts no trace.
            manifest=dataclasses.replace(manifest, compile_info=manifest.compile_info._replace(traces=0)),
            rope_tables=rope_tables,
            make_tokenizer=saved_form(model.tokenizer) if model.tokenizer else None,
            make_bundle=_pickled_bundle(model.bundle),
        )
        write_manifest(cache, checkpoint, saved, weights_key=weights_key, module_names=model_modules)


def _pickled_bundle(bundle: ModelBundle) -> bytes:
    """Returns a pickled function that makes the bundle again, without its weights."""
    if isinstance(bundle.source.meta_model, DraftHead):  # which no config describes
        return pickle.dumps(partial(dataclasses.replace, bundle.without_weights()))
    make_meta_model = saved_structure(bundle.source.meta_model)
    hollow_bundle = _with_meta_model(bundle.without_weights(), None)
    return pickle.dumps(partial(_restore_bundle, hollow_bundle, make_meta_model))


def _restore_bundle(hollow_bundle: ModelBundle, make_meta_model: bytes) -> ModelBundle:
    return _with_meta_model(hollow_bundle, pickle.loads(make_meta_model)())


def _with_meta_model(bundle: ModelBundle, meta_model: object) -> ModelBundle:
    source = dataclasses.replace(bundle.source, meta_model=meta_model)
    return dataclasses.replace(bundle, source=source)
