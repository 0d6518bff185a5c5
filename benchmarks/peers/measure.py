"""Runs one round of one contender, in a process of its own, and prints its figures as JSON."""

import itertools
import json
import resource
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness.running import peak_resident_bytes, seconds_since_start, timed
from benchmarks.inputs.workload import LONG_TOKENS, NEW_TOKENS, PROMPT_TOKENS, REQUESTS, random_prompts
from benchmarks.peers.contenders import CONTENDERS, Contender

WORKS = ("one", "many", "long", "adapters")
_SEEDS = itertools.count()


class Phases(NamedTuple):
    prefill_s: float
    decode_s: float


def job_seconds(
    contender: Contender,
    num_requests: int,
    new_tokens: int,
    prompt_tokens: int = PROMPT_TOKENS,
    adapters: list[str] | None = None,
) -> float:
    prompts = random_prompts(num_requests, next(_SEEDS), prompt_tokens)
    seconds, lengths = timed(contender.generate, prompts, new_tokens, adapters)
    assert lengths == [new_tokens] * num_requests
    return seconds


def time_phases(contender: Contender, num_requests: int, prompt_tokens: int, new_tokens: int = NEW_TOKENS) -> Phases:
    """Times decoding as a job less its first token, since engines report the phases differently."""
    prefill_s = job_seconds(contender, num_requests, 1, prompt_tokens)
    total_s = job_seconds(contender, num_requests, new_tokens, prompt_tokens)
    return Phases(prefill_s, total_s - prefill_s)


def peak_mb() -> float:
    """Returns the peak memory of the server that this process runs, or else of this process."""
    if children := psutil.Process().children():
        return peak_resident_bytes(children[0].pid) / 1e6
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def measure_one_request(contender: Contender) -> dict[str, float]:
    repeats = [time_phases(contender, 1, PROMPT_TOKENS) for _ in range(3)]
    prefill_s = statistics.median(phases.prefill_s for phases in repeats)
    decode_s = statistics.median(phases.decode_s for phases in repeats)
    return {"decode_one": (NEW_TOKENS - 1) / decode_s, "prefill_one": PROMPT_TOKENS / prefill_s}


def measure_many_requests(contender: Contender) -> dict[str, float]:
    contender.prepare(REQUESTS, [])
    phases = time_phases(contender, REQUESTS, PROMPT_TOKENS)
    return {
        "decode_many": REQUESTS * (NEW_TOKENS - 1) / phases.decode_s,
        "job": phases.prefill_s + phases.decode_s,
        "peak": peak_mb(),
    }


def measure_long_prompt(contender: Contender) -> dict[str, float]:
    contender.prepare(1, [])
    new_tokens = 4 * NEW_TOKENS
    phases = time_phases(contender, 1, LONG_TOKENS, new_tokens)
    return {"long_prefill": phases.prefill_s, "long_decode": (new_tokens - 1) / phases.decode_s}


def measure_adapters(contender: Contender, root: Path) -> dict[str, float]:
    folders = sorted(path for path in root.iterdir() if path.is_dir())
    contender.prepare(REQUESTS, folders)
    names = [folders[i % len(folders)].name for i in range(REQUESTS)]
    # This uses each adapter once, to warm up.
    job_seconds(contender, len(folders), new_tokens=1, prompt_tokens=8, adapters=names[: len(folders)])
    return {"adapter_job": job_seconds(contender, REQUESTS, NEW_TOKENS, adapters=names)}


def measure(name: str, model: str, folder: str, *works: str) -> dict[str, float]:
    contender = CONTENDERS[name].start(model, Path(folder))
    job_seconds(contender, num_requests=1, new_tokens=1, prompt_tokens=8)
    figures = {"start": seconds_since_start()}
    job_seconds(contender, num_requests=1, new_tokens=8)  # to warm up
    if "one" in works:
        figures |= measure_one_request(contender)
    if "many" in works:
        figures |= measure_many_requests(contender)
    if "long" in works:
        figures |= measure_long_prompt(contender)
    if "adapters" in works:
        figures |= measure_adapters(contender, Path(folder, "adapters"))
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
