"""`compile-engine serve` under rough use.

Exits with 1 if a request is lost or wrong, a KV block is held, memory grows, or /health is slow: 100 ms at
the 99th percentile, or a second once.
"""

import argparse
import asyncio
import contextlib
import functools
import multiprocessing
import os
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import psutil

from benchmarks.inputs.hostile import hostile_grammar, hostile_upload
from benchmarks.inputs.workload import ADAPTERS, MODEL, random_prompts
from benchmarks.wire import events, request, run, send, upload

CLIENTS = 64
PARTS = 8
FULL_DISK_PARTS = (2, 5)
NAMES = ("a", "b", "c")
PROMPTS = 100
TOKENS = 16
# The folders of all are served on demand, a few at a time. An upload has the weights of one of those that have no name.
ON_DEMAND = [f"adapter{number}" for number in range(ADAPTERS)]
UPLOADS = ("up/0", "up/1")
MAX_CPU_LORAS = 4
MIXES = {"mix 0": {"a": 0.7, "adapter3": 0.3}, "mix 1": {"adapter1": -1, "adapter4": 2}}  # of equal RoPE scalings
MOST_GROWTH_MB = 30
HEALTH_P99_MS = 100
SLOWEST_HEALTH_MS = 1000
ROUTE = "/v1/completions"
Expected = dict[tuple[str | None, int], list[str]]


def greedy(model: str | None, prompt: int, count: int = TOKENS, **more: Any) -> dict[str, Any]:
    body = {"adapters": MIXES[model]} if model in MIXES else {"model": model}
    body |= {"prompt": random_prompts(1, prompt, 24)[0], "max_tokens": count, "temperature": 0}
    return body | {"ignore_eos": True, "logprobs": 0, **more}


def tokens_in(content: bytes, stream: bool) -> list[str]:
    return [token for event in events(content, stream) for token in event["choices"][0]["logprobs"]["tokens"]]


async def answers_when_alone(port: int) -> Expected:
    keys = [(model, prompt) for model in (None, *NAMES, *ON_DEMAND, *MIXES) for prompt in range(PROMPTS)]
    return {key: tokens_in((await send(port, request(ROUTE, greedy(*key))))[1], False) for key in keys}


@functools.cache
def oversized() -> list[bytes]:
    chain = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(9000)}
    bodies = [
        {"prompt": "ab " * 900_000},
        {"prompt": [5] * 1_000_000},
        {"prompt": [[]] * 200_000},
        {"prompt": "a", "guided_json": {"$defs": chain | {"d9000": {}}, "$ref": "#/$defs/d0"}},
    ]
    return [*(request(ROUTE, body) for body in bodies), b"POST / HTTP/1.0\r\nContent-Length: 99999999\r\n\r\n"]


async def one_request(port: int, chance: random.Random, expected: Expected, uploads: dict[str, list[str]]) -> str:
    """`uploads` has each one's sources so far. The last may be under way, or else it repeats the one before."""
    kind = chance.choices(("valid", "left", "invalid", "oversized"), (900, 30, 68, 2))[0]
    model = chance.choice([None, *NAMES, *ON_DEMAND, *MIXES, *uploads])
    prompt = chance.randrange(PROMPTS)
    key = (model, prompt)
    count = chance.randint(1, TOKENS)
    stream = chance.random() < 0.5
    sources = uploads.get(model, [model])
    first = max(len(sources) - 2, 0)
    body: Any = greedy(*key, count, stream=stream)
    if kind == "invalid":
        body = chance.choice([b"{", body | {"prompt": [-1]}, body | {"model": "absent"}, body | {"guided_regex": "("}])
    try:
        if kind == "left":
            await send(port, request(ROUTE, body | {"max_tokens": 2000}), chance.uniform(0.001, 0.5))
            return "lost"
        status, content = await send(port, chance.choice(oversized()) if kind == "oversized" else request(ROUTE, body))
    except TimeoutError:
        return "left" if kind == "left" else "lost"
    if status not in ((200,) if kind == "valid" else (400, 404, 413)):
        return "lost"
    right = [expected[source, prompt][:count] for source in sources[first:]]
    return "wrong" if kind == "valid" and tokens_in(content, stream) not in right else kind


async def slow_peer(port: int, chance: random.Random) -> str:
    """Each is past a deadline of the server's, which must close the connection."""
    kind = chance.choice(("silent", "half a head", "half a body", "stalled reader"))
    if kind != "stalled reader":
        whole = request(ROUTE, greedy(None, 0))
        status, _ = await send(port, {"silent": b"", "half a head": whole[:30], "half a body": whole[:-9]}[kind], 60)
        return kind if status == (408 if kind == "half a body" else 0) else "lost"
    with socket.create_connection(("127.0.0.1", port)) as peer:
        peer.sendall(request(ROUTE, greedy(None, 0, 400, n=32, logprobs=20, stream=True)))
        while peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == b"\1":  # established
            await asyncio.sleep(1)
    return kind


class Clients:
    def __init__(self, port: int, root: Path, expected: Expected) -> None:
        self.port = port
        self.expected = expected
        self.outcomes = Counter[str]()
        self.chance = random.Random(0)
        self.root = root
        self.uploads = dict[str, list[str]]()
        self.uploading = asyncio.Lock()
        self.disk_is_full = False

    async def replace_upload(self) -> str:
        async with self.uploading:
            name = self.chance.choice(UPLOADS)
            source = self.chance.choice(ON_DEMAND[len(NAMES) :])
            sources = self.uploads.get(name, [source])
            is_full = self.disk_is_full
            sources.append(source)
            status, _ = await send(self.port, upload(name, self.root / source))
            sources += [sources[-1 if status == 200 else -2]] * 2
            self.uploads |= {name: sources} if status == 200 else {}
            return "uploads" if status == 200 else "uploads to a full disk" if is_full and status else "lost"

    async def send_hostile_grammar(self) -> str:
        return "hostile grammars" if await hostile_grammar(self.port, self.chance) else "lost"

    async def send_hostile_upload(self) -> str:
        async with self.uploading:
            is_right = await hostile_upload(self.port, self.chance, self.root / ON_DEMAND[0])
        return "hostile uploads" if is_right else "lost"

    async def ordinary(self, tickets: Iterator[int]) -> None:
        for ticket in tickets:
            if ticket % 250 == 0:
                number = self.chance.randrange(len(NAMES))
                swap = {"lora_name": NAMES[number], "lora_path": f"adapter{number}", "load_inplace": True}
                status, _ = await send(self.port, request("/v1/load_lora_adapter", swap))
                self.outcomes["adapter swaps" if status == 200 else "lost"] += 1
            elif ticket % 125 == 0:
                outcome = await self.replace_upload()
                self.outcomes[outcome] += 1
            elif ticket % 250 == 50:
                outcome = await self.send_hostile_grammar()
                self.outcomes[outcome] += 1
            elif ticket % 1000 == 100 and not self.disk_is_full:
                outcome = await self.send_hostile_upload()
                self.outcomes[outcome] += 1
            outcome = await one_request(self.port, self.chance, self.expected, self.uploads)
            self.outcomes[outcome] += 1

    async def slow(self, done: asyncio.Event) -> None:
        while not done.is_set():
            try:
                outcome = await asyncio.wait_for(slow_peer(self.port, self.chance), 600)
            except TimeoutError:
                outcome = "lost"
            self.outcomes[outcome] += 1


async def rough_use(port: int, server: int, root: Path, requests: int) -> tuple[Counter[str], list[float]]:
    """The outcomes, and the server's memory after each part."""
    clients = Clients(port, root, await answers_when_alone(port))
    done = asyncio.Event()
    sizes = []
    slow = asyncio.gather(*(clients.slow(done) for _ in range(4)))
    limit = resource.prlimit(server, resource.RLIMIT_FSIZE)
    children = []
    for part in range(PARTS):
        # No file can grow, as on a full disk.
        resource.prlimit(server, resource.RLIMIT_FSIZE, (0, limit[1]) if part in FULL_DISK_PARTS else limit)
        clients.disk_is_full = part in FULL_DISK_PARTS
        tickets = iter(range(requests // PARTS))
        await asyncio.gather(*(clients.ordinary(tickets) for _ in range(CLIENTS)))
        sizes.append(psutil.Process(server).memory_info().rss / 1e6)
        children.append(len(psutil.Process(server).children(recursive=True)))
    done.set()
    await slow
    print(f"The server's child processes after each eighth: {children}")
    return clients.outcomes, sizes


def save_model(model: str | None, root: Path) -> str:
    """Without one, a tiny random model, on which the server is the bottleneck."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    from benchmarks.peers.prepare import save_adapters

    if model is None:
        torch.manual_seed(0)
        model = str(root / "model")
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, initializer_range=0.2, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(model)
        tokenizer.save_pretrained(model)
    save_adapters(model, root)
    return model


@contextlib.contextmanager
def serving(model: str, root: Path) -> Iterator[tuple[int, int]]:
    """Its port and its process. The prefix cache soon fills the pool, until which memory grows by design."""
    flags = ["--port=0", "--kv-cache-tokens=65536", f"--adapter-root={root}"]
    flags += ["--adapters-on-demand", "--adapter-uploads", f"--max-cpu-loras={MAX_CPU_LORAS}"]
    flags += [f"--adapter={name}={root}/adapter{number}" for number, name in enumerate(NAMES)]
    command = [sys.executable, "-m", "compile_engine", "serve", model, *flags]
    log = root / "log"
    environment = os.environ | {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) - 1, 1))}  # a core is the clients'
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream, env=environment) as server:
        try:
            while not (found := re.search(r"127\.0\.0\.1:(\d+)", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield int(found[1]), server.pid
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", help="in place of a tiny random one")
    parser.add_argument("--requests", type=int, default=100_000)
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    health = []
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as other:
        with serving(other.submit(save_model, arguments.model, Path(root)).result(), Path(root)) as (port, server):
            job = other.submit(run, rough_use, port, server, Path(root), arguments.requests)
            started = time.monotonic()
            while not job.done():
                asked = time.perf_counter()
                urlopen(f"http://127.0.0.1:{port}/health").read()
                health.append((time.perf_counter() - asked) * 1e3)
                time.sleep(0.05)
            (outcomes, sizes) = job.result()
            metrics = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        faults = Path(root, "log").read_text().count("Traceback")
    held = dict(re.findall(r"^compile_engine_(\w+_sequences|kv_tokens_in_use) (.*)", metrics, re.M))
    health.sort()
    print(
        f"{arguments.requests} requests from {CLIENTS} clients in {time.monotonic() - started:.0f} s: {dict(outcomes)}"
    )
    print(f"{outcomes['lost']} lost, {outcomes['wrong']} wrong, {faults} tracebacks in the log. Afterwards: {held}")
    print("Memory after each eighth (MB):", ", ".join(f"{size:.0f}" for size in sizes))
    percentiles = {share: health[int(share * (len(health) - 1))] for share in (0.5, 0.99, 0.999, 1)}
    shown = (f"{elapsed_ms:.0f}" for elapsed_ms in percentiles.values())
    print(f"/health, {len(health)} times. Median, 99%, 99.9% and slowest (ms): {', '.join(shown)}")
    growth = max(sizes[PARTS // 2 :]) - max(sizes[: PARTS // 2])
    is_clean = not (outcomes["lost"] or outcomes["wrong"] or faults or any(map(float, held.values())))
    is_responsive = percentiles[0.99] < HEALTH_P99_MS and percentiles[1] <= SLOWEST_HEALTH_MS
    sys.exit(not (is_clean and growth <= MOST_GROWTH_MB and is_responsive))


if __name__ == "__main__":
    main()
