"""Runs compile_engine and each installed peer in turn, several rounds. Prints a Markdown table and draws a plot.

LLAMA_CPP names a built llama.cpp tree, and OPENVINO_VENV an environment with OpenVINO GenAI. See docs/performance.md.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.contenders import CONTENDERS, LLAMA_CPP_INT8, OURS, OURS_INT8, PLACES
from benchmarks.measure import WORKS
from benchmarks.running import run, spread, table
from benchmarks.workload import ADAPTERS, LONG_TOKENS, MODEL, REQUESTS, THREADS

LIMIT = "the machine's limit"
# The title, and whether more is better.
COLUMNS = {
    "decode_one": ("Decode, 1 request (tok/s)", True),
    "decode_many": (f"Decode, {REQUESTS} requests (tok/s)", True),
    "job": (f"{REQUESTS}-request job (s)", False),
    "adapter_job": (f"The same over {ADAPTERS} adapters (s)", False),
    "long_prefill": (f"A {LONG_TOKENS}-token prompt (s)", False),
    "long_decode": ("Decode after it (tok/s)", True),
    "start": ("Warm start (s)", False),
    "peak": ("Peak memory (MB)", False),
}
# These take minutes, and no comparison needs them.
LEFT_OUT = {"transformers": ("long",), OURS_INT8: WORKS[2:], LLAMA_CPP_INT8: WORKS[2:]}
Rounds = dict[str, list[dict[str, float]]]


def values(rounds: list[dict[str, float]], key: str) -> list[float]:
    return [each[key] for each in rounds if key in each]


def advantage(ours: list[dict[str, float]], theirs: list[dict[str, float]], key: str) -> str:
    """The median of each round's ratio, so that a slow spell of the machine hits both sides."""
    if not values(ours, key) or not values(theirs, key):
        return ""
    ratio = statistics.median(a / b for a, b in zip(values(ours, key), values(theirs, key), strict=True))
    return f"{ratio if COLUMNS[key][1] else 1 / ratio:.2f}x"


def report(rounds: Rounds) -> str:
    rows = [[name, *(spread(values(each, key)) for key in COLUMNS)] for name, each in rounds.items()]
    pairs = [(OURS, name) for name in rounds if name not in (OURS, OURS_INT8, LLAMA_CPP_INT8)]
    for ours, theirs in (*pairs, (OURS_INT8, OURS), (OURS_INT8, LLAMA_CPP_INT8)):
        if ours in rounds and theirs in rounds:
            title = f"**{'int8 ' if ours == OURS_INT8 else ''}against {theirs}**"
            rows.append([title, *(advantage(rounds[ours], rounds[theirs], key) for key in COLUMNS)])
    return table(["", *(title for title, _ in COLUMNS.values())], rows)


def plot(rounds: Rounds, title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 5.5), layout="constrained")
    figure.suptitle(title)
    names = list(rounds)
    for axes, (key, (label, more)) in zip(figure.subplots(2, 4, sharey=True).flat, COLUMNS.items(), strict=True):
        for row, name in enumerate(names):
            if found := values(rounds[name], key):
                middle = statistics.median(found)
                colour = "#1f6feb" if name.startswith(OURS) else "#e3e3e3" if name == LIMIT else "#9a9a9a"
                bar = axes.barh(row, middle, color=colour, xerr=[[middle - min(found)], [max(found) - middle]])
                axes.bar_label(bar, [spread([middle])], padding=3, fontsize=8)
        axes.set_title(f"{label}\n{'more' if more else 'less'} is better", fontsize=9)
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5), xticks=[])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=90)


def compete(arguments: argparse.Namespace, work: Path) -> Rounds:
    names = arguments.only or [name for name in CONTENDERS if name not in PLACES or PLACES[name] in os.environ]
    run("prepare", arguments.model, work, *names)
    rounds: Rounds = {name: [] for name in (*names, LIMIT)}
    for _ in range(arguments.rounds):
        for name in names:
            python = f"{os.environ['OPENVINO_VENV']}/bin/python" if name == "OpenVINO" else sys.executable
            works = [each for each in arguments.works if each not in LEFT_OUT.get(name, ())]
            rounds[name].append(run("measure", name, arguments.model, work, *works, python=python))
            print(rounds[name][-1], file=sys.stderr)
            if name == names[0]:  # the machine's speed drifts
                rounds[LIMIT].append(run("limits", arguments.model))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help="; ".join(CONTENDERS))
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the converted models here, for the next run")
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    arguments = parser.parse_args()
    if missing := [PLACES[each] for each in arguments.only or () if each in PLACES and PLACES[each] not in os.environ]:
        parser.error(f"{missing[0]} is not set")
    with tempfile.TemporaryDirectory() as temporary:
        rounds = compete(arguments, (arguments.keep or Path(temporary)).absolute() / Path(arguments.model).name)
    title = f"{arguments.model} on {THREADS} threads: median (least to most) of {arguments.rounds} rounds"
    bandwidth, flops = (spread(values(rounds[LIMIT], key)) for key in ("bandwidth", "flops"))
    print(f"{title}.\nBandwidth: {bandwidth} GB/s. float32: {flops} GFLOP/s.\n\n{report(rounds)}")
    if shares := [
        100 * each["job"] / each["adapter_job"] for each in rounds.get(OURS, ()) if {"job", "adapter_job"} <= {*each}
    ]:
        print(f"\nWith adapters, {OURS} keeps {spread(shares)} per cent of its throughput.")
    plot(rounds, title, arguments.plot)


if __name__ == "__main__":
    main()
