"""Runs compile_engine and each installed peer in turn, several rounds. Prints Markdown tables and draws a plot.

LLAMA_CPP and IK_LLAMA_CPP name built trees, and OPENVINO_VENV an environment with OpenVINO GenAI.
See docs/performance.md.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.peers.comparison import LIMIT, Rounds, figures, plot, ratios, values
from benchmarks.peers.contenders import CONTENDERS, FILE_TYPES, OURS, OpenVino
from benchmarks.peers.measure import WORKS
from benchmarks.running import run, spread

_WORKS = (*WORKS, "tenants")


def available() -> list[str]:
    cpu = Path("/proc/cpuinfo")
    has_bfloat16 = cpu.exists() and "bf16" in cpu.read_text()
    return [
        name
        for name, each in CONTENDERS.items()
        if (not each.place or each.place in os.environ) and (has_bfloat16 or not each.needs_bfloat16)
    ]


def compete(arguments: argparse.Namespace, work: Path) -> Rounds:
    names = arguments.only or available()
    run("peers.prepare", arguments.model, work, ",".join(arguments.works), *names)
    rounds: Rounds = {name: [] for name in (*names, LIMIT)}
    for _ in range(arguments.rounds):
        for name in names:
            entry = CONTENDERS[name]
            python = f"{os.environ[entry.place]}/bin/python" if entry.engine is OpenVino else sys.executable
            works = [each for each in arguments.works if each not in entry.skips]
            rounds[name].append(run("peers.measure", name, arguments.model, work, *works, python=python))
            print(rounds[name][-1], file=sys.stderr)
            if name == names[0]:  # the machine's speed drifts
                rounds[LIMIT].append(run("peers.limits", arguments.model))
                print(rounds[LIMIT][-1], file=sys.stderr)
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help="; ".join(CONTENDERS))
    parser.add_argument("--works", nargs="+", choices=_WORKS, default=_WORKS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the converted models here, for the next run")
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    arguments = parser.parse_args()
    for place in (CONTENDERS[each].place for each in arguments.only or ()):
        if place and place not in os.environ:
            parser.error(f"{place} is not set")
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.keep or Path(temporary)).absolute() / Path(arguments.model).name
        rounds = compete(arguments, work)
        sizes = {
            f"{OURS}, {kind}": file.stat().st_size for kind in FILE_TYPES if (file := work / f"{kind}.gguf").exists()
        }
    title = f"{arguments.model} on {THREADS} threads: median (least to most) of {arguments.rounds} rounds"
    bandwidth, flops = (spread(values(rounds[LIMIT], key)) for key in ("bandwidth", "flops"))
    print(f"{title}.\nBandwidth: {bandwidth} GB/s. float32: {flops} GFLOP/s.")
    print(f"\n{figures(rounds)}\n\n{ratios(rounds)}")
    for name in (name for name in rounds if name.startswith(OURS)):
        jobs, adapter_jobs, speeds = (values(rounds[name], key) for key in ("job", "adapter_job", "decode_one"))
        if jobs and adapter_jobs:
            shares = [100 * plain / adapted for plain, adapted in zip(jobs, adapter_jobs, strict=True)]
            print(f"\nWith adapters, {name} keeps {spread(shares)} per cent of its throughput.")
        if name in sizes and speeds and values(rounds[LIMIT], "decode_one"):
            pairs = zip(speeds, values(rounds[LIMIT], "bandwidth"), strict=True)
            shares = [100 * speed * sizes[name] / (limit * 1e9) for speed, limit in pairs]
            print(f"\n{name} decodes its {sizes[name] / 1e6:.0f} MB at {spread(shares)} per cent of the bandwidth.")
    plot(rounds, title, arguments.plot)
    if "tenants" in arguments.works:
        print(flush=True)
        flags = [f"--model={arguments.model}", f"--rounds={arguments.rounds}"]
        subprocess.run([sys.executable, "-m", "benchmarks.tenants", *flags], check=True)


if __name__ == "__main__":
    main()
