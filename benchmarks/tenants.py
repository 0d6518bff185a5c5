"""Many adapters on disk, served on demand: throughput over the base model's, the first use of one, and memory."""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import compile_engine
from benchmarks.inputs.workload import MODEL, NEW_TOKENS, PROMPT_TOKENS, RANK, REQUESTS, THREADS, random_prompts
from benchmarks.running import spread, table
from benchmarks.wire import request, run, send

_ON_DISK = 1000
_IN_MEMORY = 32
_ZIPF_REQUESTS = 3 * REQUESTS
_STEPS_BEFORE = 12


def save_adapters(model: str, root: Path, names: set[str]) -> None:
    """In bfloat16, and only those that the traffic names."""
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    shapes = {key: tensor.shape for key, tensor in peft.get_peft_model_state_dict(adapted).items()}
    for name in names:
        adapted.peft_config["default"].save_pretrained(str(root / name))
        tensors = {key: (torch.randn(shape) / 100).bfloat16() for key, shape in shapes.items()}
        save_file(tensors, root / name / "adapter_model.safetensors")


async def job(port: int, models: list[str], seed: int, max_tokens: int = NEW_TOKENS) -> float:
    """With REQUESTS at a time."""
    places = asyncio.Semaphore(REQUESTS)

    async def one(model: str, prompt: list[int]) -> None:
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        async with places:
            _, content = await send(port, request("/v1/completions", body))
        assert json.loads(content)["usage"]["completion_tokens"] == max_tokens

    start = time.perf_counter()
    await asyncio.gather(*map(one, models, random_prompts(len(models), seed)))
    return time.perf_counter() - start


async def longest_gap(port: int, base: str, new: str) -> float:
    """Between two tokens of a stream, in its median steps, while an adapter is first used."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = {"model": base, "prompt": [5], "max_tokens": 1000, "ignore_eos": True, "logprobs": 0, "stream": True}
    writer.write(request("/v1/completions", body))
    times = []
    first_use = None
    while not (first_use and first_use.done()):
        await reader.readuntil(b"data: ")
        times.append(time.perf_counter())
        if len(times) == _STEPS_BEFORE:
            body = {"model": new, "prompt": [6], "max_tokens": 1}
            first_use = asyncio.ensure_future(send(port, request("/v1/completions", body)))
    writer.transport.abort()
    assert first_use.result()[0] == 200
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return max(gaps[_STEPS_BEFORE - 1 :]) / statistics.median(gaps[: _STEPS_BEFORE - 1])


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tenants", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    names = [f"a{i}" for i in range(_ON_DISK)]
    chance = random.Random(0)
    seeds = iter(range(10**6))
    weights = [1 / rank for rank in range(1, _ON_DISK + 1)]
    zipf = [chance.choices(names, weights, k=_ZIPF_REQUESTS) for _ in range(arguments.rounds)]
    fresh = [f"fresh{i}" for i in range(arguments.rounds)]
    found: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        save_adapters(
            arguments.model, Path(root), {*names[:REQUESTS], *fresh, *(f"{name}b" for name in fresh)}.union(*zipf)
        )
        # The first job touches all of this KV pool, so that only adapters change the memory after it.
        pool = REQUESTS * (PROMPT_TOKENS + NEW_TOKENS)
        engine = compile_engine.load(arguments.model, max_cpu_loras=_IN_MEMORY, kv_cache_tokens=pool)
        with engine, engine.serve(port=0, block=False, adapter_root=root, adapters_on_demand=True) as server:

            def seconds(models: list[str], *more: int) -> float:
                return clients.submit(run, job, server.port, models, next(seeds), *more).result()

            seconds([arguments.model] * REQUESTS)
            seconds(names[:1], 1)
            before = resident_bytes()
            size = Path(root, names[0], "adapter_model.safetensors").stat().st_size
            seconds(names[:REQUESTS], 1)
            found["Memory for each loaded adapter, of its file"] = [(resident_bytes() - before) / (REQUESTS - 1) / size]
            for traffic, new in zip(zipf, fresh, strict=True):
                seconds(names[:REQUESTS], 1)
                base = seconds([arguments.model] * REQUESTS)
                for title, value in {
                    f"{REQUESTS} requests over 8 adapters, of base": base / seconds(names[:8] * (REQUESTS // 8)),
                    "Each with its own adapter, of base": base / seconds(names[:REQUESTS]),
                    f"Zipf traffic over {_ON_DISK:,}, of base": base * len(traffic) / REQUESTS / seconds(traffic),
                    "First use, added to the first token (s)": seconds([new], 1) - seconds([new], 1),
                    "Another stream's longest gap meanwhile (steps)": clients.submit(
                        run, longest_gap, server.port, arguments.model, f"{new}b"
                    ).result(),
                    "The server's memory after the round (GB)": resident_bytes() / 1e9,
                }.items():
                    found.setdefault(title, []).append(value)
    print(table(["", ""], [(title, spread(values, 2)) for title, values in found.items()]))


if __name__ == "__main__":
    main()
