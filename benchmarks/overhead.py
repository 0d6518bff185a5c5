"""Measures a step's time outside the program, and the memory beside the weights.

Outside the program are the scheduler, the metadata, sampling with top-p, and the text.
"""

import argparse
import contextlib
import resource
import statistics
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.harness.running import table
from benchmarks.inputs.workload import LONG_TOKENS, MODEL, NEW_TOKENS, PROMPT_TOKENS, REQUESTS, THREADS, random_prompts
from compile_engine import load
from compile_engine.engine.client import GenerationRequest
from compile_engine.entrypoints.api import client_of
from compile_engine.hf.source import open_structure

_OUTSIDE_OPS = ("scheduler", "metadata and logprobs", "sample_tokens", "text and delivery")


class Load(NamedTuple):
    num_running: int
    num_waiting: int
    num_steps: int


_LOADS = (
    Load(num_running=1, num_waiting=0, num_steps=200),
    Load(num_running=REQUESTS, num_waiting=0, num_steps=40),
    Load(num_running=256, num_waiting=0, num_steps=5),
    Load(num_running=256, num_waiting=1000, num_steps=5),
    Load(num_running=256, num_waiting=10_000, num_steps=5),
)


def profile_decodes(engine: Any, num_running: int, num_waiting: int, num_steps: int) -> Any:
    """Returns the profile of some decode steps. The waiting prompts are short, and never run."""
    prompt_tokens = PROMPT_TOKENS if num_running <= REQUESTS else 2
    prompts = random_prompts(num_running, seed=num_running, length=prompt_tokens)
    prompts += [[5, 6]] * num_waiting
    request = GenerationRequest(
        prompts=prompts,
        adapters=[None] * len(prompts),
        sampling={"top_p": 0.9, "ignore_eos": True, "seed": 0},
        default_max_tokens=1000,
        stream=True,
    )
    with contextlib.closing(client_of(engine).submit(request)) as deltas:
        while next(deltas).index != num_running - 1:  # until the last prefill is done
            pass
        with engine.profile() as profile:
            while len(profile.steps) < num_steps:
                for _ in range(num_running):
                    next(deltas)
    return profile


def outside_table(engine: Any) -> str:
    rows = []
    for num_running, num_waiting, num_steps in _LOADS:
        profile = profile_decodes(engine, num_running, num_waiting, num_steps)
        step_ms = 1e3 * statistics.mean(step.seconds for step in profile.steps)
        outside_ms = 1e3 * sum(profile.ops[op] for op in _OUTSIDE_OPS) / len(profile.steps)
        row = (
            num_running,
            num_waiting,
            f"{step_ms:.1f}",
            f"{outside_ms:.2f}",
            f"{outside_ms / step_ms:.1%}",
            f"{outside_ms / num_running * 1e3:.0f}",
        )
        rows.append(row)
    head = ["Running", "Waiting", "A step (ms)", "Outside (ms)", "Share", "For each running (µs)"]
    return table(head, rows)


def memory_table(engine: Any, import_bytes: int) -> str:
    """Runs ever larger jobs. Each row's peak includes the rows before it.

    The prefix cache must be off, so that only the KV blocks in use are touched.
    """
    jobs = ((1, LONG_TOKENS // 4), (1, LONG_TOKENS // 2), (1, LONG_TOKENS), (REQUESTS, PROMPT_TOKENS))
    rows = []
    for num_requests, prompt_tokens in jobs:
        prompts = random_prompts(num_requests, 0, prompt_tokens)
        engine.generate(prompts, max_tokens=NEW_TOKENS if num_requests > 1 else 8, ignore_eos=True)

        snapshot = client_of(engine).snapshot()
        weight_bytes = snapshot.memory.weights
        kv_bytes = snapshot.memory.kv_block * snapshot.kv_blocks_touched
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - import_bytes
        other_bytes = peak_bytes - weight_bytes - kv_bytes
        allowed_bytes = (weight_bytes + kv_bytes) / 10 + 200e6
        sizes = (weight_bytes, kv_bytes, peak_bytes, other_bytes, allowed_bytes)
        cells = [f"{num_bytes / 1e6:.0f}" for num_bytes in sizes]
        rows.append((f"{num_requests} x {prompt_tokens}", *cells))
    head = ["Prompts", "Weights (MB)", "KV", "Peak above the imports", "The rest", "10% + 200 MB"]
    return table(head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    torch.set_num_threads(THREADS)
    open_structure(model, None, False)  # this imports the model's own module
    import_bytes = psutil.Process().memory_info().rss
    with load(model, enable_prefix_caching=False, speculative="off") as engine:
        stats = engine.stats()
        if stats.compiles or stats.traces:
            raise SystemExit("This start has filled the compile cache. Run it again, for a warm one.")
        print(f"The imports take {import_bytes / 1e6:.0f} MB.\n")
        print(f"{memory_table(engine, import_bytes)}\n", flush=True)
        print(outside_table(engine))


if __name__ == "__main__":
    main()
