"""One round of one contender, in a process of its own. Prints its figures as JSON."""

import json
import resource
import sys
import time
from pathlib import Path

import psutil

from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.workload import NEW_TOKENS, REQUESTS, random_prompts


def seconds(
    contender: Contender, requests: int, new_tokens: int, seed: int, adapters: list[str] | None = None
) -> float:
    prompts = random_prompts(requests, seed)
    start = time.perf_counter()
    outputs = contender.generate(prompts, new_tokens, adapters)
    elapsed = time.perf_counter() - start
    assert [len(each) for each in outputs] == [new_tokens] * requests
    return elapsed


def measure(name: str, model: str, adapter_root: str) -> dict[str, float]:
    contender = CONTENDERS[name](model)
    seconds(contender, 1, 1, seed=0)
    figures = {"start": time.time() - psutil.Process().create_time()}
    seconds(contender, 1, 8, seed=1)
    for key, requests in (("decode_one", 1), ("decode_many", REQUESTS)):
        # Engines report their phases differently, so decoding is the whole job less the same job with one token.
        whole = seconds(contender, requests, NEW_TOKENS, seed=10 + requests)
        prefill = seconds(contender, requests, 1, seed=100 + requests)
        figures[key] = requests * (NEW_TOKENS - 1) / (whole - prefill)
    figures["job"] = whole
    unit = 1 if sys.platform == "darwin" else 1024
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    folders = sorted(Path(adapter_root).iterdir())
    contender.add_adapters(folders)
    names = [folders[i % len(folders)].name for i in range(REQUESTS)]
    figures["adapter_job"] = seconds(contender, REQUESTS, NEW_TOKENS, seed=2, adapters=names)
    return figures | {"adapter_share": 100 * figures["job"] / figures["adapter_job"]}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
