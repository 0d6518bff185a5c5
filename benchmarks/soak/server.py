"""This module saves the soak test's model and adapters, and serves them in another process."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs.workload import ADAPTERS, MODEL

# These adapters are loaded by name, from the first of the folders below.
NAMES = ("a", "b", "c")
# These folders are served on demand, a few at a time.
ON_DEMAND = [f"adapter{number}" for number in range(ADAPTERS)]
MAX_CPU_LORAS = 4
LOG_FILE = "log"


class ServerProcess(NamedTuple):
    port: int
    pid: int


def save_model(model: str | None, root: Path) -> str:
    """Saves adapters for the model, and returns its name.

    Without a model, it saves a tiny random one, on which the server is the bottleneck.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    from benchmarks.peers.prepare import save_adapters

    if model is None:
        torch.manual_seed(0)
        model = str(root / "model")
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        config = LlamaConfig(
            vocab_size=len(tokenizer),
            max_position_embeddings=8192,
            initializer_range=0.2,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(model)
        tokenizer.save_pretrained(model)
    save_adapters(model, root)
    return model


@contextlib.contextmanager
def serving(model: str, root: Path) -> Iterator[ServerProcess]:
    flags = [
        "--port=0",
        # Memory grows by design until the prefix cache has filled the pool, so the pool is small.
        "--kv-cache-tokens=65536",
        f"--adapter-root={root}",
        "--adapters-on-demand",
        "--adapter-uploads",
        f"--max-cpu-loras={MAX_CPU_LORAS}",
    ]
    flags += [f"--adapter={name}={root}/adapter{number}" for number, name in enumerate(NAMES)]
    command = [sys.executable, "-m", "compile_engine", "serve", model, *flags]
    num_threads = max((os.cpu_count() or 1) - 1, 1)  # one core is left to the clients
    environment = os.environ | {"OMP_NUM_THREADS": str(num_threads)}
    log = root / LOG_FILE
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream, env=environment) as server:
        try:
            while not (address := re.search(r"127\.0\.0\.1:(\d+)", log.read_text())):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield ServerProcess(port=int(address[1]), pid=server.pid)
        finally:
            server.terminate()
