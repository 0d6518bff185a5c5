"""Start-up: from a model's name and the options to an engine that has run every kind of step once."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

import torch

from compile_engine.compiler.build import ModelBundle, build_spec
from compile_engine.compiler.cache import Cache
from compile_engine.compiler.loader import WorkerConfig, build_kernels_soon
from compile_engine.compiler.weights import state_shard
from compile_engine.config import EngineConfig, ModelConfig
from compile_engine.engine.cache_sizing import cache_sizes
from compile_engine.engine.client import ModelInfo
from compile_engine.engine.core import EngineCore
from compile_engine.engine.debug_core import DebugCore
from compile_engine.engine.device_policy import (
    StepLimits,
    choose_device,
    compile_target,
    graph_capture,
    step_limits,
)
from compile_engine.engine.embedding import Embedder
from compile_engine.engine.input_processor import InputProcessor
from compile_engine.engine.local import LocalClient
from compile_engine.engine.lora_registry import LoRARegistry
from compile_engine.errors import CompileEngineError, RequestError, first_line, logger
from compile_engine.executor.worker import Executor, UniProcExecutor, Worker
from compile_engine.hf.generation_config import GenerationDefaults, end_tokens, honored_fields
from compile_engine.hf.indexers import indexer_budget
from compile_engine.hf.recurrent import has_recurrent_layers
from compile_engine.hf.rope import (
    MAX_LENGTH,
    RopeModule,
    build_rope_table,
    capped_lengths,
    check_rows_are_fixed,
    named_length,
    own_table_lengths,
)
from compile_engine.hf.rope_scaling import rescale
from compile_engine.hf.sentence_transformers import read_pooler_config
from compile_engine.hf.source import ModelSource, open_model
from compile_engine.hf.tokenizer import load_tokenizer
from compile_engine.lora.classifier import Classifier
from compile_engine.lora.targets import LoRATargets
from compile_engine.metadata.graph_inputs import CompileTarget, Task
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.runner.communicator import Communicator
from compile_engine.scheduler.block_pool import blocks_for
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.scheduler import ModelVariant, Scheduler
from compile_engine.text.tokenizer import Tokenizer

_RECURRENT_LENGTH = 2**20  # nothing limits a model like Mamba, which knows no positions
_POOLING_SLOTS = 32  # so many texts fill a step


class RopeSpec(NamedTuple):
    """One of the base model's RoPE tables. A request uses the first that is long enough."""

    rope_modules: Sequence[RopeModule]
    length: int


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
    with without_callers_modes(), contextlib.ExitStack() as undo:
        # The model without its weights, and all that can be refused before a trace.
        bundle, cache = open_bundle(model, config), Cache()
        source, target = bundle.source, bundle.target
        tokenizer = load_tokenizer(config.model, source.location, source.revision, not source.owns_weights)
        defaults, ends = _generation_defaults(source, tokenizer, config.model)
        config, limit_note = _within_indexer_budget(bundle, config)
        rope_specs = _rope_specs(bundle, config.model, config.compile.warmup_shapes)
        limits = step_limits(target, config)

        # Trace, passes and partition, while the CPU kernels build.
        cache.remove_litter()
        if not target.triton:
            build_kernels_soon(cache)
        compile_info = build_spec(bundle, cache)
        spec = compile_info.spec
        if spec.recurrent and config.scheduler.speculative:
            raise RequestError(
                f"Speculative decoding is not supported for {source.name}: its recurrent layers cannot take back a "
                "rejected draft token. Leave out speculative."
            )

        # The workers compile the subgraphs and load the weights.
        executor = _start_executor(bundle, spec, config, cache)
        undo.callback(executor.close)

        # The KV pool and the state slots are sized by the memory that is left.
        caches = _caches(executor, spec, target, rope_specs, limits, config)
        kv_tokens = caches.longest(MAX_LENGTH)
        tables = [build_rope_table(*rope_spec, kv_tokens) for rope_spec in rope_specs]
        check_rows_are_fixed(bundle.rope_modules, tables[0])
        variant = ModelVariant(executor.collective_rpc(Worker.add_rope_tables, tables)[0])

        # Warm-up, and CUDA graph capture.
        sizes, capture = config.compile.warmup_shapes, graph_capture(target, spec.task, config.compile)
        shapes = FixedShapes(sizes, limits.sequences, caches.longest(rope_specs[0].length)) if sizes else None
        num_slots = caches.states.pool.num_blocks if caches.states else 0
        compiler, code, files = executor.collective_rpc(
            Worker.warm_up, caches.pool.num_blocks, num_slots, limits.sequences, capture, shapes
        )[0]
        compile_info = compile_info._replace(compiler=compiler, generated=code, debug_files=files)

        # The engine's thread, and the input side.
        max_num_seqs, lora = config.scheduler.max_num_seqs, config.lora
        scheduler = Scheduler(caches, max_num_seqs, limits.tokens, lora.max_loras, spec.padded, limits.draft_tokens)
        core = (DebugCore if config.compile.debug else EngineCore)(scheduler, executor, target.device_type == "cuda")
        undo.callback(core.close)
        uncounted = None if spec.padded else bundle.numbering.uncounted
        base = InputProcessor(tokenizer, source.vocab_size, variant, kv_tokens, defaults, ends, uncounted, spec.task)
        base = dataclasses.replace(base, recurrent=spec.recurrent, limit_note=limit_note)
        if spec.task == Task.SCORE:
            own = source.meta_model.config
            base = dataclasses.replace(base, classifier=Classifier.of(own.to_dict(), own.num_labels))
        targets = LoRATargets(source.meta_model, spec, partial(core.collective_rpc, Worker.weight))
        registry = LoRARegistry(base, targets, bundle.rope_modules, core, lora.max_lora_rank, config.model)
        causal = not spec.padded and not spec.bidirectional
        pooling, templated = config.model.pooling, bool(tokenizer and tokenizer.inner.chat_template)
        origin = (source.location, source.revision, source.meta_model.config)
        read_pooler = partial(read_pooler_config, *origin, spec.task, causal, pooling, templated)
        embedder = Embedder(spec.task, spec.embeds, read_pooler, read_now=pooling is not None)
        name = config.model.served_model_name or source.name
        info = ModelInfo(
            name, base.vocab_size, base.max_model_len, max_num_seqs, 1, ends, lora.max_cpu_loras or 2 * lora.max_loras
        )
        undo.pop_all()
        return LocalClient(info, core, registry, embedder, compile_info)


def open_bundle(model: Any, config: EngineConfig) -> ModelBundle:
    device = choose_device(config.device.device, config.parallel)
    source = open_model(model, config.model.revision, config.model.trust_remote_code)
    target = compile_target(device, source, config.device, config.parallel.tensor_parallel_size)
    return ModelBundle(source, target, config.passes)


def _generation_defaults(
    source: ModelSource, tokenizer: Tokenizer | None, config: ModelConfig
) -> tuple[GenerationDefaults, frozenset[int]]:
    """And the end tokens."""
    enabled = config.generation_config == "auto" and source.task == Task.GENERATE
    fields = honored_fields(source.generation_fields(), source.name, tokenizer is not None, enabled)
    ends = end_tokens(fields.get("eos_token_id"), tokenizer and tokenizer.inner.eos_token_id)
    ends = ends or end_tokens(getattr(source.config, "eos_token_id", None))
    return GenerationDefaults.of(fields, source.name, source.vocab_size, ends), ends


def _within_indexer_budget(bundle: ModelBundle, config: EngineConfig) -> tuple[EngineConfig, str]:
    """And the reason, if that is what limits the length."""
    source, asked = bundle.source, config.model.max_model_len
    budget, own = indexer_budget(source.meta_model), own_table_lengths(source.config, bundle.rope_modules)[-1]
    if budget is None or (asked or (MAX_LENGTH if bundle.rope_modules else own)) < budget:  # RoPE can be scaled
        return config, ""
    reason = f"Sparse attention is served only within the token indexer's budget of {budget}, where it is exact."
    if asked and asked > budget:
        raise RequestError(f"max_model_len={asked} is not supported for {source.name}. {reason}")
    if not asked and budget < own:
        logger.warning("%s is capped at max_model_len=%d. %s", source.name, budget, reason)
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
    return WorkerConfig(spec, bundle.target, config.compile, *counts, communicator, read, source.owns_weights)


def _start_executor(bundle: ModelBundle, spec: ProgramSpec, config: EngineConfig, cache: Cache) -> Executor:
    configs = [worker_config(bundle, spec, config, rank) for rank in range(spec.ranks)]
    if config.parallel.executor is None:
        return UniProcExecutor(Worker(configs[0], cache))
    if config.parallel.executor == "mp":
        from compile_engine.executor.multiproc import MultiprocExecutor

        return MultiprocExecutor(spec.ranks).start(configs, bundle.source)
    from compile_engine.executor.ray_executor import RayExecutor

    return RayExecutor(spec.ranks, config.parallel.ray_address).start(configs, bundle.source)


def _caches(
    executor: Executor,
    spec: ProgramSpec,
    target: CompileTarget,
    rope_specs: Sequence[RopeSpec],
    limits: StepLimits,
    config: EngineConfig,
) -> CacheCoordinator:
    groups, specs = len(spec.kv_groups), spec.cache_specs
    if spec.task != Task.GENERATE:  # nothing outlives its request
        tokens = max(limits.tokens, rope_specs[-1].length)
        slots = min(config.scheduler.state_cache_slots or _POOLING_SLOTS, limits.sequences)
        return CacheCoordinator(specs, (blocks_for(tokens) + limits.sequences) * groups, False, tokens, slots)
    table = build_rope_table(*rope_specs[0], limits.tokens) if target.device_type == "cuda" else None
    memory = executor.collective_rpc(Worker.memory)[0]
    free = min(executor.collective_rpc(Worker.free_bytes, table, limits.tokens, limits.sequences))
    blocks, slots = cache_sizes(target.device_type, free, memory.kv_block * groups, memory.state_slot, config)
    return CacheCoordinator(specs, blocks * groups, config.scheduler.enable_prefix_caching, limits.tokens, slots)
