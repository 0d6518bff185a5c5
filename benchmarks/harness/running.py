"""This module runs and times measurements, and formats their figures."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.inputs.workload import THREADS


def run_module(module: str, *arguments: Any, python: str = sys.executable, **variables: str) -> Any:
    """Runs a module of `benchmarks` in a new process, and returns the JSON on its last line."""
    print("Running", module, *arguments, file=sys.stderr)
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": str(THREADS),
        "BENCH_STARTED": str(time.time()),
        **variables,
    }
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def seconds_since_start() -> float:
    """Returns the age of a process that `run_module` began. The system's record can be 1 s off."""
    return time.time() - float(os.environ["BENCH_STARTED"])


def timed(job: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Calls `job`, and returns the seconds that it took and its result."""
    started_at = time.perf_counter()
    result = job(*arguments, **options)
    return time.perf_counter() - started_at, result


def seconds_of(job: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    seconds, _ = timed(job, *arguments, **options)
    return seconds


def peak_resident_bytes(pid: int) -> int:
    """Reads a process's peak memory on Linux. Unlike ru_maxrss, it does not count the parent's."""
    status = Path(f"/proc/{pid}/status").read_text()
    _, _, rest = status.partition("VmHWM:")
    return int(rest.split()[0]) * 1024


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[float]:
    return [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]


def spread(values: Sequence[float], digits: int | None = None) -> str:
    """Formats the values as their median, with the least and the most in parentheses."""
    if not values:
        return ""
    if digits is None:
        digits = 0 if min(values) >= 50 else 1
    median = f"{statistics.median(values):.{digits}f}"
    least = f"{min(values):.{digits}f}"
    most = f"{max(values):.{digits}f}"
    if least == most:
        return median
    return f"{median} ({least} to {most})"


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Formats a Markdown table."""
    rule = ["---"] * len(head)
    lines = []
    for row in (head, rule, *rows):
        cells = " | ".join(str(cell) for cell in row)
        lines.append(f"| {cells} |")
    return "\n".join(lines)
