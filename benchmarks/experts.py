"""Data-parallel attention on two ranks, with a small random model of DeepSeek-V3's kind: its memory, and its overlap.

The link is slowed as in `benchmarks.overlap`, so it too needs Linux, `unshare` and `tc`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import compile_engine
from benchmarks.overlap import INSIDE, compare, in_own_network
from benchmarks.running import table
from compile_engine.entrypoints.api import client_of
from compile_engine.executor.worker import Worker

_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 7,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 384,
}


def _peak_bytes() -> int:
    """Unlike ru_maxrss, this does not count the parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _held(worker: Worker) -> tuple[int, int, int]:
    """In bytes: its experts, all its weights, and its process's peak."""
    program = worker.program
    experts = sum(program.bound(weight).nbytes for weight in program.spec.weights if ".experts." in weight.names[0])
    return experts, worker.memory().weights, _peak_bytes()


def memory(folder: str) -> str:
    rows = []
    for title, options in {
        "One rank": {"distributed_executor_backend": "mp"},
        "tensor_parallel_size=2": {"tensor_parallel_size": 2},
        "attention_data_parallel_size=2": {"attention_data_parallel_size": 2},
    }.items():
        with compile_engine.load(folder, compile=False, **options) as engine:
            client: Any = client_of(engine)
            sizes = map(max, zip(*client.core.collective_rpc(_held), strict=True))
            rows.append((title, *(f"{size / 1e6:.0f}" for size in sizes), f"{client.gauges().kv_tokens:,}"))
    return table(["", "A rank's experts (MB)", "Its weights (MB)", "Its peak memory (MB)", "KV cache (tokens)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--links", type=int, nargs="+", default=(0, 500, 150), help="in Mbit/s; 0 for no limit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if os.environ.get(INSIDE) != str(os.getpid()):
        in_own_network("benchmarks.experts", *sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("deepseek_v3", **_SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        options = {"attention_data_parallel_size": 2, "compile": False}
        print(compare(folder, arguments.links, arguments.rounds, prompts=8, **options), flush=True)
        print(memory(folder) if arguments.memory else "")


if __name__ == "__main__":
    from benchmarks import experts  # by this name, the ranks can import its functions

    experts.main()
