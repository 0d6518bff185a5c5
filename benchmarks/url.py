"""Loads any OpenAI-compatible server at a given arrival rate, and prints the latencies that its clients see."""

import argparse
import asyncio
import os
import random
import sys
import time
import warnings
from itertools import pairwise

import numpy
import openai

from benchmarks.inputs.workload import NEW_TOKENS, PROMPT_TOKENS, random_prompts
from benchmarks.running import table


async def one(client: openai.AsyncOpenAI, model: str, prompt: list[int], new_tokens: int, at: float) -> list[float]:
    """When it was due, and when each chunk came. A client that is late must not hide the server's being slow."""
    await asyncio.sleep(at - time.perf_counter())
    options = {"max_tokens": new_tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    stream = await client.completions.create(model=model, prompt=prompt, stream=True, **options)
    return [at, *[time.perf_counter() async for chunk in stream if chunk.choices]]


async def load(arguments: argparse.Namespace) -> str:
    key = os.environ.get("OPENAI_API_KEY", "none")
    chance = random.Random(0)
    async with openai.AsyncOpenAI(base_url=arguments.url, api_key=key, max_retries=0) as client:
        models = arguments.model or [(await client.models.list()).data[0].id]
        prompts = random_prompts(arguments.requests, time.time_ns(), arguments.prompt_tokens)
        start = time.perf_counter()
        arrivals = start + numpy.cumsum([0, *(chance.expovariate(arguments.rate) for _ in prompts[1:])])
        requests = (
            one(client, models[i % len(models)], prompt, arguments.new_tokens, at)
            for i, (prompt, at) in enumerate(zip(prompts, arrivals, strict=True))
        )
        results = await asyncio.gather(*requests, return_exceptions=True)
    elapsed = time.perf_counter() - start
    completed = [each for each in results if isinstance(each, list) and each[1:]]
    if not completed:
        sys.exit(f"No request completed: {results[0]!r}")
    latencies = {
        "Time to first token (TTFT)": [each[1] - each[0] for each in completed],
        "Inter-token latency (ITL)": [b - a for each in completed for a, b in pairwise(each[1:])],
    }
    rows = [
        (name, *(f"{value * 1e3:.0f}" for value in numpy.percentile(each, (50, 99))))
        for name, each in latencies.items()
        if each
    ]
    counts = f"{len(completed)} of {len(results)} requests done in {elapsed:.1f} s, at {arguments.rate:g} a second."
    return f"{counts}\n\n{table(['', 'p50 (ms)', 'p99 (ms)'], rows)}"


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
    # The client deprecates the completions route, but no other takes token ids, which fix a prompt's length.
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
    try:
        print(asyncio.run(load(arguments)))
    except openai.APIError as error:
        sys.exit(f"{arguments.url}: {error}")


if __name__ == "__main__":
    main()
