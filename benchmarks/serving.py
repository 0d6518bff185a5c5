"""What HTTP costs: the same job through the server and through `generate`. The clients run in another process."""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.inputs.workload import MODEL, NEW_TOKENS, REQUESTS, random_prompts
from benchmarks.wire import events, request, run, send


async def job(port: int, seed: int, stream: bool) -> float:
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": stream}
    bodies = [
        {"prompt": each, "stream_options": {"include_usage": True}, **options}
        for each in random_prompts(REQUESTS, seed)
    ]
    start = time.perf_counter()
    responses = await asyncio.gather(*(send(port, request("/v1/completions", each)) for each in bodies))
    elapsed = time.perf_counter() - start
    assert all(events(content, stream)[-1]["usage"]["completion_tokens"] == NEW_TOKENS for _, content in responses)
    return elapsed


def overhead(engine: Any, port: int, clients: ProcessPoolExecutor, rounds: int) -> None:
    shares: dict[bool, list[float]] = {False: [], True: []}
    for seed in range(1000, 1000 + 3 * rounds, 3):
        whole = clients.submit(run, job, port, seed, False).result()
        start = time.perf_counter()
        engine.generate(random_prompts(REQUESTS, seed + 1), max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        direct = time.perf_counter() - start
        shares[False].append(direct / whole)
        shares[True].append(direct / clients.submit(run, job, port, seed + 2, True).result())
    for stream, each in shares.items():
        spread = f"{statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})"
        print(f"Throughput over HTTP, {'streamed' if stream else 'not streamed'}: {spread} of generate's.")


def main() -> None:
    import compile_engine

    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    clients = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with clients, compile_engine.load(arguments.model) as engine, engine.serve(port=0, block=False) as server:
        overhead(engine, server.port, clients, arguments.rounds)


if __name__ == "__main__":
    main()
