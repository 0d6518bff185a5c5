"""Makes a model's manifest through transformers, and stores it for the next start."""

import dataclasses
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from compile_engine.cache.store import Cache, digest, source_digest
from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.loader import WorkerConfig, build_kernels_soon, load_kernels
from compile_engine.compiler.manifest import (
    STORED_ROPE_ROWS,
    CheckpointKey,
    Manifest,
    has_manifest,
    write_manifest,
)
from compile_engine.compiler.stored_encoder import EncoderWeights, open_encoder, store_encoder
from compile_engine.compiler.stored_weights import map_weights, store_weights
from compile_engine.compiler.weights import state_shard
from compile_engine.config import EngineConfig, ModelConfig
from compile_engine.errors import CompileEngineError, ErrorInfo, RequestError, first_line, logger
from compile_engine.hf.files.side_files import SideFiles
from compile_engine.hf.files.versions import FileVersions
from compile_engine.hf.generation_config import end_tokens
from compile_engine.hf.meta_model import saved_structure
from compile_engine.hf.pinned_model import OpenedModel
from compile_engine.hf.rope import (
    RopeModule,
    build_rope_table,
    capped_lengths,
    check_rows_are_fixed,
    named_length,
    own_table_lengths,
)
from compile_engine.hf.rope_scaling import rescale
from compile_engine.hf.source import ModelSource, open_model
from compile_engine.hf.tokenizer import load_tokenizer, saved_form
from compile_engine.hf.trace.images import placeholder_ids
from compile_engine.hf.trace.indexers import indexer_budget
from compile_engine.hf.trace.recurrent import has_recurrent_layers
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.quant.weight import dense
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.rope_cache import MAX_LENGTH, RopeTable
from compile_engine.startup.device_policy import choose_device, compile_target, takes_twelve_bits

_RECURRENT_LENGTH = 2**20  # nothing limits a model like Mamba, which knows no positions


class RopeSpec(NamedTuple):
    """One of the base model's RoPE tables. A request uses the first that is long enough."""

    rope_modules: Sequence[RopeModule]
    length: int


def describe(opened: OpenedModel, cache: Cache) -> Manifest:
    """Reads and traces the model. Until its weights are loaded, `opened` must stay open."""
    # The model without its weights, and all that can be refused before a trace.
    config = opened.config
    bundle = open_bundle(opened.model, config, opened.files)
    source = bundle.source
    tokenizer = load_tokenizer(config.model, source.location, source.revision, not source.owns_weights)
    fields = source.generation_fields()
    asked = config.model.max_model_len
    (config, limit_note) = _within_indexer_budget(bundle, config)
    own_length = own_table_lengths(source.config, bundle.rope_modules)[-1]
    rope_specs = _rope_specs(bundle, config.model, config.compile.warmup_shapes)

    # Trace, passes and partition, while the CPU kernels build.
    if not bundle.target.triton:
        build_kernels_soon(cache)
    info = build_spec(bundle, cache)
    takes_images = bool(info.spec.images.tables)
    return Manifest(
        name=source.name,
        has_location=bool(source.location),
        target=bundle.target,
        compile_info=info,
        vocab_size=source.vocab_size,
        generation_fields=fields,
        config_end_tokens=end_tokens(getattr(source.config, "eos_token_id", None)),
        padding_token_id=None if info.spec.padded else bundle.numbering.padding_token_id,
        max_model_len=config.model.max_model_len,
        limit_note=limit_note,
        is_capped=not asked and (config.model.max_model_len or own_length) < own_length,
        rope_lengths=[rope_spec.length for rope_spec in rope_specs],
        revision=source.revision,
        side_files=_side_files(source.location, takes_images),
        tokenizer=tokenizer,
        bundle=lambda: bundle,
        placeholder_ids=placeholder_ids(source.meta_model.config) if takes_images else frozenset(),
    )


def _side_files(location: str, takes_images: bool) -> SideFiles:
    """Most folders have no file that is read after the start."""
    if os.path.isdir(location) and not takes_images and not os.path.exists(os.path.join(location, "modules.json")):
        return SideFiles()
    return SideFiles.of(location)


def copy_encoder(source: ModelSource) -> EncoderWeights:
    """Copies the vision encoder's weights. If the checkpoint lacks them, the model still serves text."""
    from compile_engine.hf.vision_tower import tower_names

    names = tower_names(source.meta_model)
    try:
        state = source.read_state(names)
        return {name: dense(state[name]).detach().to("cpu", copy=True) for name in names & state.keys()}
    except CompileEngineError as error:
        return ErrorInfo(str(error).replace(source.location or source.name, source.name))


def rope_tables(bundle: ModelBundle, config: EngineConfig, max_rows: int) -> list[RopeTable]:
    tables = [
        build_rope_table(*own, max_rows) for own in _rope_specs(bundle, config.model, config.compile.warmup_shapes)
    ]
    check_rows_are_fixed(bundle.rope_modules, tables[0])
    return tables


def is_storable(manifest: Manifest) -> bool:
    bundle = manifest.bundle()
    return bundle.spec_key is not None and bundle.source.task == Task.GENERATE and not manifest.target.triton


def store(
    manifest: Manifest, checkpoint: CheckpointKey, config: EngineConfig, cache: Cache, only_weights: bool = False
) -> None:
    """Stores the weights and the manifest, if there is room. Raises FilesChangedError rather than store a blend."""
    if has_manifest(cache, checkpoint):
        return
    load_kernels(cache)  # which encode
    bundle = manifest.bundle()
    spec = manifest.compile_info.spec
    key = _weights_key(manifest, checkpoint, config)
    version = checkpoint.versions[0]

    def read_encoder() -> EncoderWeights:
        weights = copy_encoder(bundle.source)
        version.check_unchanged()
        return weights

    try:
        store_weights(cache, key, version.name, version, worker_config(bundle, spec, config), version.check_unchanged)
        if spec.images.tables:
            store_encoder(cache, key, version.name, version, read_encoder)
    except OSError as error:
        logger.info("The packed weights are not cached, so each start packs them: %s", first_line(error))
        return
    if only_weights:
        return
    checkpoint.pinned.check_unchanged()
    own = config.replace(max_model_len=manifest.max_model_len, warmup_shapes=())
    manifest = dataclasses.replace(manifest, rope_tables=rope_tables(bundle, own, STORED_ROPE_ROWS))
    kinds = {type(module).__module__ for module in bundle.source.meta_model.modules()}
    code = sorted(name for name in kinds if name.startswith("transformers.models."))
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # then every start is a cold one
        tokenizer = saved_form(manifest.tokenizer) if manifest.tokenizer else None
        write_manifest(cache, checkpoint, manifest, code, key, tokenizer, _saved_bundle(bundle))


def with_stored_weights(manifest: Manifest, checkpoint: CheckpointKey, config: EngineConfig, cache: Cache) -> Manifest:
    key = _weights_key(manifest, checkpoint, config)
    version = checkpoint.versions[0]
    encoder = open_encoder(cache, key, version) if manifest.compile_info.spec.images.tables else None
    weights = map_weights(cache, key, version, wait=True)
    return dataclasses.replace(manifest, weights=weights, read_encoder=encoder.read if encoder else None)


def _weights_key(manifest: Manifest, checkpoint: CheckpointKey, config: EngineConfig) -> str:
    bundle = manifest.bundle()
    shrinks = takes_twelve_bits(manifest.target, config)
    return digest(
        [checkpoint.versions[0].location, bundle.source.revision, bundle.spec_key, shrinks, source_digest("quant")]
    )


def _saved_bundle(bundle: ModelBundle) -> bytes:
    source = dataclasses.replace(bundle.without_weights().source, meta_model=None)
    return pickle.dumps(
        partial(
            _restored,
            ModelBundle(source, bundle.target, bundle.pass_config, bundle.wants_images),
            saved_structure(bundle.source.meta_model),
        )
    )


def _restored(bundle: ModelBundle, structure: bytes) -> ModelBundle:
    return dataclasses.replace(bundle, source=dataclasses.replace(bundle.source, meta_model=pickle.loads(structure)()))


def open_bundle(model: Any, config: EngineConfig, files: FileVersions | None = None) -> ModelBundle:
    """`files` is the version that the location `model` has, if it was pinned."""
    device = choose_device(config.device.device, config.parallel)
    source = open_model(model, config.model.revision, config.model.trust_remote_code)
    source = dataclasses.replace(source, files=files)
    target = compile_target(device, source, config.device, config.parallel)
    return ModelBundle(source, target, config.passes, config.images.max_images > 0)


def _within_indexer_budget(bundle: ModelBundle, config: EngineConfig) -> tuple[EngineConfig, str]:
    """And the reason, if that is what limits the length."""
    source = bundle.source
    asked = config.model.max_model_len
    budget = indexer_budget(source.meta_model)
    own = own_table_lengths(source.config, bundle.rope_modules)[-1]
    if budget is None or (asked or (MAX_LENGTH if bundle.rope_modules else own)) < budget:  # RoPE can be scaled
        return config, ""
    reason = f"Sparse attention is served only within the token indexer's budget of {budget}, where it is exact."
    if asked and asked > budget:
        raise RequestError(f"max_model_len={asked} is not supported for {source.name}. {reason}")
    return config.replace(max_model_len=budget), f" {reason}"


def _rope_specs(bundle: ModelBundle, config: ModelConfig, warmup_shapes: Sequence[int]) -> list[RopeSpec]:
    source = bundle.source
    modules = bundle.rope_modules
    limit = config.max_model_len
    own = tuple(length - bundle.numbering.offset for length in own_table_lengths(source.config, modules))
    if not modules and has_recurrent_layers(source.meta_model) and not named_length(source.config):
        own = (_RECURRENT_LENGTH,)
    # A larger value may be meant for an adapter, if the model can be scaled at all.
    if (limit or 0) > max(own[-1], MAX_LENGTH if modules else 0):
        raise RequestError(f"max_model_len={limit} is more than the model's limit of {own[-1]} tokens.")
    if warmup_shapes and source.task != Task.GENERATE:
        if source.task == Task.SCORE or bundle.signature.padded:
            raise RequestError("warmup_shapes is not supported for a cross-encoder, or an encoder that runs padded.")
        own = (min(own[0], warmup_shapes[-1]),)  # a text must fit one step
    if config.long_context is None:
        return [RopeSpec(modules, length) for length in capped_lengths(own, limit)]
    try:
        long = rescale(source.meta_model, modules, config.long_context)
    except ValueError as error:
        raise RequestError(f"long_context cannot be used: {str(error).rstrip('.')}.") from None
    if long.lengths[-1] <= own[-1]:
        raise RequestError(f"long_context gives {long.lengths[-1]} tokens, no more than the model's own {own[-1]}.")
    lengths = capped_lengths((*own, long.lengths[-1]), limit)
    return [RopeSpec(modules if length <= own[-1] else long.rope_modules, length) for length in lengths]


def worker_config(bundle: ModelBundle, spec: ProgramSpec, config: EngineConfig, rank: int = 0) -> WorkerConfig:
    source = bundle.source
    counts = (config.lora.max_loras, config.parallel.micro_batches)
    read = partial(state_shard, source.read_weights, spec, rank)
    communicator = Communicator(rank, spec.ranks)
    how = source.owns_weights, takes_twelve_bits(bundle.target, config)
    return WorkerConfig(spec, bundle.target, config.compile, *counts, communicator, read, *how)
