"""This times one GPU, at Llama-3-8B's shape with random weights, beside its peers and the measured bandwidth.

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
from benchmarks.gpu.setup import FULL, SMOKE, Figures, Row, Setup, bandwidth

_ROW_SECONDS = 330  # the first includes the load
_HEADER = "| | Ours (ms) | Peer (ms) | Peer / ours | Of the bandwidth |\n" + "|---" * 5 + "|"


def all_rows(setup: Setup) -> list[Row]:
    """Returns the engine's rows first, but on a CPU last: there its kernels would replace the interpreted ones."""
    engine = [*engine_rows(setup)]
    kernels = [*kernel_rows(setup)]
    return kernels + engine if setup.device == "cpu" else engine + kernels


def measure(setup: Setup, rows: dict[int, Row]) -> None:
    """Prints a line of cells for each row. It takes them out as it goes, which frees the engine after its last."""
    from compile_engine.ops import gpu

    gpu.register(setup.device.upper())
    for number in list(rows):
        figures = rows.pop(number).measure()
        print(f"row {number}: {_cells(figures, setup)}", flush=True)


def _cells(figures: Figures, setup: Setup) -> str:
    beside_peer = " | "
    if figures.peer_seconds:
        beside_peer = (
            f"{figures.peer_seconds * 1e3:.3f} ({figures.peer}) | {figures.peer_seconds / figures.seconds:.2f}"
        )
    share = ""
    if figures.nbytes:
        limit = bandwidth(setup.device)
        share = f"{figures.nbytes / figures.seconds / limit:.0%} of {limit / 1e9:.0f} GB/s"
    return f"{figures.seconds * 1e3:.3f} | {beside_peer} | {share}"


def supervised(command: Sequence[str], titles: Sequence[str], seconds: float, row_seconds: float) -> Iterator[str]:
    """Yields each row. A fault on a GPU spoils its process, so `command` is started again with the rows that are left.

    After a failure, the rows whose titles begin with the same word go last, since they may all fail as slowly.
    """
    left = list(range(len(titles)))
    deadline = time.monotonic() + seconds
    while left and time.monotonic() < deadline:
        with subprocess.Popen([*command, *map(str, left)], stdout=subprocess.PIPE, text=True) as child:
            while left:
                cells = _read_row(child, left[0], min(deadline - time.monotonic(), row_seconds))
                if cells is None:
                    break
                yield f"| {titles[left.pop(0)]} | {cells} |"
        if left and time.monotonic() < deadline:
            failed_title = titles[left.pop(0)]
            yield f"| {failed_title} | failed: status {child.returncode} |"
            alike = [number for number in left if titles[number].split()[0] == failed_title.split()[0]]
            left = [number for number in left if number not in alike] + alike
    for number in left:
        yield f"| {titles[number]} | not reached |"


def _read_row(child: subprocess.Popen[str], number: int, seconds: float) -> str | None:
    """Returns a row's cells, or None if the child ends first. It is killed after `seconds`."""
    prefix = f"row {number}: "
    timer = threading.Timer(seconds, child.kill)
    timer.start()
    line = next((line for line in child.stdout or () if line.startswith(prefix)), None)
    timer.cancel()
    return line and line.removeprefix(prefix).rstrip("\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("benchmark-gpu.md"))
    parser.add_argument("--only", default="", help="the rows whose title has this text")
    parser.add_argument("--seconds", type=float, default=570, help="when to stop")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    setup = SMOKE if arguments.smoke else FULL
    rows = [row for row in all_rows(setup) if arguments.only.lower() in row.title.lower()]
    if arguments.rows:
        chosen = {number: rows[number] for number in arguments.rows}
        rows.clear()  # so that `measure` can free each row
        measure(setup, chosen)
        return

    device_name = "A CPU" if arguments.smoke else torch.cuda.get_device_name()
    opening = f"{device_name}, torch {torch.__version__}.\n\n{_HEADER}"
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--rows"]
    lines = supervised(command, [row.title for row in rows], arguments.seconds, _ROW_SECONDS)
    with arguments.out.open("w") as file:
        for line in itertools.chain([opening], lines):
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
