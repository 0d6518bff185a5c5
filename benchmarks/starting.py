"""Times a process from its start to its first token, beside transformers' `pipeline`.

With --gguf it times `compile-engine serve` to its first answer, beside llama.cpp if LLAMA_CPP is set.
It also times the trace and Inductor, by the model's number of layers.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.harness.running import ratios, run_module, seconds_since_start, spread, table
from benchmarks.inputs.workload import MODEL, THREADS
from benchmarks.peers.contenders import free_port


def first_token(start: str, model: str) -> float:
    """Returns the process's age at its first token, after a pipeline, warm, cold or waiting start."""
    if start == "pipeline":
        from transformers import pipeline

        pipeline("text-generation", model)("Hello", max_new_tokens=1)
        return seconds_since_start()

    from compile_engine import load
    from compile_engine.entrypoints.api import client_of

    engine = load(model, compile="background" if start == "cold" else True)
    engine.generate("Hello", max_tokens=1)
    seconds = seconds_since_start()
    client_of(engine).stop_compiling()  # or it would slow the next round
    return seconds


def stages(num_layers: str, model: str) -> tuple[float, float]:
    """Returns the seconds in the trace and the passes, and in Inductor. Neither reads a weight."""
    import torch
    from transformers import AutoConfig

    from compile_engine.cache.store import Cache
    from compile_engine.compiler.backends import AOTInductorCompiler
    from compile_engine.compiler.build import ModelBundle, build_spec
    from compile_engine.compiler.kernels import load_kernels
    from compile_engine.config import DeviceConfig, ParallelConfig, PassConfig
    from compile_engine.hf.source import open_structure
    from compile_engine.startup.device_policy import compile_target

    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.from_pretrained(model, num_hidden_layers=int(num_layers)).save_pretrained(folder)
        source = open_structure(folder, None, False)
        cache = Cache()
    load_kernels(cache)
    target = compile_target(torch.device("cpu"), source, DeviceConfig(), ParallelConfig())
    started_at = time.perf_counter()
    spec = build_spec(ModelBundle(source, target, PassConfig()), cache).spec
    traced_at = time.perf_counter()
    for subgraph in spec.subgraphs:
        AOTInductorCompiler("cpu", cache, builds_all=True).compile(subgraph)
    return traced_at - started_at, time.perf_counter() - traced_at


# A new process runs one of these when its name is the first argument.
_MEASUREMENTS = {"first_token": first_token, "stages": stages}


def run_cold(*arguments: object, has_kernels: bool = True) -> Any:
    """Runs a measurement with only the kernels in the cache, as a wheel has them, or with nothing."""
    from compile_engine.cache.store import Cache

    with tempfile.TemporaryDirectory() as our_cache, tempfile.TemporaryDirectory() as inductor_cache:
        for kernels in Cache().root.glob("kernels-*/") if has_kernels else ():
            shutil.copytree(kernels, Path(our_cache, kernels.parent.name, kernels.name))
        return run_module(
            "starting",
            *arguments,
            COMPILE_ENGINE_CACHE=our_cache,
            TORCHINDUCTOR_CACHE_DIR=inductor_cache,
        )


def first_token_table(model: str, num_rounds: int) -> str:
    run_module("starting", "first_token", "warm", model)  # this fills the cache
    seconds_by_start: dict[str, list[float]] = {"pipeline": [], "warm": [], "cold": [], "from source": []}
    for _ in range(num_rounds):
        for start in ("pipeline", "warm"):
            seconds_by_start[start].append(run_module("starting", "first_token", start, model))
        seconds_by_start["cold"].append(run_cold("first_token", "cold", model))
        seconds_by_start["from source"].append(run_cold("first_token", "cold", model, has_kernels=False))
    seconds_by_start["cold, waiting for the compiler"] = [run_cold("first_token", "waiting", model)]

    rows = []
    for start, seconds in seconds_by_start.items():
        pipeline_seconds = seconds_by_start["pipeline"][: len(seconds)]
        rows.append((start, spread(seconds), spread(ratios(seconds, pipeline_seconds), 2)))
    return table(["Start", "To the first token (s)", "Times the pipeline's"], rows)


def seconds_to_answer(command: list[Any]) -> float:
    """Starts a server, and returns its age when it has answered a chat with one token."""
    port = free_port()
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"})
    started_at = time.perf_counter()
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            try:
                build_opener(ProxyHandler({})).open(request).close()
            except OSError:
                time.sleep(0.02)
                continue
            seconds = time.perf_counter() - started_at
            server.kill()
            return seconds
    sys.exit(f"{command} failed.")


def serving_table(file: Path, num_rounds: int) -> str:
    ours = [sys.executable, "-m", "compile_engine"]
    subprocess.run([*ours, "compile", file], check=True, stdout=sys.stderr)
    commands = {"compile_engine": [*ours, "serve", file]}
    if tree := os.environ.get("LLAMA_CPP"):
        commands["llama.cpp"] = [Path(tree, "build/bin/llama-server"), "-m", file, "-t", str(THREADS), "--offline"]
    rounds = [[seconds_to_answer(command) for command in commands.values()] for _ in range(num_rounds)]
    rows = [(name, spread(seconds, 2)) for name, *seconds in zip(commands, *rounds, strict=True)]
    return table(["A warm server", "To its first answer (s)"], rows)


def stage_table(model: str, depths: list[int]) -> str:
    rows = []
    for num_layers in depths:
        trace_s, inductor_s = run_cold("stages", num_layers, model)
        rows.append((num_layers, f"{trace_s:.1f}", f"{inductor_s:.1f}"))
    return table(["Layers", "Trace and passes (s)", "Inductor (s)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starting", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--depths", type=int, nargs="*", default=(8, 80))
    parser.add_argument("--gguf", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.gguf:
        print(serving_table(arguments.gguf, arguments.rounds), end="\n\n")
    print(first_token_table(arguments.model, arguments.rounds), end="\n\n")
    print(stage_table(arguments.model, arguments.depths))


if __name__ == "__main__":
    if len(sys.argv) > 1 and sys.argv[1] in _MEASUREMENTS:
        measure = _MEASUREMENTS[sys.argv[1]]
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
