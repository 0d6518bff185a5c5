"""Divides the memory that the weights have left between the KV pool and the state slots."""

from compile_engine.config import EngineConfig
from compile_engine.console import in_notebook
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.runner.memory import FreeMemory
from compile_engine.runner.rope_cache import MAX_LENGTH
from compile_engine.scheduler.block_pool import blocks_for

# A CPU shares its memory with everything else. On a GPU, the rest is for more adapters, RoPE tables and graphs.
_SHARE_OF_FREE_MEMORY = {"cpu": 0.5, "cuda": 0.85}
# A cell that is run again loads its engine while the last one is still alive.
_SHARE_IN_A_NOTEBOOK = 0.3
_MOST_FOR_ADAPTERS = 0.25
# A sequence's own, one or two checkpoints of its prompt, and one of its output.
_SLOTS_PER_SEQUENCE = 4
# Without attention a block holds nothing. This stands for its hash and its bookkeeping, and keeps the pool small.
_EMPTY_BLOCK_BYTES = 8192


def within_utilization(memory: FreeMemory, weight_bytes: int, share: float) -> int:
    """What `gpu_memory_utilization` leaves for the caches and adapters. Graphs are allowed as much as one step."""
    left = int(share * memory.total) - weight_bytes - 2 * memory.step
    if not 0 < left <= memory.free - memory.step:
        taken = weight_bytes + 2 * memory.step
        most = weight_bytes + memory.step + memory.free
        raise RequestError(
            f"gpu_memory_utilization={share} is {share * memory.total / 2**30:.1f} GiB. The weights and a step take "
            f"{taken / 2**30:.1f} GiB, and the engine can have at most {most / 2**30:.1f} GiB."
        )
    return left


def lora_bytes(wanted: int, free: int, block_bytes: int, slot_bytes: int, config: EngineConfig) -> int:
    """How much of it is reserved. The caches that were asked for come first."""
    options = config.scheduler
    asked = blocks_for(options.kv_cache_tokens or 0) * block_bytes + (options.state_cache_slots or 0) * slot_bytes
    return max(min(wanted, int((_room("cuda", free) - asked) * _MOST_FOR_ADAPTERS)), 0)


def _room(kind: str, free: int) -> int:
    return free * 19 // 20 if kind == "cuda" else free  # the graphs come after the trial step


def cache_sizes(kind: str, free: int, block_bytes: int, slot_bytes: int, config: EngineConfig) -> tuple[int, int]:
    """The KV blocks of each group, and the state slots. `block_bytes` is for a block in all groups together."""
    options = config.scheduler
    block_bytes = block_bytes or _EMPTY_BLOCK_BYTES
    # Replicas may share a host, and an untouched pool does not show in its free memory.
    sharers = config.parallel.data_parallel_size if kind == "cpu" else 1
    share = _SHARE_IN_A_NOTEBOOK if kind == "cuda" and in_notebook() else _SHARE_OF_FREE_MEMORY[kind]
    budget, room = (free, free) if options.gpu_memory_utilization else (int(free * share / sharers), _room(kind, free))
    slots = 0
    if slot_bytes and options.state_cache_slots:
        if (slots := options.state_cache_slots) * slot_bytes > room:
            raise RequestError(f"state_cache_slots={slots} does not fit: free memory holds {room // slot_bytes}.")
    elif slot_bytes:
        asked = blocks_for(options.kv_cache_tokens or 0) * block_bytes
        wanted = options.max_num_seqs * (_SLOTS_PER_SEQUENCE if options.enable_prefix_caching else 1)
        slots = max(min(wanted, min(budget, room - asked) // 2 // slot_bytes), 1)
    fitting = max(room - slots * slot_bytes, 0) // block_bytes
    if options.kv_cache_tokens is not None:
        if options.kv_cache_tokens // BLOCK_SIZE > fitting:
            raise RequestError(
                f"kv_cache_tokens={options.kv_cache_tokens} does not fit: free memory holds {fitting * BLOCK_SIZE}."
            )
        return blocks_for(options.kv_cache_tokens), slots
    usable = options.max_num_seqs * blocks_for(config.model.max_model_len or MAX_LENGTH)
    blocks = min(max(budget - slots * slot_bytes, budget // 4) // block_bytes, fitting, usable)
    if not blocks:
        held = f" and {slots} state slots" if slots else ""
        raise CompileEngineError(f"No memory is left for the KV pool after loading the weights{held}.")
    return blocks, slots
