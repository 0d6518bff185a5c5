"""This module divides the memory that the weights have left between the KV pool, the state slots and adapters."""

from typing import NamedTuple

from compile_engine.config import EngineConfig, SchedulerConfig
from compile_engine.console import in_notebook
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.runner.memory import FreeMemory
from compile_engine.runner.rope_cache import MAX_LENGTH
from compile_engine.scheduler.block_pool import blocks_for

_GIB = 2**30
# A CPU shares its memory with everything else. On a GPU, the rest is for more adapters, RoPE tables
# and graphs.
_SHARE_OF_FREE_MEMORY = {"cpu": 0.5, "cuda": 0.85}
# A cell that is run again loads its engine while the last one is still alive.
_SHARE_IN_A_NOTEBOOK = 0.3
_MAX_SHARE_FOR_ADAPTERS = 0.25
# A sequence has its running state, one or two checkpoints of its prompt, and one of its output.
_SLOTS_PER_SEQUENCE = 4
_SHORT_CHECKPOINT_BYTES = _GIB // 2
# Without attention a block holds nothing. This stands for its hash and its bookkeeping, and keeps
# the pool small.
_EMPTY_BLOCK_BYTES = 8192


class CacheSizes(NamedTuple):
    blocks_per_group: int
    state_slots: int


class _Budget(NamedTuple):
    default_bytes: int  # for the caches whose size the user has left open
    max_bytes: int  # for all caches, including those whose size the user has set


def within_utilization(memory: FreeMemory, weight_bytes: int, share: float) -> int:
    """Returns the bytes that `gpu_memory_utilization` leaves for the caches and adapters."""
    taken_bytes = weight_bytes + 2 * memory.step  # CUDA graphs are allowed as much as one step
    left_bytes = int(share * memory.total) - taken_bytes
    if not 0 < left_bytes <= memory.free - memory.step:
        max_bytes = weight_bytes + memory.step + memory.free
        raise RequestError(
            f"gpu_memory_utilization={share} is {share * memory.total / _GIB:.1f} GiB. The weights and a step take "
            f"{taken_bytes / _GIB:.1f} GiB, and the engine can have at most {max_bytes / _GIB:.1f} GiB."
        )
    return left_bytes


def lora_bytes(wanted_bytes: int, free_bytes: int, block_bytes: int, slot_bytes: int, config: EngineConfig) -> int:
    """Returns how many of `wanted_bytes` a GPU reserves for adapters.

    The caches that were asked for come first.
    """
    options = config.scheduler
    asked_kv_bytes = blocks_for(options.kv_cache_tokens or 0) * block_bytes
    asked_state_bytes = (options.state_cache_slots or 0) * slot_bytes
    spare_bytes = _usable_bytes("cuda", free_bytes) - asked_kv_bytes - asked_state_bytes
    return max(min(wanted_bytes, int(spare_bytes * _MAX_SHARE_FOR_ADAPTERS)), 0)


def cache_sizes(
    device_type: str,
    free_bytes: int,
    block_bytes: int,
    slot_bytes: int,
    config: EngineConfig,
    length_limit: int | None = None,
) -> CacheSizes:
    """Sizes the KV pool and the state slots.

    `block_bytes` is for a block in all groups together. `length_limit` takes the place of the
    option `max_model_len`, which the model may have lowered.
    """
    options = config.scheduler
    block_bytes = block_bytes or _EMPTY_BLOCK_BYTES
    budget = _budget(device_type, free_bytes, config)
    slots = _state_slots(budget, block_bytes, slot_bytes, options)
    state_bytes = slots * slot_bytes
    fitting_blocks = max(budget.max_bytes - state_bytes, 0) // block_bytes

    if options.kv_cache_tokens is not None:
        if options.kv_cache_tokens // BLOCK_SIZE > fitting_blocks:
            raise RequestError(
                f"kv_cache_tokens={options.kv_cache_tokens} does not fit: "
                f"free memory holds {fitting_blocks * BLOCK_SIZE}."
            )
        return CacheSizes(blocks_for(options.kv_cache_tokens), slots)

    pool_bytes = max(budget.default_bytes - state_bytes, budget.default_bytes // 4)
    longest_sequence = length_limit or config.model.max_model_len or MAX_LENGTH
    useful_blocks = options.max_num_seqs * blocks_for(longest_sequence)
    blocks = min(pool_bytes // block_bytes, fitting_blocks, useful_blocks)
    if not blocks:
        and_slots = f" and {slots} state slots" if slots else ""
        raise CompileEngineError(f"No memory is left for the KV pool after loading the weights{and_slots}.")
    return CacheSizes(blocks, slots)


def max_short_checkpoints(device_type: str, slot_bytes: int, config: EngineConfig) -> int | None:
    """Limits the checkpoints of short prefixes on a CPU, where a slot costs memory only once it is used."""
    if device_type != "cpu" or not slot_bytes or config.scheduler.state_cache_slots:
        return None
    return max(_SHORT_CHECKPOINT_BYTES // slot_bytes, _SLOTS_PER_SEQUENCE)


def _budget(device_type: str, free_bytes: int, config: EngineConfig) -> _Budget:
    if config.scheduler.gpu_memory_utilization:  # `free_bytes` is what that leaves
        return _Budget(default_bytes=free_bytes, max_bytes=free_bytes)
    share = _SHARE_OF_FREE_MEMORY[device_type]
    if device_type == "cuda" and in_notebook():
        share = _SHARE_IN_A_NOTEBOOK
    # Replicas may share a host, and an untouched pool does not show in its free memory.
    num_sharers = config.parallel.data_parallel_size if device_type == "cpu" else 1
    return _Budget(
        default_bytes=int(free_bytes * share / num_sharers),
        max_bytes=_usable_bytes(device_type, free_bytes),
    )


def _usable_bytes(device_type: str, free_bytes: int) -> int:
    if device_type == "cuda":
        return free_bytes * 19 // 20  # the CUDA graphs are captured after the free memory was measured
    return free_bytes


def _state_slots(budget: _Budget, block_bytes: int, slot_bytes: int, options: SchedulerConfig) -> int:
    if not slot_bytes:
        return 0
    if asked_slots := options.state_cache_slots:
        if asked_slots * slot_bytes > budget.max_bytes:
            fitting_slots = budget.max_bytes // slot_bytes
            raise RequestError(f"state_cache_slots={asked_slots} does not fit: free memory holds {fitting_slots}.")
        return asked_slots
    slots_per_sequence = _SLOTS_PER_SEQUENCE if options.enable_prefix_caching else 1
    asked_kv_bytes = blocks_for(options.kv_cache_tokens or 0) * block_bytes
    # The states get at most half of what is not spoken for.
    state_bytes = min(budget.default_bytes, budget.max_bytes - asked_kv_bytes) // 2
    return max(min(options.max_num_seqs * slots_per_sequence, state_bytes // slot_bytes), 1)
