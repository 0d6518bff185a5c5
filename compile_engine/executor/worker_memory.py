"""This module adds up what a worker holds in memory, for sizing the caches and for reports."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from compile_engine.metadata.graph_inputs import KVCache, StateCache, Weight
from compile_engine.ops.quantization.layout import DTYPES, read_header
from compile_engine.ops.twelve_bit import is_encoded
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.model import CompiledModel
from compile_engine.runner.rope_cache import RopeCache


class WorkerMemory(NamedTuple):
    """These sizes are in bytes."""

    weights: int
    weight_dtype: str
    kv_block: int
    state_slot: int
    rope_cache: int
    rope_rows: dict[bytes, range]  # of each table, by its key
    lora_pool: int
    resident_adapters: int


def measure_memory(model: CompiledModel, rope_cache: RopeCache, lora_pool: LoRAPool) -> WorkerMemory:
    weights = {source: model.weights[source] for source in model.spec.weights}
    bytes_by_address = {tensor.data_ptr(): tensor.nbytes for tensor in weights.values()}  # tied weights count once
    return WorkerMemory(
        weights=sum(bytes_by_address.values()) - lora_pool.stack_nbytes,
        weight_dtype=_describe_dtype(weights),
        kv_block=_entry_bytes(model, KVCache),
        state_slot=_entry_bytes(model, StateCache),
        rope_cache=sum(table.nbytes for table in rope_cache.tables),
        rope_rows=rope_cache.places.copy(),
        lora_pool=lora_pool.nbytes,
        resident_adapters=lora_pool.num_residents,
    )


def _entry_bytes(model: CompiledModel, kind: type[KVCache | StateCache]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in model.entries(kind))


def _describe_dtype(weights: Mapping[Weight, Tensor]) -> str:
    """Returns each quantized format's share of the bytes, or else the dtype of the largest weight."""
    quantized = {tensor.data_ptr(): tensor for source, tensor in weights.items() if source.quantized}
    bytes_by_format: Counter[str] = Counter()
    for tensor in quantized.values():
        for segment in read_header(tensor)[1]:
            if segment.bits:
                name = f"{segment.stored_bits:g} bits"
            else:
                name = str(DTYPES[segment.dtype]).removeprefix("torch.")
            bytes_by_format[name] += segment.end - segment.panels
    if bytes_by_format:
        total = bytes_by_format.total()
        return ", ".join(f"{name} ({size / total:.0%})" for name, size in bytes_by_format.most_common())
    largest = max(weights.values(), key=lambda weight: weight.nbytes)
    if is_encoded(largest):
        return "bfloat16 (12 bits each)"
    return str(largest.dtype).removeprefix("torch.")
