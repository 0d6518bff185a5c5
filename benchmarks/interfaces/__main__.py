"""Times each feature of a request through Python, HTTP and `compile-engine batch`, alone and in a batch.

Each figure is the speed over that of plain greedy requests through Python, in the same round. The
command's start is left out.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import compile_engine
from benchmarks.harness.running import table
from benchmarks.harness.wire import run_coroutine
from benchmarks.inputs.workload import MODEL, random_prompts
from benchmarks.interfaces.timers import GREEDY, Body, through_command, through_http, through_python
from benchmarks.peers.prepare import save_adapters

_BATCH_REQUESTS = 24
_PROMPT_TOKENS = 48
_LONG_STRING = {"type": "object", "properties": {"a": {"type": "string", "minLength": 400}}, "required": ["a"]}


def features(is_large: bool) -> dict[str, Body]:
    """Returns each feature's fields, with lists of a usual length or of the most that is allowed."""
    words = [f"zq{number}x" for number in range(256 if is_large else 2)]
    token_ids = list(range(100, 20_100 if is_large else 110))
    return {
        "Greedy": {},
        "Top-p": {"temperature": 1, "top_p": 0.9},
        "Top-k and min-p": {"temperature": 1, "top_k": 40, "min_p": 0.05},
        "Three penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
        "Stop strings": {"stop": words},
        "Bad words": {"bad_words": words},
        "Logit bias": {"logit_bias": dict.fromkeys(token_ids, 1)},
        "Allowed tokens": {"allowed_token_ids": token_ids},
        "Log-probabilities": {"logprobs": 20 if is_large else 1},
        "A JSON schema": {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _LONG_STRING}}
        },
        "An adapter": {"model": "adapter0"},
        "A mix of adapters": {"adapters": {"adapter0": 0.5, "adapter3": 0.5}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=features(False), default=list(features(False)), metavar="FEATURE")
    arguments = parser.parse_args()
    options = {"quantization": "int4", "speculative": "off", "enable_prefix_caching": False}
    command = [sys.executable, "-m", "compile_engine", "batch", arguments.model]
    command += ["--quantization=int4", "--speculative=off", "--no-enable-prefix-caching"]
    prompts = random_prompts(_BATCH_REQUESTS, 0, _PROMPT_TOKENS)

    rows = []
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(save_adapters, arguments.model, Path(root)).result()
        adapters = {name: f"{root}/{name}" for name in ("adapter0", "adapter3")}
        adapter_flags = [f"--adapter={name}={folder}" for name, folder in adapters.items()]
        with compile_engine.load(arguments.model, adapters=adapters, **options) as engine:
            port = engine.serve(port=0, block=False).port

            def over_http(bodies: list[Body]) -> float:
                return pool.submit(run_coroutine, through_http, port, bodies).result()

            for name in arguments.only:
                cells = []
                for is_large in (False, True):
                    fields = features(is_large)[name]
                    batch = prompts if is_large else prompts[:1]
                    bodies = [GREEDY | fields | {"prompt": prompt} for prompt in batch]
                    timers = [
                        partial(through_python, engine, batch, {}),
                        partial(through_python, engine, batch, fields),
                        partial(over_http, bodies),
                    ]
                    plain_s, *seconds = (min(timer() for _ in range(2 if is_large else 5)) for timer in timers)
                    cells += [f"{plain_s / each:.2f}" for each in seconds]
                flags = adapter_flags if fields.keys() & {"model", "adapters"} else []
                start_s = min(through_command(command + flags, [{"prompt": [5], "max_tokens": 1}]) for _ in range(2))
                cells.append(f"{plain_s / (through_command(command + flags, bodies) - start_s):.2f}")
                rows.append([name, *cells])
                print(*rows[-1], f"(the command starts in {start_s:.1f} s)", file=sys.stderr)
    print(table(["Feature", "One, Python", "One, HTTP", "Batch, Python", "Batch, HTTP", "Batch, command"], rows))


if __name__ == "__main__":
    main()
