"""One round of one contender, in a process of its own. Prints its figures as JSON."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks.inputs.workload import LONG_TOKENS, NEW_TOKENS, PROMPT_TOKENS, REQUESTS, random_prompts
from benchmarks.peers.contenders import CONTENDERS, Contender
from benchmarks.running import seconds_since_start

WORKS = ("one", "many", "long", "adapters")
_SEEDS = iter(range(10**6))


def seconds(
    contender: Contender, requests: int, new_tokens: int, length: int = PROMPT_TOKENS, adapters: list[str] | None = None
) -> float:
    prompts = random_prompts(requests, next(_SEEDS), length)
    start = time.perf_counter()
    counts = contender.generate(prompts, new_tokens, adapters)
    elapsed = time.perf_counter() - start
    assert counts == [new_tokens] * requests
    return elapsed


def phases(contender: Contender, requests: int, length: int, new_tokens: int = NEW_TOKENS) -> tuple[float, float]:
    """Prefill and decoding, in seconds. Engines report them differently, so decoding is a job less its first token."""
    prefill = seconds(contender, requests, 1, length)
    return prefill, seconds(contender, requests, new_tokens, length) - prefill


def peak_mb() -> float:
    """Of this process, or of the server that it runs."""
    for child in psutil.Process().children():
        return int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(name: str, model: str, work: str, *works: str) -> dict[str, float]:
    contender = CONTENDERS[name].start(model, Path(work))
    seconds(contender, 1, 1, length=8)
    figures = {"start": seconds_since_start()}
    seconds(contender, 1, 8)
    if "one" in works:
        prefill, decode = map(
            statistics.median, zip(*(phases(contender, 1, PROMPT_TOKENS) for _ in "123"), strict=True)
        )
        figures |= {"decode_one": (NEW_TOKENS - 1) / decode, "prefill_one": PROMPT_TOKENS / prefill}
    if "many" in works:
        contender.expect(REQUESTS, [])
        prefill, decode = phases(contender, REQUESTS, PROMPT_TOKENS)
        figures |= {"decode_many": REQUESTS * (NEW_TOKENS - 1) / decode, "job": prefill + decode, "peak": peak_mb()}
    if "long" in works:
        contender.expect(1, [])
        prefill, decode = phases(contender, 1, LONG_TOKENS, 4 * NEW_TOKENS)
        figures |= {"long_prefill": prefill, "long_decode": (4 * NEW_TOKENS - 1) / decode}
    if "adapters" in works:
        folders = sorted(each for each in Path(work, "adapters").iterdir() if each.is_dir())
        contender.expect(REQUESTS, folders)
        names = [folders[i % len(folders)].name for i in range(REQUESTS)]
        seconds(contender, len(folders), 1, 8, names[: len(folders)])
        figures["adapter_job"] = seconds(contender, REQUESTS, NEW_TOKENS, adapters=names)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
