"""The fourth stage sizes the KV pool and the state slots, by the memory that the weights have left."""

from dataclasses import dataclass

from compile_engine.config import EngineConfig
from compile_engine.executor.worker import Worker
from compile_engine.metadata.graph_inputs import Task
from compile_engine.runner.cuda_graphs import hook_bytes
from compile_engine.runner.rope_cache import MAX_LENGTH
from compile_engine.scheduler.block_pool import blocks_for
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.startup.cache_sizing import (
    CacheSizes,
    cache_sizes,
    lora_bytes,
    max_short_checkpoints,
    within_utilization,
)
from compile_engine.startup.describe import DescribedModel
from compile_engine.startup.device_policy import StepLimits
from compile_engine.startup.identity import cache_identity
from compile_engine.startup.load import LoadedWorkers
from compile_engine.startup.resolve import ResolvedOptions
from compile_engine.startup.rope_tables import rope_tables

_POOLING_SLOTS = 32  # so many texts fill a step


@dataclass(frozen=True, kw_only=True)
class SizedCaches:
    """The sized caches exist only in the scheduler's books.

    The workers allocate them as they warm up.
    """

    coordinator: CacheCoordinator
    num_blocks: int  # of all KV cache groups together
    num_state_slots: int
    kv_tokens: int  # the longest sequence that fits the KV pool


def size(
    model: DescribedModel,
    workers: LoadedWorkers,
    config: EngineConfig,
    resolved: ResolvedOptions,
    *,
    share: float = 1,
    drafter_bytes: int = 0,
) -> SizedCaches:
    """The caches take a `share` of their usual memory, unless an option sizes them. A drafter is loaded already."""
    manifest = model.manifest
    spec = manifest.spec
    limits = resolved.step_limits
    if spec.task == Task.GENERATE:
        step_tokens = limits.tokens
        sizes = _sizes_for_generation(model, workers, config, limits, share, drafter_bytes)
    else:
        # Nothing outlives its request, so the caches need to hold only one step.
        step_tokens = max(limits.tokens, manifest.rope_lengths[-1])
        sizes = CacheSizes(
            blocks_per_group=blocks_for(step_tokens) + limits.sequences,
            state_slots=min(config.scheduler.state_cache_slots or _POOLING_SLOTS, limits.sequences),
        )
    num_blocks = sizes.blocks_per_group * len(spec.kv_groups)
    coordinator = CacheCoordinator(
        spec.cache_specs,
        num_blocks=num_blocks,
        caching=spec.task == Task.GENERATE and config.scheduler.enable_prefix_caching,
        step_tokens=step_tokens,
        num_slots=sizes.state_slots,
        identity=cache_identity(manifest),
        max_short_checkpoints=max_short_checkpoints(resolved.device_type, workers.memory.state_slot, config),
    )
    return SizedCaches(
        coordinator=coordinator,
        num_blocks=num_blocks,
        num_state_slots=sizes.state_slots if spec.recurrent else 0,
        kv_tokens=coordinator.longest(MAX_LENGTH),
    )


def _sizes_for_generation(
    model: DescribedModel,
    workers: LoadedWorkers,
    config: EngineConfig,
    limits: StepLimits,
    share: float,
    drafter_bytes: int,
) -> CacheSizes:
    """Measures the free memory.

    On a GPU, it first reserves some for adapters, the vision encoder and hook points.
    """
    manifest = model.manifest
    target = manifest.target
    executor = workers.executor
    block_bytes = workers.memory.kv_block * len(manifest.spec.kv_groups)
    slot_bytes = workers.memory.state_slot

    # A GPU runs the largest step under this table, to see how much memory must be left for it.
    trial_table = rope_tables(model, config, limits.tokens)[0] if target.triton else None
    memory = min(executor.collective_rpc(Worker.free_memory, trial_table, limits.tokens, limits.sequences))
    free_bytes = memory.free
    if utilization := config.scheduler.gpu_memory_utilization:
        free_bytes = within_utilization(memory, workers.memory.weights + drafter_bytes, utilization)

    if not config.scheduler.kv_cache_tokens:
        free_bytes = int(free_bytes * share)

    if target.triton:
        itemsize = target.compute_dtype.itemsize
        wanted_bytes = _lora_parameters(model, config) * itemsize
        reserved_bytes = lora_bytes(wanted_bytes, free_bytes, block_bytes, slot_bytes, config)
        executor.collective_rpc(Worker.reserve_lora_memory, reserved_bytes, memory.step)
        free_bytes -= reserved_bytes
        free_bytes -= _vision_encoder_bytes(model, config)
        free_bytes -= hook_bytes(manifest.spec.hook_points, limits.sequences, itemsize)
    return cache_sizes(target.device_type, free_bytes, block_bytes, slot_bytes, config, manifest.max_model_len)


def _lora_parameters(model: DescribedModel, config: EngineConfig) -> int:
    """Counts the parameters of the adapters that were given, or else those of `max_loras` usual adapters."""
    from compile_engine.lora import sizing
    from compile_engine.lora.targets import LoRATargets

    if config.lora.adapters:
        return sizing.numbers_of_given(config.lora.adapters, config.lora.max_loras)
    targets = LoRATargets(model.assets.bundle().source.meta_model, model.manifest.spec, lambda _: ())
    return sizing.numbers_of_usual(targets, config.lora.max_loras)


def _vision_encoder_bytes(model: DescribedModel, config: EngineConfig) -> int:
    """Returns what a GPU keeps free for the encoder: its weights, and as much again for an adapter and activations."""
    manifest = model.manifest
    if not (manifest.spec.images.tables and config.images.max_images) or config.compile.warmup_shapes:
        return 0
    if config.parallel.executor == "ray":  # then the encoder runs on this machine's CPU
        return 0
    from compile_engine.hf.vision_tower import tower_parameters

    parameters = tower_parameters(model.assets.bundle().source.meta_model).values()
    return 2 * sum(parameter.numel() for parameter in parameters) * manifest.target.compute_dtype.itemsize
