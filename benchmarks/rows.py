"""Measures what a step's matmuls cost for a few rows, as when drafts are verified, in each weight format.

The matrices have SmolLM2-1.7B's shapes, and together are larger than the CPU's caches.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness.running import seconds_of, table
from benchmarks.inputs.workload import THREADS
from compile_engine import ops
from compile_engine.cache.store import Cache
from compile_engine.compiler.kernels import load_kernels
from compile_engine.ops import linear, twelve_bit
from compile_engine.quant import ggml
from compile_engine.quant.rounding import rounded
from compile_engine.quant.weight import Matrix, QuantizedWeight

_MODEL_WEIGHTS = 1.711e9
_SHAPES = [(8192, 2048)] * 3 + [(2048, 8192)]
_COPIES = 6
_ROWS = (1, 2, 4, 8)
_PREFILL_ROWS = 48
_BLOCK_TYPES = {block.name: block for block in ggml.TYPES.values()}

Multiply = Callable[[Tensor, Tensor, int], Tensor]


def _random_bfloat16(shape: tuple[int, int]) -> Tensor:
    return (torch.randn(shape) * 0.02).bfloat16()


def _in_12_bits(shape: tuple[int, int]) -> Tensor:
    buffer = torch.empty(2 * shape[0] * shape[1], dtype=torch.uint8)
    return buffer[: twelve_bit.encode_into(buffer, [_random_bfloat16(shape)])]


def _quantized(type_name: str, shape: tuple[int, int]) -> Tensor:
    block = _BLOCK_TYPES[type_name]
    # Bytes in this range make ordinary scales.
    blocks = torch.randint(8, 60, (shape[0], shape[1] // block.weights, block.nbytes), dtype=torch.uint8)
    weight = QuantizedWeight([[Matrix(type_name, *shape, decode=lambda rows: block.decode(blocks[rows]))]])
    return weight.pack()


def _rounded_to_4_bits(shape: tuple[int, int]) -> Tensor:
    weight = QuantizedWeight([[rounded(Matrix.of_floats("A matrix", _random_bfloat16(shape)), 4)]])
    return weight.pack()


def _gguf_format(type_name: str, int8: bool) -> tuple[Callable[..., Tensor], Multiply]:
    return (
        lambda shape: _quantized(type_name, shape),
        lambda x, weight, out_features: ops.quantized_linear(x, weight, out_features, int(int8)),
    )


FORMATS = {
    "bfloat16 in 12 bits": (_in_12_bits, ops.packed_linear),
    "bfloat16": (lambda shape: linear.pack(_random_bfloat16(shape)), ops.packed_linear),
    **{name: _gguf_format(name, int8=True) for name in ("Q8_0", "Q6_K", "Q4_K", "Q4_0")},
    "int4": (_rounded_to_4_bits, partial(ops.quantized_linear, int8=1)),
    "Q4_K, float32 activations": _gguf_format("Q4_K", int8=False),
}


def step_ms(make: Callable[..., Tensor], multiply: Multiply, num_rounds: int) -> dict[int, float]:
    """Returns, by the number of rows, the median time for as many weights as the model has."""
    packed = {shape: make(shape) for shape in set(_SHAPES)}
    weights = [(shape, packed[shape].clone()) for shape in _SHAPES * _COPIES]

    def run(inputs: dict[int, Tensor], count: int) -> None:
        for (out_features, in_features), weight in weights[:count]:
            multiply(inputs[in_features], weight, out_features)

    times: dict[int, list[float]] = {rows: [] for rows in (*_ROWS, _PREFILL_ROWS)}
    for _ in range(num_rounds):
        for rows, seconds in times.items():
            inputs = {in_features: torch.randn(rows, in_features) for _, in_features in _SHAPES}
            count = len(_SHAPES) if rows == _PREFILL_ROWS else len(weights)
            num_weights = sum(shape[0] * shape[1] for shape, _ in weights[:count])
            seconds.append(seconds_of(run, inputs, count) * _MODEL_WEIGHTS / num_weights)
    return {rows: 1000 * statistics.median(seconds) for rows, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rows", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    load_kernels(Cache())
    lines = []
    for name, (make, multiply) in FORMATS.items():
        by_rows = step_ms(make, multiply, arguments.rounds)
        row_ms = by_rows[_PREFILL_ROWS] / _PREFILL_ROWS
        excess = by_rows[4] / max(by_rows[1], 4 * row_ms)
        lines.append((name, *(f"{by_rows[rows]:.0f}" for rows in _ROWS), f"{row_ms:.1f}", f"{excess:.2f}"))
    head = ["Milliseconds, by rows", *map(str, _ROWS), "A row of a prefill", "4 rows, over the larger limit"]
    print(table(head, lines))


if __name__ == "__main__":
    main()
