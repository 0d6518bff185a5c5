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

from benchmarks.gpu.engine import engine_rows
from benchmarks.gpu.kernels import kernel_rows
from benchmarks.gpu.setup import FULL, SMOKE, Row, Setup, bandwidth

_ROW_SECONDS = 330  # the first includes the load
_HEADER = "| | Ours (ms) | Peer (ms) | Peer / ours | Of the bandwidth |\n" + "|---" * 5 + "|"


def all_rows(setup: Setup) -> list[Row]:
    """The targets are the engine's, so its rows come first. On a CPU its kernels would replace the interpreted ones."""
    engine = [*engine_rows(setup)]
    kernels = [*kernel_rows(setup)]
    return kernels + engine if setup.device == "cpu" else engine + kernels


def measure(setup: Setup, rows: dict[int, Row]) -> None:
    """Prints a line of cells for each row. It takes them out as it goes, which frees the engine after its last."""
    from compile_engine.ops import gpu

    gpu.register(setup.device.upper())
    for number in list(rows):
        ours, theirs, peer, nbytes = rows.pop(number).measure()
        beside = f"{theirs * 1e3:.3f} ({peer}) | {theirs / ours:.2f}" if theirs else " | "
        share = f"{nbytes / ours / (limit := bandwidth(setup.device)):.0%} of {limit / 1e9:.0f} GB/s" if nbytes else ""
        print(f"row {number}: {ours * 1e3:.3f} | {beside} | {share}", flush=True)


def supervised(command: Sequence[str], titles: Sequence[str], seconds: float, row_seconds: float) -> Iterator[str]:
    """A fault on a GPU spoils its process. So `command` gets the numbers of its rows, and is started again.

    After a failure, the rows whose titles begin with the same word go last, since they may all fail as slowly.
    """
    left = list(range(len(titles)))
    deadline = time.monotonic() + seconds
    while left and time.monotonic() < deadline:
        with subprocess.Popen([*command, *map(str, left)], stdout=subprocess.PIPE, text=True) as child:
            while left:
                (timer := threading.Timer(min(deadline - time.monotonic(), row_seconds), child.kill)).start()
                line = next((line for line in child.stdout or () if line.startswith(f"row {left[0]}: ")), "")
                timer.cancel()
                if not line:
                    break
                yield f"| {titles[left.pop(0)]} | {line.partition(': ')[2].rstrip(chr(10))} |"
        if left and time.monotonic() < deadline:
            yield f"| {(title := titles[left.pop(0)])} | failed: status {child.returncode} |"
            alike = [number for number in left if titles[number].split()[0] == title.split()[0]]
            left = [number for number in left if number not in alike] + alike
    yield from (f"| {titles[number]} | not reached |" for number in left)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-gpu.md"))
    parser.add_argument("--only", default="", help="the rows whose title has this text")
    parser.add_argument("--seconds", type=float, default=570, help="when to stop")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    setup = SMOKE if given.smoke else FULL
    rows = [row for row in all_rows(setup) if given.only.lower() in row.title.lower()]
    if given.rows:
        own = {number: rows[number] for number in given.rows}
        rows = []
        return measure(setup, own)
    opening = f"{'A CPU' if given.smoke else torch.cuda.get_device_name()}, torch {torch.__version__}.\n\n{_HEADER}"
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--rows"]
    with given.out.open("w") as file:
        for line in itertools.chain(
            [opening], supervised(command, [row.title for row in rows], given.seconds, _ROW_SECONDS)
        ):
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
