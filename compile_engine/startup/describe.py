"""The second stage gets the model's manifest: from the compile cache in a warm start, and by a trace in a cold one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import is_compiled
from compile_engine.compiler.kernels import build_kernels_soon
from compile_engine.compiler.manifest import Manifest, ModelAssets
from compile_engine.compiler.stored_encoder import EncoderWeights, copy_encoder
from compile_engine.compiler.stored_manifest import CachedModel, has_manifest, read_manifest
from compile_engine.config import SELF, EngineConfig
from compile_engine.engine.background import CompileJob
from compile_engine.errors import RequestError, logger
from compile_engine.hf.generation_config import GenerationDefaults, end_tokens, honored_fields
from compile_engine.hf.pinned_model import PinnedModel
from compile_engine.metadata.graph_inputs import Quantized, Task, Weight
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.process_tuning import old_objects_frozen, without_collections
from compile_engine.runner.rope_cache import RopeTable
from compile_engine.startup.resolve import ResolvedOptions
from compile_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from compile_engine.compiler.build import ModelBundle


@dataclass(frozen=True)
class GenerationSettings:
    """The generation settings are the part of the checkpoint's generation config that the engine follows."""

    defaults: GenerationDefaults
    end_tokens: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class DescribedModel:
    """A described model is ready to be loaded.

    Its weights come from `packed_weights`, or else from `source_bundle`.
    """

    manifest: Manifest
    assets: ModelAssets
    generation: GenerationSettings
    packed_weights: Mapping[Weight, Tensor] | None  # mapped from the cache
    source_bundle: "ModelBundle | None"  # in a cold start; it can read the checkpoint
    stored_rope_tables: Sequence[RopeTable]  # in a warm start
    compile_job: CompileJob | None  # what is left to a background process

    def without_weights(self) -> "DescribedModel":
        """Lets go of the checkpoint, or of the user's model in memory, once the workers have the weights."""
        return dataclasses.replace(self, packed_weights=None, source_bundle=None)


def describe(
    pinned: PinnedModel, config: EngineConfig, resolved: ResolvedOptions, cache: Cache, open_files: ExitStack
) -> DescribedModel:
    """Describes the model.

    A cold start leaves its files open in `open_files` if the workers must read them.
    """
    cached = None
    if resolved.checkpoint and resolved.uses_manifest:
        cached = read_manifest(cache, resolved.checkpoint)
    if cached:
        model = _describe_warm(cached, config, resolved, cache)
    else:
        model = _describe_cold(pinned, config, resolved, cache, open_files)
    _check_options(model.manifest, config)
    return model


def _describe_warm(
    cached: CachedModel, config: EngineConfig, resolved: ResolvedOptions, cache: Cache
) -> DescribedModel:
    return DescribedModel(
        manifest=cached.manifest,
        assets=cached.assets,
        generation=_generation_settings(cached.manifest, cached.assets.tokenizer, config),
        packed_weights=cached.packed_weights,
        source_bundle=None,
        stored_rope_tables=cached.rope_tables,
        compile_job=_compile_job(cached.manifest.spec, config, resolved, cache, left_to_store=None),
    )


def _describe_cold(
    pinned: PinnedModel, config: EngineConfig, resolved: ResolvedOptions, cache: Cache, open_files: ExitStack
) -> DescribedModel:
    if resolved.device_type == "cpu":
        build_kernels_soon(cache)  # importing transformers takes about as long as building their core

    with without_collections():
        from compile_engine.startup import cold_start, storing

    opened = open_files.enter_context(pinned.opened(config))
    with old_objects_frozen():
        traced = cold_start.trace_model(opened, config, cache)
    manifest = traced.manifest

    stored = storing.StoredWeights()
    left_to_store = None
    if resolved.checkpoint and storing.is_storable(traced):
        checkpoint = resolved.checkpoint._replace(pinned=pinned.with_downloads())
        if not resolved.compiles_in_background:
            storing.store(traced, checkpoint, config, cache, with_manifest=resolved.uses_manifest)
        elif not has_manifest(cache, checkpoint):
            left_to_store = pinned
        stored = storing.open_stored_weights(traced, checkpoint, config, cache)

    read_encoder = stored.read_encoder
    takes_images = manifest.spec.images.tables and traced.bundle.takes_images
    if read_encoder is None and takes_images and not config.compile.warmup_shapes:
        read_encoder = _encoder_in_memory(traced.bundle)
    if stored.packed_weights:
        open_files.close()  # so that the files may change while the subgraphs compile

    weightless_bundle = traced.bundle.without_weights()
    return DescribedModel(
        manifest=manifest,
        assets=ModelAssets(tokenizer=traced.tokenizer, bundle=lambda: weightless_bundle, read_encoder=read_encoder),
        generation=_generation_settings(manifest, traced.tokenizer, config),
        packed_weights=stored.packed_weights,
        source_bundle=traced.bundle,
        stored_rope_tables=(),
        compile_job=_compile_job(manifest.spec, config, resolved, cache, left_to_store),
    )


def _encoder_in_memory(bundle: "ModelBundle") -> Callable[[], EncoderWeights]:
    """Copies the vision encoder's weights now, since the files may be gone by the first image."""
    weights = copy_encoder(bundle.source)
    return lambda: weights


def _compile_job(
    spec: ModelSpec, config: EngineConfig, resolved: ResolvedOptions, cache: Cache, left_to_store: PinnedModel | None
) -> CompileJob | None:
    if not resolved.compiles_in_background:
        return None
    if spec.custom_ops:  # another process would lack them
        return None
    if left_to_store is None and is_compiled(spec, cache):
        return None
    return CompileJob(spec, config, left_to_store)


def _generation_settings(manifest: Manifest, tokenizer: Tokenizer | None, config: EngineConfig) -> GenerationSettings:
    is_enabled = config.model.generation_config == "auto" and manifest.spec.task == Task.GENERATE
    fields = honored_fields(manifest.generation_fields, manifest.name, tokenizer is not None, is_enabled)
    tokenizer_eos = tokenizer.eos_token_id if tokenizer else None
    end_token_ids = end_tokens(fields.get("eos_token_id"), tokenizer_eos) or manifest.config_end_tokens
    defaults = GenerationDefaults.of(fields, manifest.name, manifest.vocab_size, end_token_ids)
    return GenerationSettings(defaults, end_token_ids)


def _check_options(manifest: Manifest, config: EngineConfig) -> None:
    """Refuses the options that this model or its device cannot serve, before the workers start."""
    spec = manifest.spec
    draft_model = config.speculation.draft_model
    if draft_model is not None and spec.task != Task.GENERATE:
        raise RequestError(f"{manifest.name} generates no text, so a draft model is of no use. Leave out speculative.")
    if draft_model == SELF and manifest.target.quantized in (Quantized.AS_STORED, Quantized.INT4):
        raise RequestError(
            f"speculative='self' drafts with a 4-bit copy of 16-bit weights, and those of {manifest.name} are "
            "quantized already. Name a draft model instead."
        )
    if config.scheduler.gpu_memory_utilization and manifest.target.device_type != "cuda":
        raise RequestError("gpu_memory_utilization needs a GPU. On a CPU, kv_cache_tokens sizes the KV pool.")
    if spec.custom_ops and config.parallel.executor:
        raise RequestError(
            f"The custom op {spec.custom_ops[0]} is not supported with ranks in other processes, which lack it."
        )
    if manifest.is_capped:
        logger.warning(
            "%s is capped at max_model_len=%d.%s", manifest.name, manifest.max_model_len, manifest.limit_note
        )
