"""Runs compile_engine and each installed peer in turn, for several rounds.

It prints Markdown tables and draws a plot. LLAMA_CPP and IK_LLAMA_CPP name built trees, and
OPENVINO_VENV names an environment with OpenVINO GenAI. See benchmarks/README.md.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.running import ratios, run_module, spread
from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.peers.comparison import LIMIT, Rounds, figure_table, plot, ratio_table, values
from benchmarks.peers.contenders import CONTENDERS, FILE_TYPES, OURS, OpenVino
from benchmarks.peers.measure import WORKS

_WORKS = (*WORKS, "tenants", "speculation")


def available_contenders() -> list[str]:
    cpu_info = Path("/proc/cpuinfo")
    has_bfloat16 = cpu_info.exists() and "bf16" in cpu_info.read_text()
    return [
        name for name, entry in CONTENDERS.items() if entry.is_installed and (has_bfloat16 or not entry.needs_bfloat16)
    ]


def run_rounds(arguments: argparse.Namespace, folder: Path) -> Rounds:
    model = arguments.model
    names = arguments.only or available_contenders()
    run_module("peers.prepare", model, folder, ",".join(arguments.works), *names)

    rounds: Rounds = {name: [] for name in (*names, LIMIT)}
    for _ in range(arguments.rounds):
        for name in names:
            entry = CONTENDERS[name]
            python = sys.executable
            if entry.engine is OpenVino:
                python = f"{os.environ[entry.location_variable]}/bin/python"
            works = [work for work in arguments.works if work not in entry.skipped_works]
            figures = run_module("peers.measure", name, model, folder, *works, python=python)
            rounds[name].append(figures)
            print(figures, file=sys.stderr)
            if name == names[0]:  # the machine's speed drifts, so each round measures it
                limits = run_module("peers.limits", model)
                rounds[LIMIT].append(limits)
                print(limits, file=sys.stderr)
    return rounds


def gguf_bytes_by_contender(folder: Path) -> dict[str, int]:
    sizes = {}
    for file_type in FILE_TYPES:
        file = folder / f"{file_type}.gguf"
        if file.exists():
            sizes[f"{OURS}, {file_type}"] = file.stat().st_size
    return sizes


def print_adapter_share(rounds: Rounds, name: str) -> None:
    job_s = values(rounds[name], "job")
    adapter_job_s = values(rounds[name], "adapter_job")
    if job_s and adapter_job_s:
        percents = [100 * share for share in ratios(job_s, adapter_job_s)]
        print(f"\nWith adapters, {name} keeps {spread(percents)} per cent of its throughput.")


def print_bandwidth_share(rounds: Rounds, name: str, file_bytes: int) -> None:
    tokens_per_s = values(rounds[name], "decode_one")
    if not tokens_per_s or not values(rounds[LIMIT], "decode_one"):
        return
    read_gb_per_s = [speed * file_bytes / 1e9 for speed in tokens_per_s]
    shares = ratios(read_gb_per_s, values(rounds[LIMIT], "bandwidth"))
    percents = spread([100 * share for share in shares])
    print(f"\n{name} decodes its {file_bytes / 1e6:.0f} MB at {percents} per cent of the bandwidth.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help="; ".join(CONTENDERS))
    parser.add_argument("--works", nargs="+", choices=_WORKS, default=_WORKS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the converted models here, for the next run")
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    arguments = parser.parse_args()
    for name in arguments.only or ():
        if not CONTENDERS[name].is_installed:
            parser.error(f"{CONTENDERS[name].location_variable} is not set")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.keep or Path(temporary)
        folder = root.absolute() / Path(arguments.model).name
        rounds = run_rounds(arguments, folder)
        gguf_bytes = gguf_bytes_by_contender(folder)

    title = f"{arguments.model} on {THREADS} threads: median (least to most) of {arguments.rounds} rounds"
    bandwidth = spread(values(rounds[LIMIT], "bandwidth"))
    flops = spread(values(rounds[LIMIT], "flops"))
    print(f"{title}.\nBandwidth: {bandwidth} GB/s. float32: {flops} GFLOP/s.")
    print(f"\n{figure_table(rounds)}\n\n{ratio_table(rounds)}")
    for name in rounds:
        if name.startswith(OURS):
            print_adapter_share(rounds, name)
        if name in gguf_bytes:
            print_bandwidth_share(rounds, name, gguf_bytes[name])
    plot(rounds, title, arguments.plot)

    flags = [f"--model={arguments.model}", f"--rounds={arguments.rounds}"]
    if "tenants" in arguments.works:
        print(flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks.tenants", *flags], check=True)
    if "speculation" in arguments.works and arguments.model != MODEL:  # which is the draft model
        print(flush=True)
        flags += [f"--keep={arguments.keep}"] if arguments.keep else []
        subprocess.run([sys.executable, "-m", "benchmarks.speculation", *flags], check=True)


if __name__ == "__main__":
    main()
