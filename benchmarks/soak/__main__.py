"""Runs `compile-engine serve` under rough use.

It exits with 1 if a request is lost or wrong, a KV block stays held, memory grows, or /health is
slow: 100 ms at the 99th percentile, or a second once.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from urllib.request import urlopen

from benchmarks.harness.running import seconds_of
from benchmarks.harness.wire import run_coroutine
from benchmarks.soak.clients import NUM_CLIENTS, NUM_PARTS, SoakResult, soak
from benchmarks.soak.server import LOG_FILE, save_model, serving

MAX_GROWTH_MB = 30
HEALTH_P99_MS = 100
SLOWEST_HEALTH_MS = 1000
_HELD_GAUGES = r"^compile_engine_(\w+_sequences|kv_tokens_in_use) (.*)"


def get(port: int, path: str) -> bytes:
    return urlopen(f"http://127.0.0.1:{port}{path}").read()


def poll_health(port: int, job: Future[SoakResult]) -> list[float]:
    """Asks for /health until the job is done, and returns how many milliseconds each reply took."""
    latencies_ms = []
    while not job.done():
        latencies_ms.append(1e3 * seconds_of(get, port, "/health"))
        time.sleep(0.05)
    return latencies_ms


def report_outcomes(result: SoakResult, log: str, metrics: str) -> bool:
    """Prints what went wrong and what the server still holds, and says whether both are nothing."""
    num_lost = result.outcomes["lost"]
    num_wrong = result.outcomes["wrong"]
    num_tracebacks = log.count("Traceback")
    held = dict(re.findall(_HELD_GAUGES, metrics, re.MULTILINE))
    print(f"{num_lost} lost, {num_wrong} wrong, {num_tracebacks} tracebacks in the log. Afterwards: {held}")
    holds_any = any(float(value) for value in held.values())
    return not (num_lost or num_wrong or num_tracebacks or holds_any)


def report_memory(memory_mb: list[float]) -> bool:
    """Prints the server's memory, and says whether it stopped growing after the first half."""
    print("Memory after each eighth (MB):", ", ".join(f"{size:.0f}" for size in memory_mb))
    half = NUM_PARTS // 2
    return max(memory_mb[half:]) - max(memory_mb[:half]) <= MAX_GROWTH_MB


def report_health(latencies_ms: list[float]) -> bool:
    """Prints the latencies of /health, and says whether they are within their limits."""
    ordered = sorted(latencies_ms)
    last_index = len(ordered) - 1
    quantiles = {share: ordered[int(share * last_index)] for share in (0.5, 0.99, 0.999, 1)}
    listed = ", ".join(f"{latency_ms:.0f}" for latency_ms in quantiles.values())
    print(f"/health, {len(ordered)} times. Median, 99%, 99.9% and slowest (ms): {listed}")
    return quantiles[0.99] < HEALTH_P99_MS and quantiles[1] <= SLOWEST_HEALTH_MS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", help="in place of a tiny random one")
    parser.add_argument("--requests", type=int, default=100_000)
    arguments = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        root = Path(folder)
        model = pool.submit(save_model, arguments.model, root).result()
        with serving(model, root) as server:
            job = pool.submit(run_coroutine, soak, server, root, arguments.requests)
            started_at = time.monotonic()
            health_ms = poll_health(server.port, job)
            result = job.result()
            metrics = get(server.port, "/metrics").decode()
        log = (root / LOG_FILE).read_text()

    elapsed_s = time.monotonic() - started_at
    print(f"{arguments.requests} requests from {NUM_CLIENTS} clients in {elapsed_s:.0f} s: {dict(result.outcomes)}")
    is_clean = report_outcomes(result, log, metrics)
    is_memory_stable = report_memory(result.memory_mb)
    is_responsive = report_health(health_ms)
    if not (is_clean and is_memory_stable and is_responsive):
        sys.exit(1)


if __name__ == "__main__":
    main()
