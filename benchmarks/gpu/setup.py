"""The rows of the GPU benchmark share these shapes, and these ways to time."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_TOY = dict(zip(LLAMA_3_8B, (256, 64, 64, 1, 2, 1, 256), strict=True))


class Setup(NamedTuple):
    device: str
    dtype: torch.dtype
    shape: dict[str, int]
    batches: tuple[int, ...]
    adapters: int
    prompt_tokens: int
    new_tokens: int
    context: int
    cold_bytes: int  # a kernel goes through so much data before it meets any again

    @property
    def widths(self) -> tuple[int, int]:
        return self.shape["hidden_size"], self.shape["intermediate_size"]

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)


FULL = Setup(
    device="cuda",
    dtype=torch.bfloat16,
    shape=LLAMA_3_8B,
    batches=(1, 32, 256),
    adapters=32,
    prompt_tokens=128,
    new_tokens=64,
    context=4096,
    cold_bytes=2**28,
)
SMOKE = Setup(
    device="cpu",
    dtype=torch.float32,
    shape=_TOY,
    batches=(2,),
    adapters=2,
    prompt_tokens=4,
    new_tokens=3,
    context=32,
    cold_bytes=1,
)


class Figures(NamedTuple):
    seconds: float
    peer_seconds: float | None = None
    peer: str = ""
    nbytes: int = 0  # that it must read


class Row(NamedTuple):
    title: str
    measure: Callable[[], Figures]


def seconds(setup: Setup, function: Callable[[], Any], repeats: int = 3) -> float:
    """Returns the median time, after one run to warm up."""
    times = []
    device = getattr(torch, setup.device)
    for _ in range(2 if setup is SMOKE else repeats + 1):
        device.synchronize()
        start = time.perf_counter()
        function()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def kernel_seconds(setup: Setup, function: Callable[..., Any], read: Sequence[torch.Tensor], nbytes: int = 0) -> float:
    """Times `function(*read)` in a CUDA graph, on copies that exceed the L2 cache. It touches `nbytes` of each."""
    count = -(-setup.cold_bytes // (nbytes or sum(tensor.nbytes for tensor in read)))
    copies = [read, *([tensor.clone() for tensor in read] for _ in range(count - 1))]
    calls = copies * (1 if setup is SMOKE else -(-32 // count))

    def run() -> None:
        for arguments in calls:
            function(*arguments)

    if setup.device != "cuda":
        return seconds(setup, run) / len(calls)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return seconds(setup, graph.replay, repeats=9) / len(calls)


@functools.cache
def bandwidth(device: str) -> float:
    """Returns how many bytes a second the device reads."""
    setup = FULL if device == "cuda" else SMOKE
    ones = torch.ones(4 * setup.cold_bytes, device=device)
    return ones.nbytes / kernel_seconds(setup, torch.sum, [ones])
