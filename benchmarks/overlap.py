"""Times a long prefill on two ranks, with micro-batches and without, over links of limited speed.

It moves into a network namespace of its own and limits the loopback there, so that each message is
delayed by its size. That needs Linux, `unshare` and `tc`.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import snapshot_download

from benchmarks.harness.running import ratios, seconds_of, spread, table
from benchmarks.inputs.workload import random_prompts

_STEP_TOKENS = 1024
_MICRO_BATCHES = (1, 2, 4)
# This holds the id of the process that has moved into its own namespace.
_NAMESPACE_VARIABLE = "COMPILE_ENGINE_BENCHMARK_NAMESPACE"


def is_in_own_network() -> bool:
    return os.environ.get(_NAMESPACE_VARIABLE) == str(os.getpid())


def restart_in_own_network(module: str, *arguments: str) -> NoReturn:
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", module, *arguments]
    os.execvpe("unshare", command, os.environ | {_NAMESPACE_VARIABLE: str(os.getpid())})


def _limit_link(megabits_per_s: int) -> None:
    discipline = "pfifo"
    if megabits_per_s:
        discipline = f"tbf rate {megabits_per_s}mbit burst 128k latency 2s"
    subprocess.run(f"tc qdisc replace dev lo root {discipline}".split(), check=True)


def _prefill_seconds(engine: Any, num_prompts: int) -> float:
    return seconds_of(engine.generate, random_prompts(num_prompts, 0, _STEP_TOKENS // 4), max_tokens=1)


def overlap_table(model: str, links: list[int], num_rounds: int, num_prompts: int = 4, **options: Any) -> str:
    """Measures each link, whose speed is in Mbit/s. Call it only in a network namespace."""
    from compile_engine import load

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    options |= {"max_num_batched_tokens": _STEP_TOKENS, "enable_prefix_caching": False, "speculative": "off"}
    rows = []
    with contextlib.ExitStack() as stack:
        engines = {}
        for micro_batches in _MICRO_BATCHES:
            engines[micro_batches] = stack.enter_context(load(model, micro_batches=micro_batches, **options))
        for engine in engines.values():
            _prefill_seconds(engine, num_prompts)  # to warm up

        for link in links:
            _limit_link(link)
            seconds: dict[int, list[float]] = {micro_batches: [] for micro_batches in engines}
            for _ in range(num_rounds):
                for micro_batches, engine in engines.items():
                    seconds[micro_batches].append(_prefill_seconds(engine, num_prompts))
            unsplit_s = seconds.pop(1)
            speedups = [spread(ratios(unsplit_s, split_s), 2) for split_s in seconds.values()]
            label = f"{link} Mbit/s" if link else "not limited"
            rows.append((label, spread(unsplit_s, 2), *speedups))
    head = ["Link", "Whole step (s)", "Speedup with 2 micro-batches", "Speedup with 4 micro-batches"]
    return table(head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="its heads must divide by 2")
    parser.add_argument("--links", type=int, nargs="+", default=(0, 4000, 1000, 400), help="in Mbit/s; 0 for no limit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if is_in_own_network():
        print(overlap_table(arguments.model, arguments.links, arguments.rounds, tensor_parallel_size=2))
        return
    folder = arguments.model
    if not Path(folder).is_dir():  # the Hub cannot be reached from inside the namespace
        folder = snapshot_download(
            folder,
            allow_patterns=["*.json", "*.txt", "model*.safetensors"],
            ignore_patterns="*/*",
        )
    restart_in_own_network("benchmarks.overlap", *sys.argv[1:], "--model", folder)


if __name__ == "__main__":
    main()
