"""Times the job with hook points, beside the plain engine and transformers with forward hooks."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import compile_engine
from benchmarks.harness.running import ratios, seconds_of, spread, table
from benchmarks.inputs.workload import MODEL, NEW_TOKENS, REQUESTS, random_prompts

_LAYER = "model.layers.12"
_GREEDY: dict[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
_PEER_DTYPES = ("float32", "bfloat16")
_BASELINE = "No hook points"
_CAPTURING = "Capturing one layer"
_STEERING = "Steering each request"

Job = Callable[[list[list[int]]], Any]


def _generate_with_hook(model: Any, vectors: torch.Tensor | None, prompts: list[list[int]]) -> None:
    """Runs transformers, and steers each row with its own vector. Without vectors, it captures."""
    captured: list[torch.Tensor] = []

    def hook(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        if vectors is None:
            captured.append(output.float())
            return None
        return output + vectors[:, None].to(output.dtype)

    with model.get_submodule(_LAYER).register_forward_hook(hook):
        model.generate(torch.tensor(prompts), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)


def _job_seconds(job: Job, seed: int) -> float:
    return seconds_of(job, random_prompts(REQUESTS, seed))


def _time_rounds(jobs: dict[str, Job], num_rounds: int) -> dict[str, list[float]]:
    seconds_by_job: dict[str, list[float]] = {name: [] for name in jobs}
    names = list(jobs)
    for round_number in range(num_rounds + 1):
        for position, name in enumerate(names):
            seconds = _job_seconds(jobs[name], seed=len(names) * round_number + position)
            if round_number > 0:  # the first round warms up
                seconds_by_job[name].append(seconds)
        names.reverse()  # so that a drift of the machine's speed favors no job
    return seconds_by_job


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hooks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    plain = compile_engine.load(MODEL, speculative="off")
    hooked = compile_engine.load(MODEL, hook_points=["model.layers.*"], speculative="off")
    peers = [AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype) for dtype in _PEER_DTYPES]
    vectors = torch.randn(REQUESTS, peers[0].config.hidden_size)
    jobs: dict[str, Job] = {
        _BASELINE: partial(plain.generate, **_GREEDY),
        "Every layer's, unused": partial(hooked.generate, **_GREEDY),
        _CAPTURING: partial(hooked.generate, capture=[_LAYER], **_GREEDY),
        _STEERING: partial(hooked.generate, steer={_LAYER: vectors}, **_GREEDY),
    }
    seconds_by_job = _time_rounds(jobs, arguments.rounds)

    for peer in peers:  # to warm up
        peer.generate(torch.tensor(random_prompts(REQUESTS, 1)), max_new_tokens=2, do_sample=False)
    peer_vectors = {_CAPTURING: None, _STEERING: vectors}
    rows = []
    for name, seconds in seconds_by_job.items():
        row = [name, spread(seconds, 2), spread(ratios(seconds, seconds_by_job[_BASELINE]), 3)]
        for peer in peers:
            if name in peer_vectors:
                peer_job = partial(_generate_with_hook, peer, peer_vectors[name])
                row.append(f"{_job_seconds(peer_job, seed=0) / statistics.median(seconds):.1f}x")
            else:
                row.append("")
        rows.append(row)
    peer_titles = [f"Speedup on transformers in {dtype}" for dtype in _PEER_DTYPES]
    print(table(["", "Seconds", "Over no hook points", *peer_titles], rows))


if __name__ == "__main__":
    main()
