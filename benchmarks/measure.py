"""One round of one contender, in a process of its own. Prints its figures as JSON."""

import json
import resource
import sys
import time

import psutil

from benchmarks.contenders import CONTENDERS, Generate
from benchmarks.workload import NEW_TOKENS, REQUESTS, random_prompts


def seconds(generate: Generate, requests: int, new_tokens: int, seed: int) -> float:
    prompts = random_prompts(requests, seed)
    start = time.perf_counter()
    outputs = generate(prompts, new_tokens)
    elapsed = time.perf_counter() - start
    assert [len(each) for each in outputs] == [new_tokens] * requests
    return elapsed


def measure(name: str, model: str) -> dict[str, float]:
    generate = CONTENDERS[name](model)
    seconds(generate, 1, 1, seed=0)
    figures = {"start": time.time() - psutil.Process().create_time()}
    seconds(generate, 1, 8, seed=1)
    for key, requests in (("decode_one", 1), ("decode_many", REQUESTS)):
        # Engines report their phases differently, so decoding is the whole job less the same job with one token.
        whole = seconds(generate, requests, NEW_TOKENS, seed=10 + requests)
        prefill = seconds(generate, requests, 1, seed=100 + requests)
        figures[key] = requests * (NEW_TOKENS - 1) / (whole - prefill)
    figures["job"] = whole
    unit = 1 if sys.platform == "darwin" else 1024
    return figures | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
