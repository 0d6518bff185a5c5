"""The time outside the program (scheduler, metadata, sampling with top-p, text), and the memory beside the weights."""

import argparse
import contextlib
import resource
import statistics
from typing import Any

import psutil
import torch

from benchmarks.inputs.workload import LONG_TOKENS, MODEL, NEW_TOKENS, PROMPT_TOKENS, REQUESTS, THREADS, random_prompts
from benchmarks.running import table
from compile_engine import load
from compile_engine.engine.client import GenerationRequest
from compile_engine.hf.source import open_structure

_OUTSIDE = ("scheduler", "metadata and logprobs", "sample_tokens", "text and delivery")


def decode_steps(engine: Any, running: int, waiting: int, steps: int) -> tuple[float, float]:
    """Milliseconds a step: outside the program, and in all. The queue's prompts are short, and never run."""
    prompts = random_prompts(running, running, PROMPT_TOKENS if running <= REQUESTS else 2) + [[5, 6]] * waiting
    sampling = {"top_p": 0.9, "ignore_eos": True, "seed": 0}
    request = GenerationRequest(prompts, [None] * len(prompts), sampling, 1000, stream=True)
    with contextlib.closing(engine._client.submit(request)) as deltas:
        while next(deltas).index != running - 1:
            pass
        with engine.profile() as profile:
            while len(profile.steps) < steps:
                for _ in range(running):
                    next(deltas)
    count = len(profile.steps) / 1e3
    return sum(profile.ops[each] for each in _OUTSIDE) / count, statistics.mean(
        each.seconds for each in profile.steps
    ) * 1e3


def outside(engine: Any) -> str:
    rows = []
    for running, waiting, steps in ((1, 0, 200), (REQUESTS, 0, 40), (256, 0, 5), (256, 1000, 5), (256, 10_000, 5)):
        own, whole = decode_steps(engine, running, waiting, steps)
        rows.append(
            (running, waiting, f"{whole:.1f}", f"{own:.2f}", f"{own / whole:.1%}", f"{own / running * 1e3:.0f}")
        )
    return table(["Running", "Waiting", "A step (ms)", "Outside (ms)", "Share", "For each running (µs)"], rows)


def memory(engine: Any, imports: int) -> str:
    """Each row's peak includes those before it. The prefix cache is off, so the KV in use is all that is touched."""
    rows = []
    for requests, length in ((1, LONG_TOKENS // 4), (1, LONG_TOKENS // 2), (1, LONG_TOKENS), (REQUESTS, PROMPT_TOKENS)):
        engine.generate(
            random_prompts(requests, 0, length), max_tokens=NEW_TOKENS if requests > 1 else 8, ignore_eos=True
        )
        snapshot = engine._client.snapshot()
        held = snapshot.memory
        kv = held.kv_block * snapshot.kv_blocks_touched
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        sizes = (held.weights, kv, peak - imports, peak - imports - held.weights - kv, (held.weights + kv) / 10 + 200e6)
        rows.append((f"{requests} x {length}", *(f"{each / 1e6:.0f}" for each in sizes)))
    return table(["Prompts", "Weights (MB)", "KV", "Peak above the imports", "The rest", "10% + 200 MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    torch.set_num_threads(THREADS)
    open_structure(model, None, False)  # imports the model's own module
    imports = psutil.Process().memory_info().rss
    with load(model, enable_prefix_caching=False) as engine:
        if engine.stats().compiles or engine.stats().traces:
            raise SystemExit("This start has filled the compile cache. Run it again, for a warm one.")
        print(f"The imports take {imports / 1e6:.0f} MB.\n\n{memory(engine, imports)}\n", flush=True)
        print(outside(engine))


if __name__ == "__main__":
    main()
