"""One GPU, at Llama-3-8B's shape with random weights, beside its peers and the measured bandwidth.

It needs no network. Rows are written as they come, and one that fails loses no other. With `--smoke` it runs at toy
sizes on a CPU, to test itself.
"""

import argparse
import itertools
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.gpu_engine import engine_rows
from benchmarks.gpu_kernels import kernel_rows
from benchmarks.gpu_setup import FULL, SMOKE, Row, Setup, bandwidth

_HEADER = "| | Ours (ms) | Peer (ms) | Peer / ours | Of the bandwidth |\n" + "|---" * 5 + "|"


def all_rows(setup: Setup) -> list[Row]:
    """The targets are the engine's, so its rows come first."""
    return [*engine_rows(setup), *kernel_rows(setup)]


def measure(setup: Setup, rows: list[Row]) -> None:
    """Prints a line of cells for each row. It takes them out of the list, which frees the engine after its last."""
    from compile_engine.ops import gpu

    gpu.register(setup.device.upper())
    while rows:
        ours, theirs, peer, nbytes = rows.pop(0).measure()
        beside = f"{theirs * 1e3:.3f} ({peer}) | {theirs / ours:.2f}" if theirs else " | "
        share = f"{nbytes / ours / (limit := bandwidth(setup.device)):.0%} of {limit / 1e9:.0f} GB/s" if nbytes else ""
        print(f"{ours * 1e3:.3f} | {beside} | {share}", flush=True)


def supervised(command: Sequence[str], titles: Sequence[str], seconds: float) -> Iterator[str]:
    """A fault on a GPU spoils its process. So `command` gets the number of its first row, and is started again."""
    done, deadline = 0, time.monotonic() + seconds
    while done < len(titles) and time.monotonic() < deadline:
        with subprocess.Popen([*command, str(done)], stdout=subprocess.PIPE, text=True) as child:
            (timer := threading.Timer(deadline - time.monotonic(), child.kill)).start()
            for cells in child.stdout or ():
                yield f"| {titles[done]} | {cells.rstrip(chr(10))} |"
                done += 1
            timer.cancel()
        if done < len(titles) and time.monotonic() < deadline:
            yield f"| {titles[done]} | failed: status {child.returncode} |"
            done += 1
    yield from (f"| {title} | not reached |" for title in titles[done:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-gpu.md"))
    parser.add_argument("--only", default="", help="the rows whose title has this text")
    parser.add_argument("--seconds", type=float, default=570, help="when to stop")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--first", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    setup = SMOKE if given.smoke else FULL
    rows = [row for row in all_rows(setup) if given.only.lower() in row.title.lower()]
    if given.first is not None:
        del rows[: given.first]
        return measure(setup, rows)
    opening = f"{'A CPU' if given.smoke else torch.cuda.get_device_name()}, torch {torch.__version__}.\n\n{_HEADER}"
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--first"]
    with given.out.open("w") as file:
        for line in itertools.chain([opening], supervised(command, [row.title for row in rows], given.seconds)):
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
