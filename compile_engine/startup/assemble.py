"""This module ends a start: it builds the scheduler, starts the engine's thread, and puts a client before it."""

import copy
from contextlib import ExitStack

from compile_engine.cache.store import Cache
from compile_engine.compiler.manifest import Manifest
from compile_engine.config import EngineConfig
from compile_engine.engine.background import BackgroundCompile
from compile_engine.engine.client import ModelInfo
from compile_engine.engine.debug_thread import DebugThread
from compile_engine.engine.thread import EngineThread
from compile_engine.executor.worker import Worker
from compile_engine.frontend.embedding import Embedder
from compile_engine.frontend.encoder_loader import EncoderLoader, EncoderSource
from compile_engine.frontend.hooks import HookPoints
from compile_engine.frontend.local import LocalClient
from compile_engine.frontend.lora_registry import LoRARegistry
from compile_engine.frontend.served_model import ServedModel
from compile_engine.hf.sentence_transformers import PoolerConfig, read_pooler_config
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.graph_inputs import Task
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.data_parallel import AnyScheduler, DataParallelScheduler
from compile_engine.scheduler.images import EncoderCache
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.speculation.drafter import Drafter, DraftLimits
from compile_engine.startup.describe import DescribedModel
from compile_engine.startup.device_policy import StepLimits
from compile_engine.startup.drafters import StartedDrafter
from compile_engine.startup.load import LoadedWorkers
from compile_engine.startup.resolve import ResolvedOptions
from compile_engine.startup.size import SizedCaches
from compile_engine.startup.warm_up import WarmProgram


def assemble(
    model: DescribedModel,
    workers: LoadedWorkers,
    caches: SizedCaches,
    program: WarmProgram,
    drafter: StartedDrafter | None,
    config: EngineConfig,
    resolved: ResolvedOptions,
    cache: Cache,
    undo: ExitStack,
) -> LocalClient:
    """Builds the running engine from the stages' records.

    `undo` stops it if the start fails from here on.
    """
    scheduler = _scheduler(model.manifest, caches.coordinator, drafter, config, resolved.step_limits)
    thread = _start_thread(model.manifest, workers, scheduler, config, resolved)
    undo.callback(thread.close)
    base = _base_model(model, caches, program, config, resolved)
    adaptable_drafter = drafter.adaptable if drafter else None
    registry = LoRARegistry(base, model.assets.bundle, model.manifest.spec, thread, config, adaptable_drafter)
    embedder = _embedder(model, config)
    info = _model_info(model, workers, caches, program, config)
    draft_job = drafter.compile_job if drafter else None
    compiling = BackgroundCompile(program.compile_info, model.compile_job, thread, cache, draft_job)
    return LocalClient(info=info, thread=thread, registry=registry, embedder=embedder, compiling=compiling)


def _start_thread(
    manifest: Manifest, workers: LoadedWorkers, scheduler: AnyScheduler, config: EngineConfig, resolved: ResolvedOptions
) -> EngineThread:
    if config.compile.debug:
        return DebugThread(scheduler, workers.executor)
    return EngineThread(
        scheduler,
        workers.executor,
        on_gpu=manifest.target.device_type == "cuda",
        overlaps_steps=resolved.async_scheduling,
    )


def _scheduler(
    manifest: Manifest,
    caches: CacheCoordinator,
    started_drafter: StartedDrafter | None,
    config: EngineConfig,
    limits: StepLimits,
) -> AnyScheduler:
    spec = manifest.spec
    encoder_cache = EncoderCache(config.images.encoder_cache_bytes)

    def new_scheduler(rank_caches: CacheCoordinator) -> Scheduler:
        return Scheduler(
            rank_caches,
            max_sequences=config.scheduler.max_num_seqs,
            max_tokens=limits.tokens,
            max_loras=config.lora.max_loras,
            padded=spec.padded,
            drafter=_drafter(manifest, rank_caches, started_drafter, config, limits),
            encoder_cache=encoder_cache,
        )

    if not spec.splits_experts:
        return new_scheduler(caches)
    # Under data-parallel attention each rank has KV caches of its own. They share the images'
    # features.
    ranks = [new_scheduler(copy.deepcopy(caches)) for _ in range(spec.ranks)]
    return DataParallelScheduler(ranks, config.parallel.micro_batches)


def _drafter(
    manifest: Manifest,
    caches: CacheCoordinator,
    started: StartedDrafter | None,
    config: EngineConfig,
    limits: StepLimits,
) -> Drafter | None:
    if not limits.draft_tokens:
        return None
    tape_tokens = manifest.target.tape_tokens
    assert tape_tokens or not manifest.spec.recurrent, "a state cannot take back a draft without its tape"
    bounds = (config.speculation.num_speculative_tokens, tape_tokens, started.tape_tokens if started else 0)
    per_sequence = min(filter(None, bounds), default=limits.draft_tokens)
    draft_limits = DraftLimits(step_tokens=limits.draft_tokens, per_sequence=per_sequence)
    draft_model = started.draft_model_for(caches) if started else None
    # Right drafts show in a request's timing, so strangers' outputs serve only an engine that was told to speculate.
    return Drafter(caches, draft_limits, draft_model, shares_unsalted=config.speculation.is_on)


def _base_model(
    model: DescribedModel, caches: SizedCaches, program: WarmProgram, config: EngineConfig, resolved: ResolvedOptions
) -> ServedModel:
    manifest = model.manifest
    assets = model.assets
    spec = manifest.spec
    classifier = None
    if spec.task == Task.SCORE:
        hf_config = assets.bundle().source.meta_model.config
        classifier = Classifier.of(hf_config.to_dict(), hf_config.num_labels)
    encoder_source = EncoderSource(
        spec=spec.images,
        placeholder_ids=manifest.placeholder_ids,
        tokenizer=assets.tokenizer,
        side_files=manifest.side_files,
        bundle=assets.bundle,
        read_weights=assets.read_encoder,
    )
    name = config.model.served_names(manifest.name)[0]
    return ServedModel(
        tokenizer=assets.tokenizer,
        vocab_size=manifest.vocab_size,
        variant=program.base_variant,
        kv_tokens=caches.kv_tokens,
        defaults=model.generation.defaults,
        end_tokens=model.generation.end_tokens,
        padding_token_id=manifest.padding_token_id,
        task=spec.task,
        recurrent=spec.recurrent,
        length_cap=manifest.max_model_len,
        limit_note=manifest.limit_note,
        hooks=HookPoints(spec.hook_points, config.model.max_capture_bytes, patterns=config.passes.hook_points),
        samples_in_process=config.parallel.executor is None,
        classifier=classifier,
        images=EncoderLoader(name, encoder_source, config, resolved.step_limits.tokens),
    )


def _embedder(model: DescribedModel, config: EngineConfig) -> Embedder:
    # `read_config` lives as long as the engine, so it must not hold `model`, which may have the
    # encoder's weights.
    manifest = model.manifest
    bundle = model.assets.bundle
    tokenizer = model.assets.tokenizer
    spec = manifest.spec
    pooling = config.model.pooling

    def read_config() -> PoolerConfig:
        hf_config = bundle().source.meta_model.config
        with manifest.side_files.opened(manifest.location) as folder:
            return read_pooler_config(
                folder,
                manifest.revision,
                hf_config,
                spec.task,
                causal=not spec.padded and not spec.bidirectional,
                pooling=pooling,
                has_chat_template=bool(tokenizer and tokenizer.chat_template),
                name=manifest.location,
            )

    return Embedder(spec.task, spec.embeds, read_config, read_now=pooling is not None)


def _model_info(
    model: DescribedModel, workers: LoadedWorkers, caches: SizedCaches, program: WarmProgram, config: EngineConfig
) -> ModelInfo:
    manifest = model.manifest
    name, *aliases = config.model.served_names(manifest.name)
    # Under data-parallel attention, each rank has a scheduler and sequences of its own.
    num_schedulers = manifest.spec.ranks if manifest.spec.splits_experts else 1
    return ModelInfo(
        name=name,
        aliases=aliases,
        location=manifest.location,
        vocab_size=manifest.vocab_size,
        max_model_len=program.base_variant.ropes[-1].length,
        max_num_seqs=config.scheduler.max_num_seqs * num_schedulers,
        replicas=1,
        end_tokens=model.generation.end_tokens,
        placeholder_ids=manifest.placeholder_ids,
        max_cpu_loras=config.lora.max_cpu_loras or 2 * config.lora.max_loras,
        is_compiled=program.compile_info.is_compiled,
        summary=_summary(manifest, workers, caches),
    )


def _summary(manifest: Manifest, workers: LoadedWorkers, caches: SizedCaches) -> str:
    """Describes the dtypes, the KV pool and the kernels, for the start-up log."""
    target = manifest.target
    pool_tokens = caches.coordinator.tokens_in(caches.num_blocks)
    kv_dtype = str(target.kv_dtype).removeprefix("torch.")
    kernels = workers.executor.collective_rpc(Worker.kernels)[0]
    summary = f"{workers.memory.weight_dtype} weights, {pool_tokens:,} tokens of {kv_dtype} KV cache, {kernels}"
    if target.ranks > 1:
        summary += f" on each of {target.ranks} ranks"
    return summary
