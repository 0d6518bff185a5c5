"""A long prefill on two ranks, with micro-batches and without, over links that delay each message by its size.

It moves into a network namespace of its own and limits that one's loopback, so it needs Linux, `unshare` and `tc`.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import snapshot_download

from benchmarks.inputs.workload import random_prompts
from benchmarks.running import spread, table

_TOKENS = 1024
INSIDE = "COMPILE_ENGINE_BENCHMARK_NAMESPACE"


def limit_link(megabits: int) -> None:
    shape = f"tbf rate {megabits}mbit burst 128k latency 2s" if megabits else "pfifo"
    subprocess.run(f"tc qdisc replace dev lo root {shape}".split(), check=True)


def seconds(engine: Any, prompts: int) -> float:
    start = time.perf_counter()
    engine.generate(random_prompts(prompts, 0, _TOKENS // 4), max_tokens=1)
    return time.perf_counter() - start


def compare(model: str, links: list[int], rounds: int, prompts: int = 4, **options: Any) -> str:
    from compile_engine import load

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    options |= {"max_num_batched_tokens": _TOKENS, "enable_prefix_caching": False}
    rows = []
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(load(model, micro_batches=each, **options)) for each in (1, 2, 4)]
        for each in engines:
            seconds(each, prompts)
        for link in links:
            limit_link(link)
            whole, *split = zip(*([seconds(each, prompts) for each in engines] for _ in range(rounds)), strict=True)
            gains = (spread([a / b for a, b in zip(whole, each, strict=True)], 2) for each in split)
            rows.append((f"{link} Mbit/s" if link else "not limited", spread(whole, 2), *gains))
    return table(["Link", "Whole step (s)", "Speedup with 2 micro-batches", "Speedup with 4 micro-batches"], rows)


def in_own_network(module: str, *arguments: str) -> NoReturn:
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", module, *arguments]
    os.execvpe("unshare", command, os.environ | {INSIDE: str(os.getpid())})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="its heads must divide by 2")
    parser.add_argument("--links", type=int, nargs="+", default=(0, 4000, 1000, 400), help="in Mbit/s; 0 for no limit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if os.environ.get(INSIDE) == str(os.getpid()):
        print(compare(arguments.model, arguments.links, arguments.rounds, tensor_parallel_size=2))
        return
    folder = arguments.model
    if not Path(folder).is_dir():  # there is no way to the Hub from inside
        folder = snapshot_download(
            folder, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
        )
    in_own_network("benchmarks.overlap", *sys.argv[1:], "--model", folder)


if __name__ == "__main__":
    main()
