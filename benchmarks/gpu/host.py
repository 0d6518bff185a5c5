"""This measures the host's share of a GPU's step, at Llama-3-8B's shape. It needs no GPU, and leaves out the driver."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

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
from compile_engine.scheduler.cache_identity import CacheIdentity
from compile_engine.scheduler.scheduler import Scheduler
from compile_engine.scheduler.sequence import ModelVariant, SequenceState, SequenceUpdate

_CONTEXT = 1100
_PROMPT = 256
_STEPS = 400
_ADAPTERS = 32
_VOCAB = LLAMA_3_8B["vocab_size"]
_PARTS = ("Scheduling", "Metadata", "Update", "Sampling")


class _NoModel:
    """A replay runs none of the model's Python, so none is needed. The buffers are in host memory, and are filled."""

    device = torch.device("cpu")
    communicator = Communicator()
    builder = MetadataBuilder(device)
    weights = SimpleNamespace(version=0)
    spec = SimpleNamespace(hook_points=(), num_logits=1, kv_groups=(MaskSpec(),))


@contextlib.contextmanager
def _adding_time(seconds: dict[str, float], part: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[part] += time.perf_counter() - started


def _steps(sequences: int, mixed: bool, **sampling: Any) -> Iterator[dict[str, float]]:
    """Yields the seconds of each part of each step."""
    identity = CacheIdentity(weights="", program="", dtypes="", layout="", sharding="")
    caches = CacheCoordinator([CacheSpec.of_attention(MaskSpec())], 10**5, caching=True, identity=identity)
    scheduler = Scheduler(caches, max_sequences=512, max_tokens=10**6, max_loras=_ADAPTERS)
    config = GraphConfig(new_capture=lambda: _capture_nothing, sequences=256, tokens=8192, draft_tokens=0, length=8192)
    graphs = StepGraphs(_NoModel(), config)  # type: ignore[arg-type]
    adapters: Any = [SimpleNamespace(key=b"%d" % number, rank=16, vocab_size=0) for number in range(_ADAPTERS)]
    variants = [ModelVariant((RopeSlice(b"", 0, 8192),), adapter) for adapter in adapters]

    def add(number: int, length: int, max_tokens: int) -> None:
        params = SamplingParams(max_tokens, **sampling)
        scheduler.add(SequenceState([number] * length, length, variants[number % _ADAPTERS], params))

    for number in range(sequences):
        add(number, _CONTEXT - _STEPS // 2 + number % 16, 2 * _STEPS)
    previous = scheduler.schedule()
    scheduler.launched(previous)
    for number in range(_STEPS):
        if mixed:
            add(sequences + number, _PROMPT, 1)
        seconds = dict.fromkeys(_PARTS, 0.0)
        with _adding_time(seconds, "Scheduling"):
            step = scheduler.schedule()
        with _adding_time(seconds, "Metadata"):
            logits = graphs.run(step.plan, lambda token_ids: None)
        assert logits is not None
        updates = [SequenceUpdate([7], finished=sequence.prompt_len == _PROMPT) for sequence in previous.sequences]
        with _adding_time(seconds, "Update"):
            scheduler.update(previous, updates, launched=True)
            specs: Any = scheduler.launched(step)
        with _adding_time(seconds, "Sampling"):
            LogitEdits(specs, _VOCAB)
            list(map(sampler_settings, specs))
        previous = step
        yield seconds


def _capture_nothing(function: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: None


@mock.patch("compile_engine.runner.cuda_graphs._run_into", lambda *_: None)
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
        times = list(steps)
        cells = (f"{statistics.median(seconds[part] for seconds in times) * 1e3:.2f}" for part in _PARTS)
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
