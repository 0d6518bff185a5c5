"""Serves many adapters from disk on demand, and measures throughput, first uses and memory."""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import compile_engine
from benchmarks.harness.running import spread, table
from benchmarks.harness.wire import post_request, run_coroutine, send
from benchmarks.inputs.workload import MODEL, NEW_TOKENS, PROMPT_TOKENS, RANK, REQUESTS, THREADS, random_prompts

_ON_DISK = 1000
_IN_MEMORY = 32
_NAMES = [f"a{i}" for i in range(_ON_DISK)]  # from the most popular down
_ZIPF_REQUESTS = 3 * REQUESTS
_STEPS_BEFORE_FIRST_USE = 12
_ROUTE = "/v1/completions"
_WEIGHTS = "adapter_model.safetensors"


def save_adapters(model: str, root: Path, names: set[str]) -> None:
    """Saves random adapters in bfloat16."""
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    shapes = {key: tensor.shape for key, tensor in peft.get_peft_model_state_dict(adapted).items()}
    for name in names:
        adapted.peft_config["default"].save_pretrained(str(root / name))
        tensors = {key: (torch.randn(shape) / 100).bfloat16() for key, shape in shapes.items()}
        save_file(tensors, root / name / _WEIGHTS)


async def job_seconds(port: int, models: list[str], seed: int, max_tokens: int) -> float:
    """Sends a request for each of `models`, REQUESTS at a time."""
    in_flight = asyncio.Semaphore(REQUESTS)

    async def ask(model: str, prompt: list[int]) -> None:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        async with in_flight:
            reply = await send(port, post_request(_ROUTE, body))
        assert json.loads(reply.body)["usage"]["completion_tokens"] == max_tokens

    started_at = time.perf_counter()
    await asyncio.gather(*map(ask, models, random_prompts(len(models), seed)))
    return time.perf_counter() - started_at


async def longest_gap_steps(port: int, base_model: str, new_adapter: str) -> float:
    """Returns a stream's longest gap while an adapter is first used, in the stream's median steps."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stream_body = {
        "model": base_model,
        "prompt": [5],
        "max_tokens": 1000,
        "ignore_eos": True,
        "logprobs": 0,
        "stream": True,
    }
    writer.write(post_request(_ROUTE, stream_body))
    token_times = []
    first_use = None
    while first_use is None or not first_use.done():
        await reader.readuntil(b"data: ")
        token_times.append(time.perf_counter())
        if len(token_times) == _STEPS_BEFORE_FIRST_USE:
            body = {"model": new_adapter, "prompt": [6], "max_tokens": 1}
            first_use = asyncio.ensure_future(send(port, post_request(_ROUTE, body)))
    writer.transport.abort()
    assert first_use.result().status == 200

    gaps = [later - earlier for earlier, later in itertools.pairwise(token_times)]
    num_gaps_before = _STEPS_BEFORE_FIRST_USE - 1
    return max(gaps[num_gaps_before:]) / statistics.median(gaps[:num_gaps_before])


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class Clients:
    """Sends jobs to the server from another process, each job with prompts of its own."""

    def __init__(self, pool: ProcessPoolExecutor, port: int, base_model: str) -> None:
        self._pool = pool
        self._port = port
        self._seeds = itertools.count()
        self.base_model = base_model

    def seconds(self, models: list[str], max_tokens: int = NEW_TOKENS) -> float:
        arguments = (self._port, models, next(self._seeds), max_tokens)
        return self._pool.submit(run_coroutine, job_seconds, *arguments).result()

    def longest_gap(self, new_adapter: str) -> float:
        arguments = (self._port, self.base_model, new_adapter)
        return self._pool.submit(run_coroutine, longest_gap_steps, *arguments).result()


def memory_per_adapter(clients: Clients, root: Path) -> float:
    """Returns the memory that a loaded adapter takes, as a multiple of its file's size."""
    clients.seconds([clients.base_model] * REQUESTS)
    clients.seconds(_NAMES[:1], max_tokens=1)
    bytes_before = resident_bytes()
    file_bytes = (root / _NAMES[0] / _WEIGHTS).stat().st_size
    clients.seconds(_NAMES[:REQUESTS], max_tokens=1)
    return (resident_bytes() - bytes_before) / (REQUESTS - 1) / file_bytes


def measure_round(clients: Clients, zipf_traffic: list[str], unused_names: list[str]) -> dict[str, float]:
    """Returns a round's figures by their titles. It needs two adapters that were never used."""
    first_use_name, gap_name = unused_names
    clients.seconds(_NAMES[:REQUESTS], max_tokens=1)  # this loads them
    base_s = clients.seconds([clients.base_model] * REQUESTS)
    eight_adapters_s = clients.seconds(_NAMES[:8] * (REQUESTS // 8))
    distinct_adapters_s = clients.seconds(_NAMES[:REQUESTS])
    zipf_s = clients.seconds(zipf_traffic)
    first_use_s = clients.seconds([first_use_name], max_tokens=1)
    second_use_s = clients.seconds([first_use_name], max_tokens=1)
    gap_steps = clients.longest_gap(gap_name)
    return {
        f"{REQUESTS} requests over 8 adapters, of base": base_s / eight_adapters_s,
        "Each with its own adapter, of base": base_s / distinct_adapters_s,
        f"Zipf traffic over {_ON_DISK:,}, of base": base_s * len(zipf_traffic) / REQUESTS / zipf_s,
        "First use, added to the first token (s)": first_use_s - second_use_s,
        "Another stream's longest gap meanwhile (steps)": gap_steps,
        "The server's memory after the round (GB)": resident_bytes() / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)

    rng = random.Random(0)
    popularity = [1 / rank for rank in range(1, _ON_DISK + 1)]
    zipf_by_round = [rng.choices(_NAMES, popularity, k=_ZIPF_REQUESTS) for _ in range(arguments.rounds)]
    unused_by_round = [[f"fresh{i}", f"fresh{i}b"] for i in range(arguments.rounds)]
    # Only the adapters that the traffic names are saved.
    saved_names = set(_NAMES[:REQUESTS]).union(*zipf_by_round, *unused_by_round)

    figures: dict[str, list[float]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        save_adapters(arguments.model, Path(root), saved_names)
        engine = compile_engine.load(
            arguments.model,
            max_cpu_loras=_IN_MEMORY,
            speculative="off",
            # The first job touches all of this pool, so that only adapters change the memory later.
            kv_cache_tokens=REQUESTS * (PROMPT_TOKENS + NEW_TOKENS),
        )
        with engine, engine.serve(port=0, block=False, adapter_root=root, adapters_on_demand=True) as server:
            clients = Clients(pool, server.port, arguments.model)
            memory_ratio = memory_per_adapter(clients, Path(root))
            figures["Memory for each loaded adapter, of its file"].append(memory_ratio)
            for zipf_traffic, unused_names in zip(zipf_by_round, unused_by_round, strict=True):
                for title, value in measure_round(clients, zipf_traffic, unused_names).items():
                    figures[title].append(value)
    print(table(["", ""], [(title, spread(values, 2)) for title, values in figures.items()]))


if __name__ == "__main__":
    main()
