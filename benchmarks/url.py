"""Loads any OpenAI-compatible server at a given arrival rate, and prints its clients' latencies."""

import argparse
import asyncio
import os
import random
import sys
import time
import warnings
from itertools import pairwise
from typing import NamedTuple

import numpy
import openai

from benchmarks.harness.running import table
from benchmarks.inputs.workload import NEW_TOKENS, PROMPT_TOKENS, random_prompts


class Timing(NamedTuple):
    # Latency counts from when a request was due, so that a late client cannot hide a slow server.
    due_at: float
    chunk_times: list[float]


async def time_request(
    client: openai.AsyncOpenAI,
    model: str,
    prompt: list[int],
    new_tokens: int,
    due_at: float,
) -> Timing:
    await asyncio.sleep(due_at - time.perf_counter())
    stream = await client.completions.create(
        model=model,
        prompt=prompt,
        stream=True,
        max_tokens=new_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
    )
    chunk_times = [time.perf_counter() async for chunk in stream if chunk.choices]
    return Timing(due_at, chunk_times)


def latency_table(timings: list[Timing]) -> str:
    first_token_s = [timing.chunk_times[0] - timing.due_at for timing in timings]
    inter_token_s = []
    for timing in timings:
        inter_token_s += [later - earlier for earlier, later in pairwise(timing.chunk_times)]

    latencies = {
        "Time to first token (TTFT)": first_token_s,
        "Inter-token latency (ITL)": inter_token_s,
    }
    rows = []
    for name, seconds in latencies.items():
        if seconds:
            p50_s, p99_s = numpy.percentile(seconds, (50, 99))
            rows.append((name, f"{p50_s * 1e3:.0f}", f"{p99_s * 1e3:.0f}"))
    return table(["", "p50 (ms)", "p99 (ms)"], rows)


async def run_load(arguments: argparse.Namespace) -> str:
    key = os.environ.get("OPENAI_API_KEY", "none")
    rng = random.Random(0)
    async with openai.AsyncOpenAI(base_url=arguments.url, api_key=key, max_retries=0) as client:
        models = arguments.model
        if not models:
            listed = await client.models.list()
            models = [listed.data[0].id]
        prompts = random_prompts(arguments.requests, time.time_ns(), arguments.prompt_tokens)
        started_at = time.perf_counter()
        due_at = started_at
        requests = []
        for index, prompt in enumerate(prompts):
            model = models[index % len(models)]
            requests.append(time_request(client, model, prompt, arguments.new_tokens, due_at))
            due_at += rng.expovariate(arguments.rate)
        results = await asyncio.gather(*requests, return_exceptions=True)
    elapsed_s = time.perf_counter() - started_at

    completed = [result for result in results if isinstance(result, Timing) and result.chunk_times]
    if not completed:
        sys.exit(f"No request completed: {results[0]!r}")
    summary = f"{len(completed)} of {len(results)} requests done in {elapsed_s:.1f} s, at {arguments.rate:g} a second."
    return f"{summary}\n\n{latency_table(completed)}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.url", description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000/v1; the key is OPENAI_API_KEY")
    parser.add_argument("--model", action="append", help="may be repeated, for adapters; by default the first listed")
    parser.add_argument("--rate", type=float, default=1, help="requests a second, as a Poisson process")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    arguments = parser.parse_args(argv)
    if min(arguments.rate, arguments.requests, arguments.prompt_tokens, arguments.new_tokens) <= 0:
        parser.error("the rate and the counts must be above 0")
    # The client deprecates the completions route. No other takes token ids, which fix a prompt's
    # length.
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
    try:
        print(asyncio.run(run_load(arguments)))
    except openai.APIError as error:
        sys.exit(f"{arguments.url}: {error}")


if __name__ == "__main__":
    main()
