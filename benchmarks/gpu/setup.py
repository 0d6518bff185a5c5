"""What the rows of the GPU benchmark share: the shapes, and the ways to time."""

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


FULL = Setup("cuda", torch.bfloat16, LLAMA_3_8B, (1, 32, 256), 32, 128, 64, 4096, 2**28)
SMOKE = Setup("cpu", torch.float32, _TOY, (2,), 2, 4, 3, 32, 1)


class Figures(NamedTuple):
    seconds: float
    peer_seconds: float | None = None
    peer: str = ""
    nbytes: int = 0  # that it must read


class Row(NamedTuple):
    title: str
    measure: Callable[[], Figures]


def seconds(setup: Setup, function: Callable[[], Any], repeats: int = 3) -> float:
    """The median, after one run to warm up."""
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
    """Of `function(*read)`, inside a CUDA graph and on copies that exceed the L2 cache. It touches `nbytes` of them."""
    count = -(-setup.cold_bytes // (nbytes or sum(tensor.nbytes for tensor in read)))
    copies = [read, *([tensor.clone() for tensor in read] for _ in range(count - 1))]
    calls = copies * (1 if setup is SMOKE else -(-32 // count))

    def run() -> None:
        for own in calls:
            function(*own)

    if setup.device != "cuda":
        return seconds(setup, run) / len(calls)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return seconds(setup, graph.replay, repeats=9) / len(calls)


@functools.cache
def bandwidth(device: str) -> float:
    """In bytes a second, of reading."""
    setup = FULL if device == "cuda" else SMOKE
    return kernel_seconds(setup, torch.sum, [big := torch.ones(4 * setup.cold_bytes, device=device)]) ** -1 * big.nbytes
