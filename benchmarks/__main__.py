"""Runs the contenders in turn, several rounds, and prints a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.contenders import CONTENDERS
from benchmarks.workload import ADAPTERS, REQUESTS, THREADS

OURS, LIMIT = "compile_engine", "the machine's limit"
# The title, and whether more is better.
COLUMNS = {
    "decode_one": ("Decode, 1 request (tok/s)", True),
    "decode_many": (f"Decode, {REQUESTS} requests (tok/s)", True),
    "job": (f"{REQUESTS}-request job (s)", False),
    "adapter_job": (f"The same over {ADAPTERS} adapters (s)", False),
    "start": ("Warm start (s)", False),
    "peak": ("Peak memory (MB)", False),
}
Rounds = dict[str, list[dict[str, float]]]


def run(module: str, *arguments: str) -> dict[str, float]:
    print("Running", module, *arguments, file=sys.stderr)
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    result = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": str(THREADS)}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def spread(rounds: list[dict[str, float]], key: str) -> str:
    values = [each[key] for each in rounds if key in each]
    if not values:
        return ""
    digits = 0 if min(values) >= 50 else 1
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(statistics.median(values), min(values), max(values), d=digits)


def advantage(ours: list[dict[str, float]], theirs: list[dict[str, float]], key: str) -> str:
    """The median of each round's ratio, so that a slow spell of the machine hits both sides."""
    if key not in theirs[0]:
        return ""
    ratio = statistics.median(a[key] / b[key] for a, b in zip(ours, theirs, strict=True))
    return f"{ratio if COLUMNS[key][1] else 1 / ratio:.2f}x"


def table(rounds: Rounds) -> str:
    rows = [["", *(title for title, _ in COLUMNS.values())], ["---"] * (len(COLUMNS) + 1)]
    rows += [[name, *(spread(each, key) for key in COLUMNS)] for name, each in rounds.items()]
    rows += [
        [f"**against {name}**", *(advantage(rounds[OURS], each, key) for key in COLUMNS)]
        for name, each in rounds.items()
        if name != OURS
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds: Rounds = {name: [] for name in (*CONTENDERS, LIMIT)}
    with tempfile.TemporaryDirectory() as adapter_root:
        subprocess.run([sys.executable, "-m", "benchmarks.prepare", arguments.model, adapter_root], check=True)
        for _ in range(arguments.rounds):
            for name in CONTENDERS:
                rounds[name].append(run("measure", name, arguments.model, adapter_root))
            rounds[LIMIT].append(run("limits", arguments.model))
    print(f"{arguments.model} on {THREADS} threads: median (least to most) of {arguments.rounds} rounds.")
    print(f"Bandwidth: {spread(rounds[LIMIT], 'bandwidth')} GB/s. float32: {spread(rounds[LIMIT], 'flops')} GFLOP/s.\n")
    print(table(rounds))
    print(f"\nWith adapters, {OURS} keeps {spread(rounds[OURS], 'adapter_share')} per cent of its throughput.")


if __name__ == "__main__":
    main()
