"""Measures what HTTP costs: it runs the same job through the server and through `generate`.

The clients run in another process.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.harness.running import seconds_of
from benchmarks.harness.wire import events, post_request, run_coroutine, send
from benchmarks.inputs.workload import MODEL, NEW_TOKENS, REQUESTS, random_prompts

_GREEDY: dict[str, Any] = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}


async def http_job_seconds(port: int, seed: int, is_stream: bool) -> float:
    options = {"stream_options": {"include_usage": True}, **_GREEDY, "stream": is_stream}
    bodies = [{"prompt": prompt, **options} for prompt in random_prompts(REQUESTS, seed)]
    started_at = time.perf_counter()
    sends = [send(port, post_request("/v1/completions", body)) for body in bodies]
    replies = await asyncio.gather(*sends)
    seconds = time.perf_counter() - started_at
    for reply in replies:
        assert events(reply.body, is_stream)[-1]["usage"]["completion_tokens"] == NEW_TOKENS
    return seconds


def print_overhead(engine: Any, port: int, clients: ProcessPoolExecutor, num_rounds: int) -> None:
    def over_http(seed: int, is_stream: bool) -> float:
        return clients.submit(run_coroutine, http_job_seconds, port, seed, is_stream).result()

    def directly(seed: int) -> None:
        engine.generate(random_prompts(REQUESTS, seed), **_GREEDY)

    shares_by_kind: dict[str, list[float]] = {"not streamed": [], "streamed": []}
    for round_number in range(num_rounds):
        seed = 1000 + 3 * round_number
        unstreamed_s = over_http(seed, is_stream=False)
        direct_s = seconds_of(directly, seed + 1)
        streamed_s = over_http(seed + 2, is_stream=True)
        shares_by_kind["not streamed"].append(direct_s / unstreamed_s)
        shares_by_kind["streamed"].append(direct_s / streamed_s)
    for kind, shares in shares_by_kind.items():
        spread = f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
        print(f"Throughput over HTTP, {kind}: {spread} of generate's.")


def main() -> None:
    import compile_engine  # the clients' process imports this module too, and needs no engine

    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        compile_engine.load(arguments.model, speculative="off") as engine,
        engine.serve(port=0, block=False) as server,
    ):
        print_overhead(engine, server.port, clients, arguments.rounds)


if __name__ == "__main__":
    main()
