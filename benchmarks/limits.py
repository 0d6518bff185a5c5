"""What the machine allows, at 16-bit weights and float32 arithmetic. Attention is left out. Prints JSON."""

import json
import sys
import timeit

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workload import NEW_TOKENS, PROMPT_TOKENS, REQUESTS


def limits(model: str) -> dict[str, float]:
    big, square = torch.ones(2**28), torch.randn(2048, 2048)
    bytes_per_s = big.nbytes / min(timeit.repeat(big.sum, number=1, repeat=7))
    flops = 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=7))
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    head = network.get_output_embeddings().weight.numel()
    layers = sum(each.numel() for name, each in network.named_parameters() if any(map(str.isdigit, name.split("."))))

    def step_s(requests: int) -> float:
        return max(2 * (layers + head) / bytes_per_s, 2 * (layers + head) * requests / flops)

    prefill_s = 2 * REQUESTS * (layers * PROMPT_TOKENS + head) / flops
    return {
        "bandwidth": bytes_per_s / 1e9,
        "flops": flops / 1e9,
        "decode_one": 1 / step_s(1),
        "decode_many": REQUESTS / step_s(REQUESTS),
        "job": prefill_s + (NEW_TOKENS - 1) * step_s(REQUESTS),
    }


if __name__ == "__main__":
    print(json.dumps(limits(sys.argv[1])))
