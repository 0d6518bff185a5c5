"""The job with hook points, beside the plain engine, and beside transformers with forward hooks."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import compile_engine
from benchmarks.inputs.workload import MODEL, NEW_TOKENS, REQUESTS, random_prompts
from benchmarks.running import spread, table

_LAYER = "model.layers.12"
_GREEDY: dict[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}


def _with_hook(model: Any, vectors: torch.Tensor | None, prompts: list[list[int]]) -> None:
    """It steers each row with its own vector, or else captures."""
    rows: list[torch.Tensor] = []

    def hook(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        return rows.append(output.float()) if vectors is None else output + vectors[:, None].to(output.dtype)

    with model.get_submodule(_LAYER).register_forward_hook(hook):
        model.generate(torch.tensor(prompts), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)


def _seconds(job: Callable[[Any], Any], seed: int) -> float:
    prompts = random_prompts(REQUESTS, seed)
    started = time.perf_counter()
    job(prompts)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hooks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    plain = compile_engine.load(MODEL)
    hooked = compile_engine.load(MODEL, hook_points=["model.layers.*"])
    models = {name: AutoModelForCausalLM.from_pretrained(MODEL, dtype=name) for name in ("float32", "bfloat16")}
    vectors = torch.randn(REQUESTS, models["float32"].config.hidden_size)
    ours = {
        "No hook points": partial(plain.generate, **_GREEDY),
        "Every layer's, unused": partial(hooked.generate, **_GREEDY),
        "Capturing one layer": partial(hooked.generate, capture=[_LAYER], **_GREEDY),
        "Steering each request": partial(hooked.generate, steer={_LAYER: vectors}, **_GREEDY),
    }
    times: dict[str, list[float]] = {name: [] for name in ours}
    for number in range(rounds + 1):  # the first warms up. The order turns, so that no drift favors one
        for place, name in enumerate(list(ours)[:: -1 if number % 2 else 1]):
            times[name] += [_seconds(ours[name], 4 * number + place)][: number > 0]
    for model in models.values():  # warms up
        model.generate(torch.tensor(random_prompts(REQUESTS, 1)), max_new_tokens=2, do_sample=False)
    rows = []
    for name, given in zip(ours, (None, None, None, vectors), strict=True):
        ratios = [own / base for own, base in zip(times[name], times["No hook points"], strict=True)]
        peers = [""] * len(models)
        if name.startswith(("Capturing", "Steering")):
            theirs = (_seconds(partial(_with_hook, model, given), 0) for model in models.values())
            peers = [f"{seconds / statistics.median(times[name]):.1f}x" for seconds in theirs]
        rows.append((name, spread(times[name], 2), spread(ratios, 3), *peers))
    print(
        table(["", "Seconds", "Over no hook points", *(f"Speedup on transformers in {name}" for name in models)], rows)
    )


if __name__ == "__main__":
    main()
