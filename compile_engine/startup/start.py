"""Start-up: from a model's name and the options to an engine that has run every kind of step once.

A warm start imports no transformers, so `cold_start` is imported where it is needed.
"""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import is_compiled
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.compiler.manifest import STORED_ROPE_ROWS, Manifest, has_manifest, identify, read_manifest
from compile_engine.config import BACKGROUND, EngineConfig, ModelConfig
from compile_engine.engine.async_core import AsyncCore
from compile_engine.engine.background import BackgroundCompile, CompileJob, background_blocker
from compile_engine.engine.client import ModelInfo
from compile_engine.engine.core import EngineCore
from compile_engine.engine.debug_core import DebugCore
from compile_engine.errors import CompileEngineError, RequestError, first_line, logger
from compile_engine.executor.worker import Executor, UniProcExecutor, Worker
from compile_engine.frontend.embedding import Embedder
from compile_engine.frontend.encoder_loader import EncoderLoader, tower_bytes
from compile_engine.frontend.hooks import HookPoints
from compile_engine.frontend.input_processor import InputProcessor
from compile_engine.frontend.local import LocalClient
from compile_engine.frontend.lora_registry import LoRARegistry
from compile_engine.hf.files.versions import read_one_version
from compile_engine.hf.generation_config import GenerationDefaults, end_tokens, honored_fields
from compile_engine.hf.pinned_model import PinnedModel, pin_model
from compile_engine.hf.sentence_transformers import PoolerConfig, read_pooler_config
from compile_engine.lora.classes import Classifier
from compile_engine.metadata.graph_inputs import Task
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.cuda_graphs import GraphConfig, hook_bytes
from compile_engine.runner.rope_cache import MAX_LENGTH, RopeTable
from compile_engine.scheduler.block_pool import blocks_for
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.data_parallel import AnyScheduler, DataParallelScheduler
from compile_engine.scheduler.images import EncoderCache
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import ModelVariant
from compile_engine.startup.cache_sizing import cache_sizes, lora_bytes, within_utilization
from compile_engine.startup.device_policy import StepLimits, choose_device, graph_capture, schedules_ahead, step_limits

_POOLING_SLOTS = 32  # so many texts fill a step


def _explaining_lack_of_room(start: Callable[[Any, EngineConfig], LocalClient]) -> Callable[..., LocalClient]:
    @wraps(start)
    def run(model: Any, config: EngineConfig) -> LocalClient:
        try:
            return start(model, config)
        except torch.OutOfMemoryError as error:
            reason = "The model does not fit the device. If an earlier engine is still open, close() it. "
            reason += first_line(error)
        except OSError as error:  # torch and transformers have temporary files of their own
            reason = f"The model cannot be loaded: {first_line(error)}"
        # Outside the handler, whose frames hold what was loaded so far.
        raise CompileEngineError(reason)

    return run


@_explaining_lack_of_room
def start_engine(model: Any, config: EngineConfig) -> LocalClient:
    """Starts on one version of the model's files. A caller that has pinned `model` itself also tries again itself."""
    if isinstance(model, PinnedModel):
        return _start(model, config)
    return read_one_version(pin_model(model, config), partial(_start, config=config))


def _start(pinned: PinnedModel, config: EngineConfig) -> LocalClient:
    with without_callers_modes(), contextlib.ExitStack() as undo, contextlib.ExitStack() as reading:
        # The manifest: from the cache, or by a trace. `job` is what is left to a background compile.
        cache = Cache()
        cache.remove_stale_scratch()
        manifest, job = _manifest(pinned, config, cache, reading)
        spec = manifest.compile_info.spec
        target = manifest.target
        tokenizer = manifest.tokenizer
        defaults, ends = _generation_defaults(manifest, config.model)
        _check_options(manifest, config)
        waits = bool(config.compile.compile) and (job is None or is_compiled(spec, cache))
        config = config.replace(max_model_len=manifest.max_model_len, compile=waits)
        limits = step_limits(target, config)

        # The workers compile the subgraphs and load the weights.
        executor = _start_executor(manifest, config, cache)
        undo.callback(executor.close)
        manifest = _without_checkpoint(manifest)
        reading.close()  # which refuses files that have changed. Nothing reads them from here on

        # The KV pool and the state slots are sized by the memory that is left.
        caches = _caches(executor, manifest, limits, config)
        kv_tokens = caches.longest(MAX_LENGTH)
        tables = _rope_tables(manifest, config, kv_tokens)
        variant = ModelVariant(executor.collective_rpc(Worker.add_rope_tables, tables)[0])

        # Warm-up.
        sizes = config.compile.warmup_shapes
        capture = graph_capture(target, spec.task, config.compile)
        shapes = FixedShapes(sizes, limits.sequences, caches.longest(manifest.rope_lengths[0])) if sizes else None
        graphs = capture and GraphConfig(
            capture, limits.sequences, limits.tokens, limits.draft_tokens, tables[-1].length
        )
        num_slots = caches.states.pool.num_blocks if caches.states else 0
        compiler, code, files = executor.collective_rpc(
            Worker.warm_up, caches.pool.num_blocks, num_slots, config.scheduler.max_num_seqs, graphs, shapes
        )[0]
        compile_info = manifest.compile_info._replace(compiler=compiler, generated=code, debug_files=files)

        # The engine's thread, and the input side.
        lora = config.lora
        scheduler = _scheduler(caches, spec, limits, config)
        kind = DebugCore if config.compile.debug else AsyncCore if schedules_ahead(target, config) else EngineCore
        core = kind(scheduler, executor, target.device_type == "cuda")
        undo.callback(core.close)
        base = InputProcessor(
            tokenizer, manifest.vocab_size, variant, kv_tokens, defaults, ends, manifest.padding_token_id, spec.task
        )
        hooks = HookPoints(spec.hook_points, config.model.max_capture_bytes)
        is_local = not config.parallel.executor
        base = dataclasses.replace(
            base, recurrent=spec.recurrent, limit_note=manifest.limit_note, hooks=hooks, samples_here=is_local
        )
        name, *aliases = config.model.served_names(manifest.name)
        base = dataclasses.replace(base, images=EncoderLoader(name, manifest, config, limits.tokens))
        if spec.task == Task.SCORE:
            own = manifest.bundle().source.meta_model.config
            base = dataclasses.replace(base, classifier=Classifier.of(own.to_dict(), own.num_labels))
        registry = LoRARegistry(base, manifest.bundle, spec, core, config)
        without_tensors = dataclasses.replace(manifest, weights=None, rope_tables=(), read_encoder=None)
        read_pooler = partial(_pooler_config, without_tensors, config.model.pooling)
        embedder = Embedder(spec.task, spec.embeds, read_pooler, read_now=config.model.pooling is not None)
        cpu_loras = lora.max_cpu_loras or 2 * lora.max_loras
        summary = _summary(executor, manifest, caches)
        info = ModelInfo(
            name,
            base.vocab_size,
            base.max_model_len,
            config.scheduler.max_num_seqs * len(scheduler.ranks),
            1,
            ends,
            cpu_loras,
            compile_info.is_compiled,
            summary,
            manifest.placeholder_ids,
            aliases=aliases,
            location=manifest.name if manifest.has_location else "",
        )
        compiling = BackgroundCompile(compile_info, job, core, cache)
        undo.pop_all()
        return LocalClient(info, core, registry, embedder, compiling)


def _manifest(
    pinned: PinnedModel, config: EngineConfig, cache: Cache, reading: contextlib.ExitStack
) -> tuple[Manifest, CompileJob | None]:
    """A cold start opens the model's files in `reading`, since the workers may still need them."""
    on_cpu = choose_device(config.device.device, config.parallel).type == "cpu"
    defers = config.compile.compile == BACKGROUND
    if defers and (reason := background_blocker(config, on_cpu, cache)):
        logger.info("The start waits for any compiling: %s.", reason)
        defers = False
    checkpoint = identify(pinned, config) if on_cpu else None
    # Once transformers is imported, the user may have patched it. A manifest must neither miss that nor keep it.
    is_pristine = "transformers" not in sys.modules
    if checkpoint and is_pristine and (manifest := read_manifest(cache, checkpoint)):
        spec = manifest.compile_info.spec
        return manifest, CompileJob(spec, config) if defers and not is_compiled(spec, cache) else None
    from compile_engine.startup import cold_start

    manifest = cold_start.describe(reading.enter_context(pinned.opened(config)), cache)
    spec = manifest.compile_info.spec
    left_to_store = None
    if checkpoint and cold_start.is_storable(manifest):
        checkpoint = checkpoint._replace(pinned=pinned.with_downloads())
        if not defers:
            cold_start.store(manifest, checkpoint, config, cache, only_weights=not is_pristine)
        elif not has_manifest(cache, checkpoint):
            left_to_store = pinned
        manifest = cold_start.with_stored_weights(manifest, checkpoint, config, cache)
    if spec.images.tables and manifest.read_encoder is None and not config.compile.warmup_shapes:
        encoder = cold_start.copy_encoder(manifest.bundle().source)
        manifest = dataclasses.replace(manifest, read_encoder=lambda: encoder)
    if manifest.weights:
        reading.close()  # so that the files may change while the subgraphs compile
    has_job = defers and not spec.custom_ops and (left_to_store or not is_compiled(spec, cache))
    return manifest, CompileJob(spec, config, left_to_store) if has_job else None


def _without_checkpoint(manifest: Manifest) -> Manifest:
    """Once the weights are loaded. It would keep the user's model alive."""
    if manifest.is_warm:
        return manifest
    bundle = manifest.bundle().without_weights()
    return dataclasses.replace(manifest, bundle=lambda: bundle)


def _check_options(manifest: Manifest, config: EngineConfig) -> None:
    if manifest.compile_info.spec.recurrent and config.scheduler.speculative:
        raise RequestError(
            f"Speculative decoding is not supported for {manifest.name}: its recurrent layers cannot take back a "
            "rejected draft token. Leave out speculative."
        )
    if config.scheduler.gpu_memory_utilization and manifest.target.device_type != "cuda":
        raise RequestError("gpu_memory_utilization needs a GPU. On a CPU, kv_cache_tokens sizes the KV pool.")
    if (custom := manifest.compile_info.spec.custom_ops) and config.parallel.executor:
        raise RequestError(f"The custom op {custom[0]} is not supported with ranks in other processes, which lack it.")
    if manifest.is_capped:
        logger.warning(
            "%s is capped at max_model_len=%d.%s", manifest.name, manifest.max_model_len, manifest.limit_note
        )


def _generation_defaults(manifest: Manifest, config: ModelConfig) -> tuple[GenerationDefaults, frozenset[int]]:
    """And the end tokens."""
    tokenizer = manifest.tokenizer
    name = manifest.name
    enabled = config.generation_config == "auto" and manifest.compile_info.spec.task == Task.GENERATE
    fields = honored_fields(manifest.generation_fields, name, tokenizer is not None, enabled)
    ends = (
        end_tokens(fields.get("eos_token_id"), tokenizer and tokenizer.inner.eos_token_id) or manifest.config_end_tokens
    )
    return GenerationDefaults.of(fields, name, manifest.vocab_size, ends), ends


def _rope_tables(manifest: Manifest, config: EngineConfig, max_rows: int) -> list[RopeTable]:
    if manifest.rope_tables and min(manifest.rope_lengths[-1], max_rows) <= STORED_ROPE_ROWS:
        return [
            table if table.length <= max_rows else RopeTable.of([rows[:max_rows] for rows in table.rows], *table[2:])
            for table in manifest.rope_tables
        ]
    from compile_engine.startup import cold_start

    return cold_start.rope_tables(manifest.bundle(), config, max_rows)


def _pooler_config(manifest: Manifest, pooling: str | None) -> PoolerConfig:
    spec = manifest.compile_info.spec
    config = manifest.bundle().source.meta_model.config
    tokenizer = manifest.tokenizer
    causal = not spec.padded and not spec.bidirectional
    templated = bool(tokenizer and tokenizer.inner.chat_template)
    name = manifest.name if manifest.has_location else ""
    with manifest.side_files.opened(name) as location:
        return read_pooler_config(location, manifest.revision, config, spec.task, causal, pooling, templated, name)


def _start_executor(manifest: Manifest, config: EngineConfig, cache: Cache) -> Executor:
    spec = manifest.compile_info.spec
    if manifest.weights:
        counts = config.lora.max_loras, config.parallel.micro_batches
        own = WorkerConfig(spec, manifest.target, config.compile, *counts, Communicator(), dict, True)
        return UniProcExecutor(Worker(own._replace(weights=manifest.weights), cache))
    from compile_engine.startup.cold_start import worker_config

    bundle = manifest.bundle()
    configs = [worker_config(bundle, spec, config, rank) for rank in range(spec.ranks)]
    if config.parallel.executor is None:
        return UniProcExecutor(Worker(configs[0], cache))
    if config.parallel.executor == "mp":
        from compile_engine.executor.multiproc import MultiprocExecutor

        return MultiprocExecutor(spec.ranks).start(configs, bundle.source)
    from compile_engine.executor.ray_executor import RayExecutor

    return RayExecutor(spec.ranks, config.parallel.ray_address).start(configs, bundle.source)


def _caches(executor: Executor, manifest: Manifest, limits: StepLimits, config: EngineConfig) -> CacheCoordinator:
    spec = manifest.compile_info.spec
    target = manifest.target
    groups = len(spec.kv_groups)
    specs = spec.cache_specs
    if spec.task != Task.GENERATE:  # nothing outlives its request
        tokens = max(limits.tokens, manifest.rope_lengths[-1])
        slots = min(config.scheduler.state_cache_slots or _POOLING_SLOTS, limits.sequences)
        return CacheCoordinator(specs, (blocks_for(tokens) + limits.sequences) * groups, False, tokens, slots)
    table = _rope_tables(manifest, config, limits.tokens)[0] if target.triton else None
    memory = executor.collective_rpc(Worker.memory)[0]
    found = min(executor.collective_rpc(Worker.free_memory, table, limits.tokens, limits.sequences))
    share = config.scheduler.gpu_memory_utilization
    entries = (memory.kv_block * groups, memory.state_slot)
    free = within_utilization(found, memory.weights, share) if share else found.free
    if target.triton:
        reserved = lora_bytes(_lora_numbers(manifest, config) * target.compute_dtype.itemsize, free, *entries, config)
        executor.collective_rpc(Worker.reserve_lora_memory, reserved, found.step)
        free -= tower_bytes(manifest, config)
        free -= reserved + hook_bytes(spec.hook_points, limits.sequences, target.compute_dtype.itemsize)
    blocks, slots = cache_sizes(target.device_type, free, *entries, config)
    return CacheCoordinator(specs, blocks * groups, config.scheduler.enable_prefix_caching, limits.tokens, slots)


def _scheduler(caches: CacheCoordinator, spec: ProgramSpec, limits: StepLimits, config: EngineConfig) -> AnyScheduler:
    sizes = (config.scheduler.max_num_seqs, limits.tokens, config.lora.max_loras, spec.padded, limits.draft_tokens)
    features = EncoderCache(config.images.encoder_cache_bytes)
    if not spec.splits_experts:
        return Scheduler(caches, *sizes, features)
    ranks = [Scheduler(copy.deepcopy(caches), *sizes, features) for _ in range(spec.ranks)]
    return DataParallelScheduler(ranks, config.parallel.micro_batches)


def _lora_numbers(manifest: Manifest, config: EngineConfig) -> int:
    from compile_engine.lora import sizing, targets

    if config.lora.adapters:
        return sizing.numbers_of_given(config.lora.adapters, config.lora.max_loras)
    base = targets.LoRATargets(manifest.bundle().source.meta_model, manifest.compile_info.spec, lambda _: ())
    return sizing.numbers_of_usual(base, config.lora.max_loras)


def _summary(executor: Executor, manifest: Manifest, caches: CacheCoordinator) -> str:
    target = manifest.target
    memory = executor.collective_rpc(Worker.memory)[0]
    kv = (
        f"{caches.tokens_in(caches.pool.num_blocks):,} tokens of {str(target.kv_dtype).removeprefix('torch.')} KV cache"
    )
    ranks = f" on each of {target.ranks} ranks" * (target.ranks > 1)
    return f"{memory.weight_dtype} weights, {kv}, {executor.collective_rpc(Worker.kernels)[0]}{ranks}"
