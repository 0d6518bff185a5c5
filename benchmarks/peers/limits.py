"""What the machine allows, at 16-bit weights and float32 arithmetic. Attention is left out. Prints JSON."""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.inputs.workload import NEW_TOKENS, PROMPT_TOKENS, REQUESTS


def best_s(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=7))


def limits(model: str) -> dict[str, float]:
    big = torch.ones(2**28)
    square = torch.randn(2048, 2048)
    # A matrix-vector product reads several rows at once. On a Xeon that is half again as fast as a sum's one stream.
    reads = big.sum, partial(torch.mv, big.view(-1, 4096), torch.ones(4096))
    bytes_per_s = big.nbytes / min(map(best_s, reads))
    # MKL, which torch multiplies with by default, reaches under half of oneDNN's speed on Zen 5.
    squares = [square, square.to_mkldnn()] if torch.backends.mkldnn.is_available() else [square]
    flops = 2 * 2048**3 / min(best_s(partial(torch.nn.functional.linear, each, each)) for each in squares)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    if any("experts" in name for name, _ in network.named_parameters()):  # what is read depends on the routing
        return {"bandwidth": bytes_per_s / 1e9, "flops": flops / 1e9}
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
