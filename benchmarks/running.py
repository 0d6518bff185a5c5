"""What the benchmarks share: a measurement in a process of its own, and how figures are shown."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.inputs.workload import THREADS


def run(module: str, *arguments: Any, python: str = sys.executable, **environment: str) -> Any:
    """The JSON on the last line that it prints."""
    print("Running", module, *arguments, file=sys.stderr)
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS), "BENCH_STARTED": str(time.time())} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def seconds_since_start() -> float:
    """Of a process that `run` began. The system's own record of that can be off by a second."""
    return time.time() - float(os.environ["BENCH_STARTED"])


def spread(values: Sequence[float], digits: int | None = None) -> str:
    """The median, and the least and the most."""
    if not values:
        return ""
    digits = (0 if min(values) >= 50 else 1) if digits is None else digits
    middle, low, high = (f"{each:.{digits}f}" for each in (statistics.median(values), min(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))
