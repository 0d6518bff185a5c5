"""From a process's start to its first token, beside transformers' `pipeline`; and Inductor's time by the depth."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.inputs.workload import MODEL
from benchmarks.running import run, seconds_since_start, spread, table


def first_token(way: str, model: str) -> float:
    if way == "pipeline":
        from transformers import pipeline

        pipeline("text-generation", model)("Hello", max_new_tokens=1)
    else:
        from compile_engine import load

        engine = load(model, compile="background" if way == "cold" else True)
        engine.generate("Hello", max_tokens=1)
        seconds = seconds_since_start()
        engine._client.stop_compiling()  # which would slow the next round
        return seconds
    return seconds_since_start()


def stages(layers: str, model: str) -> tuple[float, float]:
    """Seconds in the trace and the passes, and in Inductor. Neither reads a weight."""
    import torch
    from transformers import AutoConfig

    from compile_engine.cache.store import Cache
    from compile_engine.compiler.backends import AOTInductorCompiler
    from compile_engine.compiler.build import ModelBundle, build_spec
    from compile_engine.compiler.loader import load_kernels
    from compile_engine.config import DeviceConfig, ParallelConfig, PassConfig
    from compile_engine.hf.source import open_structure
    from compile_engine.startup.device_policy import compile_target

    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.from_pretrained(model, num_hidden_layers=int(layers)).save_pretrained(folder)
        source = open_structure(folder, None, False)
        cache = Cache()
    load_kernels(cache)
    target = compile_target(torch.device("cpu"), source, DeviceConfig(), ParallelConfig())
    start = time.perf_counter()
    spec = build_spec(ModelBundle(source, target, PassConfig()), cache).spec
    traced = time.perf_counter()
    for block in spec.subgraphs:
        AOTInductorCompiler("cpu", cache, whole=True).compile(block)
    return traced - start, time.perf_counter() - traced


def cold(*arguments: object) -> Any:
    """With only the kernels in the cache, as a wheel has them."""
    from compile_engine.cache.store import Cache

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as inductors:
        for kernels in Cache().root.glob("kernels-*/"):
            shutil.copytree(kernels, Path(ours, kernels.parent.name, kernels.name))
        return run("starting", *arguments, COMPILE_ENGINE_CACHE=ours, TORCHINDUCTOR_CACHE_DIR=inductors)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starting", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--depths", type=int, nargs="*", default=(8, 80))
    arguments = parser.parse_args()
    model = arguments.model
    ways = {"pipeline": partial(run, "starting"), "warm": partial(run, "starting"), "cold": cold}
    run("starting", "first_token", "warm", model)
    rounds = [[start("first_token", way, model) for way, start in ways.items()] for _ in range(arguments.rounds)]
    times = dict(zip(ways, zip(*rounds, strict=True), strict=True))
    times["cold, waiting for the compiler"] = (cold("first_token", "waiting", model),)
    rows = [
        (way, spread(each), spread([a / b for a, b in zip(each, times["pipeline"], strict=False)], 2))
        for way, each in times.items()
    ]
    print(table(["Start", "To the first token (s)", "Times the pipeline's"], rows), end="\n\n")
    rows = [(depth, *(f"{each:.1f}" for each in cold("stages", depth, model))) for depth in arguments.depths]
    print(table(["Layers", "Trace and passes (s)", "Inductor (s)"], rows))


if __name__ == "__main__":
    if sys.argv[1:2] in (["first_token"], ["stages"]):
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
