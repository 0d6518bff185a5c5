"""These functions time the same requests through each interface."""

import asyncio
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness.running import seconds_of
from benchmarks.harness.wire import post_request, send

Body = dict[str, Any]
GREEDY: Body = {"max_tokens": 32, "temperature": 0, "ignore_eos": True}
_ROUTE = "/v1/completions"


def through_python(engine: Any, prompts: list[list[int]], fields: Body) -> float:
    sampling = GREEDY | fields
    adapter = sampling.pop("model", None) or sampling.pop("adapters", None)
    return seconds_of(engine.generate, prompts, adapter, **sampling)


async def through_http(port: int, bodies: list[Body]) -> float:
    requests = [post_request(_ROUTE, body) for body in bodies]
    started_at = time.perf_counter()
    replies = await asyncio.gather(*(send(port, request) for request in requests))
    assert all(reply.status == 200 for reply in replies), replies[0].body
    return time.perf_counter() - started_at


def through_command(command: list[str], bodies: list[Body]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        requests = Path(folder, "in.jsonl")
        rows = [{"custom_id": str(i), "method": "POST", "url": _ROUTE, "body": body} for i, body in enumerate(bodies)]
        requests.write_text("".join(json.dumps(row) + "\n" for row in rows))
        results = Path(folder, "out.jsonl")
        seconds = seconds_of(subprocess.run, [*command, requests, results], check=True, capture_output=True)
        assert all(json.loads(line)["response"]["status_code"] == 200 for line in results.read_text().splitlines())
    return seconds
