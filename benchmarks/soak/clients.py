"""This module has the soak test's clients, which check every reply and count the outcomes.

An outcome is "lost" if the server did not answer as it should have, and "wrong" if its tokens
differ from those that the same request got alone.
"""

import asyncio
import functools
import random
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness.wire import events, post_request, send, upload_request
from benchmarks.inputs.hostile import hostile_grammar, hostile_upload
from benchmarks.inputs.workload import random_prompts
from benchmarks.soak.server import NAMES, ON_DEMAND, ServerProcess

NUM_CLIENTS = 64
NUM_SLOW_CLIENTS = 4
NUM_PARTS = 8
FULL_DISK_PARTS = (2, 5)
NUM_PROMPTS = 100
MAX_TOKENS = 16
ROUTE = "/v1/completions"
# An upload has the weights of one of the folders that are not loaded by name.
UPLOAD_NAMES = ("up/0", "up/1")
UPLOAD_SOURCES = ON_DEMAND[len(NAMES) :]
# The adapters of a mix have equal RoPE scalings.
MIXES = {"mix 0": {"a": 0.7, "adapter3": 0.3}, "mix 1": {"adapter1": -1, "adapter4": 2}}
MODELS = (None, *NAMES, *ON_DEMAND, *MIXES)
_REQUEST_KINDS = {"valid": 900, "left": 30, "invalid": 68, "oversized": 2}  # with their weights
_TCP_ESTABLISHED = b"\1"

# These are the right tokens, by the model and the prompt's number.
Expected = dict[tuple[str | None, int], list[str]]


class SoakResult(NamedTuple):
    outcomes: Counter[str]
    memory_mb: list[float]  # the server's, after each part


def greedy_body(model: str | None, prompt_number: int, max_tokens: int = MAX_TOKENS, **fields: Any) -> dict[str, Any]:
    model_field = {"adapters": MIXES[model]} if model in MIXES else {"model": model}
    return {
        **model_field,
        "prompt": random_prompts(1, seed=prompt_number, length=24)[0],
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        **fields,
    }


def tokens_in(reply_body: bytes, is_stream: bool) -> list[str]:
    tokens = []
    for event in events(reply_body, is_stream):
        tokens += event["choices"][0]["logprobs"]["tokens"]
    return tokens


async def answers_when_alone(port: int) -> Expected:
    expected = {}
    for model in MODELS:
        for prompt_number in range(NUM_PROMPTS):
            reply = await send(port, post_request(ROUTE, greedy_body(model, prompt_number)))
            expected[model, prompt_number] = tokens_in(reply.body, is_stream=False)
    return expected


@functools.cache
def oversized_requests() -> list[bytes]:
    definitions = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(9000)}
    definitions["d9000"] = {}
    bodies = [
        {"prompt": "ab " * 900_000},
        {"prompt": [5] * 1_000_000},
        {"prompt": [[]] * 200_000},
        {"prompt": "a", "guided_json": {"$defs": definitions, "$ref": "#/$defs/d0"}},
    ]
    requests = [post_request(ROUTE, body) for body in bodies]
    requests.append(b"POST / HTTP/1.0\r\nContent-Length: 99999999\r\n\r\n")
    return requests


class Clients:
    """Each method that sends something returns the name of its outcome."""

    def __init__(self, port: int, root: Path, expected: Expected) -> None:
        self.outcomes = Counter[str]()
        self.disk_is_full = False
        self._port = port
        self._root = root
        self._expected = expected
        self._rng = random.Random(0)
        # This has each upload's sources so far. The last is under way, or repeats the one before.
        self._sources_by_upload: dict[str, list[str]] = {}
        self._upload_lock = asyncio.Lock()

    async def run_ordinary(self, tickets: Iterator[int]) -> None:
        """Sends a request for each ticket that it draws, and at some tickets something rarer first."""
        for ticket in tickets:
            if ticket % 250 == 0:
                self._count(await self._swap_adapter())
            elif ticket % 125 == 0:
                self._count(await self._replace_upload())
            elif ticket % 250 == 50:
                self._count(await self._send_hostile_grammar())
            elif ticket % 1000 == 100 and not self.disk_is_full:
                self._count(await self._send_hostile_upload())
            self._count(await self._send_request())

    async def run_slow(self, done: asyncio.Event) -> None:
        while not done.is_set():
            try:
                outcome = await asyncio.wait_for(self._miss_a_deadline(), 600)
            except TimeoutError:
                outcome = "lost"
            self._count(outcome)

    def _count(self, outcome: str) -> None:
        self.outcomes[outcome] += 1

    async def _send_request(self) -> str:
        rng = self._rng
        (kind,) = rng.choices(list(_REQUEST_KINDS), list(_REQUEST_KINDS.values()))
        model = rng.choice([*MODELS, *self._sources_by_upload])
        prompt_number = rng.randrange(NUM_PROMPTS)
        max_tokens = rng.randint(1, MAX_TOKENS)
        body = greedy_body(model, prompt_number, max_tokens, stream=rng.random() < 0.5)
        if kind == "left":
            return await self._leave_early(body)
        try:
            if kind == "valid":
                return await self._send_valid(body, model, prompt_number)
            if kind == "invalid":
                request = post_request(ROUTE, self._invalid_variant(body))
            else:
                request = rng.choice(oversized_requests())
            reply = await send(self._port, request)
        except TimeoutError:
            return "lost"
        return kind if reply.status in (400, 404, 413) else "lost"

    async def _send_valid(self, body: dict[str, Any], model: Any, prompt_number: int) -> str:
        # An upload may answer with any version from the current one on. Its list grows meanwhile.
        sources = self._sources_by_upload.get(model, [model])
        first_possible = max(len(sources) - 2, 0)
        reply = await send(self._port, post_request(ROUTE, body))
        if reply.status != 200:
            return "lost"
        tokens = tokens_in(reply.body, body["stream"])
        for source in sources[first_possible:]:
            if tokens == self._expected[source, prompt_number][: body["max_tokens"]]:
                return "valid"
        return "wrong"

    def _invalid_variant(self, body: dict[str, Any]) -> Any:
        variants = [
            b"{",
            body | {"prompt": [-1]},
            body | {"model": "absent"},
            body | {"guided_regex": "("},
        ]
        return self._rng.choice(variants)

    async def _leave_early(self, body: dict[str, Any]) -> str:
        request = post_request(ROUTE, body | {"max_tokens": 2000})
        try:
            await send(self._port, request, timeout_s=self._rng.uniform(0.001, 0.5))
        except TimeoutError:
            return "left"
        return "lost"  # so long a request cannot have ended well this soon

    async def _miss_a_deadline(self) -> str:
        """Stays past one of the server's deadlines, at which the server must close the connection."""
        kind = self._rng.choice(("silent", "half a head", "half a body", "stalled reader"))
        if kind == "stalled reader":
            await self._stall_reading()
            return kind
        request = post_request(ROUTE, greedy_body(None, 0))
        beginnings = {"silent": b"", "half a head": request[:30], "half a body": request[:-9]}
        reply = await send(self._port, beginnings[kind], timeout_s=60)
        expected_status = 408 if kind == "half a body" else 0
        return kind if reply.status == expected_status else "lost"

    async def _stall_reading(self) -> None:
        body = greedy_body(None, 0, max_tokens=400, n=32, logprobs=20, stream=True)
        with socket.create_connection(("127.0.0.1", self._port)) as peer:
            peer.sendall(post_request(ROUTE, body))
            while peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) == _TCP_ESTABLISHED:
                await asyncio.sleep(1)

    async def _swap_adapter(self) -> str:
        number = self._rng.randrange(len(NAMES))
        body = {"lora_name": NAMES[number], "lora_path": f"adapter{number}", "load_inplace": True}
        reply = await send(self._port, post_request("/v1/load_lora_adapter", body))
        return "adapter swaps" if reply.status == 200 else "lost"

    async def _replace_upload(self) -> str:
        async with self._upload_lock:
            name = self._rng.choice(UPLOAD_NAMES)
            source = self._rng.choice(UPLOAD_SOURCES)
            sources = self._sources_by_upload.get(name, [source])
            previous_source = sources[-1]
            disk_was_full = self.disk_is_full
            sources.append(source)
            reply = await send(self._port, upload_request(name, self._root / source))
            if reply.status == 200:
                sources += [source, source]
                self._sources_by_upload[name] = sources
                return "uploads"
            sources += [previous_source, previous_source]
            if disk_was_full and reply.status:
                return "uploads to a full disk"
            return "lost"

    async def _send_hostile_grammar(self) -> str:
        is_right = await hostile_grammar(self._port, self._rng)
        return "hostile grammars" if is_right else "lost"

    async def _send_hostile_upload(self) -> str:
        async with self._upload_lock:
            is_right = await hostile_upload(self._port, self._rng, self._root / ON_DEMAND[0])
        return "hostile uploads" if is_right else "lost"


async def soak(server: ServerProcess, root: Path, num_requests: int) -> SoakResult:
    clients = Clients(server.port, root, await answers_when_alone(server.port))
    done = asyncio.Event()
    slow_clients = asyncio.gather(*(clients.run_slow(done) for _ in range(NUM_SLOW_CLIENTS)))
    process = psutil.Process(server.pid)
    usual_limit, hard_limit = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
    memory_mb = []
    child_counts = []
    for part in range(NUM_PARTS):
        # Under a limit of zero no file can grow, as on a full disk.
        clients.disk_is_full = part in FULL_DISK_PARTS
        file_limit = 0 if clients.disk_is_full else usual_limit
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (file_limit, hard_limit))

        tickets = iter(range(num_requests // NUM_PARTS))
        await asyncio.gather(*(clients.run_ordinary(tickets) for _ in range(NUM_CLIENTS)))
        memory_mb.append(process.memory_info().rss / 1e6)
        child_counts.append(len(process.children(recursive=True)))
    done.set()
    await slow_clients
    print(f"The server's child processes after each eighth: {child_counts}")
    return SoakResult(clients.outcomes, memory_mb)
