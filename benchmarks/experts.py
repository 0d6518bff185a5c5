"""Measures the memory and the overlap of data-parallel attention on two ranks.

The model is a small random one of DeepSeek-V3's kind. The link is slowed as in
`benchmarks.overlap`, so this too needs Linux, `unshare` and `tc`.
"""

import argparse
import os
import sys
import tempfile
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import compile_engine
from benchmarks.harness.running import peak_resident_bytes, table
from benchmarks.overlap import is_in_own_network, overlap_table, restart_in_own_network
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
_LAYOUTS: dict[str, dict[str, Any]] = {
    "One rank": {"distributed_executor_backend": "mp"},
    "tensor_parallel_size=2": {"tensor_parallel_size": 2},
    "attention_data_parallel_size=2": {"attention_data_parallel_size": 2},
}


class RankMemory(NamedTuple):
    expert_bytes: int
    weight_bytes: int
    peak_bytes: int


def _rank_memory(worker: Worker) -> RankMemory:
    model = worker.model
    experts = [weight for weight in model.spec.weights if ".experts." in weight.names[0]]
    return RankMemory(
        expert_bytes=sum(model.weights[weight].nbytes for weight in experts),
        weight_bytes=worker.memory().weights,
        peak_bytes=peak_resident_bytes(os.getpid()),
    )


def memory_table(folder: str) -> str:
    rows = []
    for title, options in _LAYOUTS.items():
        with compile_engine.load(folder, compile=False, speculative="off", **options) as engine:
            client: Any = client_of(engine)
            ranks = client.thread.collective_rpc(_rank_memory)
            kv_tokens = client.gauges().kv_tokens
        largest_mb = [f"{max(sizes) / 1e6:.0f}" for sizes in zip(*ranks, strict=True)]
        rows.append((title, *largest_mb, f"{kv_tokens:,}"))
    head = [
        "",
        "A rank's experts (MB)",
        "Its weights (MB)",
        "Its peak memory (MB)",
        "KV cache (tokens)",
    ]
    return table(head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--links", type=int, nargs="+", default=(0, 500, 150), help="in Mbit/s; 0 for no limit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if not is_in_own_network():
        restart_in_own_network("benchmarks.experts", *sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("deepseek_v3", **_SHAPE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        overlap = overlap_table(
            folder,
            arguments.links,
            arguments.rounds,
            num_prompts=8,
            attention_data_parallel_size=2,
            compile=False,
        )
        print(overlap, flush=True)
        if arguments.memory:
            print(memory_table(folder))


if __name__ == "__main__":
    from benchmarks import experts  # under this name, the ranks can import its functions

    experts.main()
