"""Prints as JSON what the machine allows, with 16-bit weights and float32 arithmetic.

Attention is left out.
"""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.inputs.workload import NEW_TOKENS, PROMPT_TOKENS, REQUESTS

_BYTES_PER_WEIGHT = 2
_FLOP_PER_WEIGHT = 2  # for each token
_MATRIX_SIDE = 2048


def best_seconds(job: Callable[[], object]) -> float:
    return min(timeit.repeat(job, number=1, repeat=7))


def read_bytes_per_s() -> float:
    data = torch.ones(2**28)
    # A matrix-vector product reads several rows at once. On a Xeon that is half again as fast as
    # the one stream of a sum.
    matrix_vector_product = partial(torch.mv, data.view(-1, 4096), torch.ones(4096))
    return data.nbytes / min(best_seconds(data.sum), best_seconds(matrix_vector_product))


def matmul_flop_per_s() -> float:
    square = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE)
    layouts = [square]
    # MKL, which torch multiplies with by default, reaches under half of oneDNN's speed on Zen 5.
    if torch.backends.mkldnn.is_available():
        layouts.append(square.to_mkldnn())
    products = [partial(torch.nn.functional.linear, matrix, matrix) for matrix in layouts]
    return 2 * _MATRIX_SIDE**3 / min(best_seconds(product) for product in products)


def _is_in_a_layer(parameter_name: str) -> bool:
    return any(part.isdigit() for part in parameter_name.split("."))


def limits(model: str) -> dict[str, float]:
    bytes_per_s = read_bytes_per_s()
    flop_per_s = matmul_flop_per_s()
    figures = {"bandwidth": bytes_per_s / 1e9, "flops": flop_per_s / 1e9}

    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    if any("experts" in name for name in sizes):  # what a step reads depends on the routing
        return figures
    head_weights = network.get_output_embeddings().weight.numel()
    layer_weights = sum(size for name, size in sizes.items() if _is_in_a_layer(name))
    num_weights = layer_weights + head_weights

    def step_seconds(num_requests: int) -> float:
        read_s = _BYTES_PER_WEIGHT * num_weights / bytes_per_s
        compute_s = _FLOP_PER_WEIGHT * num_weights * num_requests / flop_per_s
        return max(read_s, compute_s)

    prompt_flop = _FLOP_PER_WEIGHT * (layer_weights * PROMPT_TOKENS + head_weights)
    prefill_s = REQUESTS * prompt_flop / flop_per_s
    figures["decode_one"] = 1 / step_seconds(1)
    figures["decode_many"] = REQUESTS / step_seconds(REQUESTS)
    figures["job"] = prefill_s + (NEW_TOKENS - 1) * step_seconds(REQUESTS)
    return figures


if __name__ == "__main__":
    print(json.dumps(limits(sys.argv[1])))
