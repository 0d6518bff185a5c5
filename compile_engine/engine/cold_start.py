"""Makes a model's manifest through transformers, and stores it for the next start."""

import dataclasses
import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.cache import Cache, digest, source_digest
from compile_engine.compiler.loader import WorkerConfig, build_kernels_soon, load_kernels
from compile_engine.compiler.manifest import (
    STORED_ROPE_ROWS,
    Checkpoint,
    Manifest,
    has_manifest,
    identify,
    write_manifest,
)
from compile_engine.compiler.stored_weights import map_weights, store_weights
from compile_engine.compiler.weights import state_shard
from compile_engine.config import EngineConfig, ModelConfig
from compile_engine.engine.device_policy import choose_device, compile_target, takes_twelve_bits
from compile_engine.errors import RequestError, first_line, logger
from compile_engine.hf.generation_config import end_tokens
from compile_engine.hf.images import placeholder_ids
from compile_engine.hf.indexers import indexer_budget
from compile_engine.hf.meta_model import saved_structure
from compile_engine.hf.recurrent import has_recurrent_layers
from compile_engine.hf.rope import (
    RopeModule,
    build_rope_table,
    capped_lengths,
    check_rows_are_fixed,
    named_length,
    own_table_lengths,
)
from compile_engine.hf.rope_scaling import rescale
from compile_engine.hf.source import open_model
from compile_engine.hf.tokenizer import load_tokenizer, saved_form
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.rope_cache import MAX_LENGTH, RopeTable

_RECURRENT_LENGTH = 2**20  # nothing limits a model like Mamba, which knows no positions


class RopeSpec(NamedTuple):
    """One of the base model's RoPE tables. A request uses the first that is long enough."""

    rope_modules: Sequence[RopeModule]
    length: int


def describe(model: Any, config: EngineConfig, cache: Cache) -> Manifest:
    # The model without its weights, and all that can be refused before a trace.
    bundle = open_bundle(model, config)
    source = bundle.source
    tokenizer = load_tokenizer(config.model, source.location, source.revision, not source.owns_weights)
    fields = source.generation_fields()
    asked, (config, limit_note) = config.model.max_model_len, _within_indexer_budget(bundle, config)
    own_length = own_table_lengths(source.config, bundle.rope_modules)[-1]
    rope_specs = _rope_specs(bundle, config.model, config.compile.warmup_shapes)

    # Trace, passes and partition, while the CPU kernels build.
    if not bundle.target.triton:
        build_kernels_soon(cache)
    info = build_spec(bundle, cache)
    return Manifest(
        source.location,
        source.name,
        bundle.target,
        info,
        source.vocab_size,
        fields,
        end_tokens(getattr(source.config, "eos_token_id", None)),
        None if info.spec.padded else bundle.numbering.uncounted,
        config.model.max_model_len,
        limit_note,
        not asked and (config.model.max_model_len or own_length) < own_length,
        [rope_spec.length for rope_spec in rope_specs],
        source.revision,
        tokenizer,
        lambda: bundle,
        placeholder_ids(source.meta_model.config) if info.spec.images.tables else frozenset(),
    )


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
    manifest: Manifest, before: Checkpoint, config: EngineConfig, cache: Cache, only_weights: bool = False
) -> Checkpoint | None:
    """Stores its weights and itself, unless the files have changed since `before`. Returns them as they now are."""
    bundle, spec, now = manifest.bundle(), manifest.compile_info.spec, _unchanged(before, config)
    if now is None or has_manifest(cache, now):
        return now
    load_kernels(cache)  # which encode
    key = _weights_key(manifest, now, config)
    try:
        store_weights(cache, key, now.location, now.versions[0], worker_config(bundle, spec, config))
    except OSError as error:
        logger.info("The packed weights are not cached, so each start packs them: %s", first_line(error))
        return None
    if only_weights:
        return _unchanged(now, config)
    own = config.replace(max_model_len=manifest.max_model_len, warmup_shapes=())
    manifest = dataclasses.replace(manifest, rope_tables=rope_tables(bundle, own, STORED_ROPE_ROWS))
    kinds = {type(module).__module__ for module in bundle.source.meta_model.modules()}
    code = sorted(name for name in kinds if name.startswith("transformers.models."))
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # then every start is a cold one
        tokenizer = saved_form(manifest.tokenizer) if manifest.tokenizer else None
        write_manifest(cache, now, manifest, code, key, tokenizer, _saved_bundle(bundle))
    return _unchanged(now, config)


def with_stored_weights(manifest: Manifest, checkpoint: Checkpoint, config: EngineConfig, cache: Cache) -> Manifest:
    weights = map_weights(cache, _weights_key(manifest, checkpoint, config), checkpoint.versions[0], wait=True)
    return dataclasses.replace(manifest, weights=weights)


def _unchanged(before: Checkpoint, config: EngineConfig) -> Checkpoint | None:
    now = identify(before.location, config)
    return now if now and all(a.grew_into(b) for a, b in zip(before.versions, now.versions, strict=True)) else None


def _weights_key(manifest: Manifest, checkpoint: Checkpoint, config: EngineConfig) -> str:
    bundle, shrinks = manifest.bundle(), takes_twelve_bits(manifest.target, config)
    return digest([checkpoint.key[0][0], bundle.source.revision, bundle.spec_key, shrinks, source_digest("quant")])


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


def open_bundle(model: Any, config: EngineConfig) -> ModelBundle:
    device = choose_device(config.device.device, config.parallel)
    source = open_model(model, config.model.revision, config.model.trust_remote_code)
    target = compile_target(device, source, config.device, config.parallel)
    return ModelBundle(source, target, config.passes, config.images.max_images > 0)


def _within_indexer_budget(bundle: ModelBundle, config: EngineConfig) -> tuple[EngineConfig, str]:
    """And the reason, if that is what limits the length."""
    source, asked = bundle.source, config.model.max_model_len
    budget, own = indexer_budget(source.meta_model), own_table_lengths(source.config, bundle.rope_modules)[-1]
    if budget is None or (asked or (MAX_LENGTH if bundle.rope_modules else own)) < budget:  # RoPE can be scaled
        return config, ""
    reason = f"Sparse attention is served only within the token indexer's budget of {budget}, where it is exact."
    if asked and asked > budget:
        raise RequestError(f"max_model_len={asked} is not supported for {source.name}. {reason}")
    return config.replace(max_model_len=budget), f" {reason}"


def _rope_specs(bundle: ModelBundle, config: ModelConfig, warmup_shapes: Sequence[int]) -> list[RopeSpec]:
    source, modules, limit = bundle.source, bundle.rope_modules, config.max_model_len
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
    source, counts = bundle.source, (config.lora.max_loras, config.parallel.micro_batches)
    read, communicator = partial(state_shard, source.read_weights, spec, rank), Communicator(rank, spec.ranks)
    how = source.owns_weights, takes_twelve_bits(bundle.target, config)
    return WorkerConfig(spec, bundle.target, config.compile, *counts, communicator, read, *how)
