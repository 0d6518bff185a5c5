"""The host's share of a GPU's step, at Llama-3-8B's shape. It needs no GPU, and leaves out the calls to the driver."""

import statistics
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.gpu.setup import LLAMA_3_8B
from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.cache_spec import CacheSpec
from compile_engine.metadata.plan import MaskSpec, RopeSlice
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.cuda_graphs import GraphConfig, StepGraphs
from compile_engine.runner.logit_edits import LogitEdits
from compile_engine.runner.memory import keep_freed_activations
from compile_engine.runner.sampler import sampler_settings
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.cache_coordinator import CacheCoordinator
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import ModelVariant, SequenceState, SequenceUpdate

_CONTEXT = 1100
_PROMPT = 256
_STEPS = 400
_ADAPTERS = 32
_VOCAB = LLAMA_3_8B["vocab_size"]


class _NoProgram:
    """A replay runs none of the program's Python, so none is needed. The buffers are in host memory, and are filled."""

    device = torch.device("cpu")
    num_logits = 1
    num_groups = 1
    version = 0
    communicator = Communicator()
    builder = MetadataBuilder(device)
    spec = SimpleNamespace(hook_points=())

    def __call__(self, *_: Any) -> Any:
        return SimpleNamespace(logits=tuple, activations=tuple)


def _timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*args), time.perf_counter() - started


def _steps(sequences: int, mixed: bool, **sampling: Any) -> Iterator[tuple[float, ...]]:
    """Each one's seconds to schedule, to fill the graph's buffers, to update, and to prepare sampling."""
    caches = CacheCoordinator([CacheSpec.of_attention(MaskSpec())], 10**5, True)
    scheduler = Scheduler(caches, 512, 10**6, _ADAPTERS)
    program = _NoProgram()
    graphs = StepGraphs(program, (), GraphConfig(lambda: lambda _: tuple, 256, 8192, 0, 8192))  # type: ignore[arg-type]
    adapters: Any = [SimpleNamespace(key=b"%d" % number, rank=16, vocab_size=0) for number in range(_ADAPTERS)]
    variants = [ModelVariant((RopeSlice(b"", 0, 8192),), adapter) for adapter in adapters]

    def add(number: int, length: int, max_tokens: int) -> None:
        params = SamplingParams(max_tokens, **sampling)
        scheduler.add(SequenceState([number] * length, length, variants[number % _ADAPTERS], params))

    for number in range(sequences):
        add(number, _CONTEXT - _STEPS // 2 + number % 16, 2 * _STEPS)
    scheduler.launched(previous := scheduler.schedule())
    for number in range(_STEPS):
        if mixed:
            add(sequences + number, _PROMPT, 1)
        step, scheduling = _timed(scheduler.schedule)
        logits, filling = _timed(graphs.run, step.plan, lambda _: None)
        assert logits is not None
        updates = [SequenceUpdate([7], sequence.prompt_len == _PROMPT) for sequence in previous.sequences]
        _, updating = _timed(scheduler.update, previous, updates, True)
        specs, launching = _timed(scheduler.launched, previous := step)
        _, preparing = _timed(lambda own: (LogitEdits(own, _VOCAB), [*map(sampler_settings, own)]), specs)
        yield scheduling, filling, updating + launching, preparing


def main() -> None:
    keep_freed_activations()  # as the runner does
    torch.set_num_threads(1)  # for the copies that stand for uploads
    print(f"Milliseconds a step, the median of {_STEPS}, with {_ADAPTERS} adapters and about {_CONTEXT} tokens each.\n")
    print("| Step | Scheduling | Metadata | Update | Sampling |\n" + "|---" * 5 + "|")
    for title, steps in {
        "32 decodes": _steps(32, False),
        "256 decodes": _steps(256, False),
        f"250 decodes and a prompt of {_PROMPT}": _steps(250, True),
        "128 decodes with a repetition penalty": _steps(128, False, repetition_penalty=1.05),
    }.items():
        cells = (f"{statistics.median(column) * 1e3:.2f}" for column in zip(*steps, strict=True))
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
