"""This package has the Triton kernels, behind the same op names as the CPU's. Importing it imports Triton.

The kernels share three rules:

- Addresses are 64-bit.
- Of what varies from step to step, only the choice among a few tile sizes is a compile-time
  constant, so the warm-up compiles all that will run.
- A launch reads only shapes and `counts` on the host, so it never waits for the device and a CUDA
  graph can capture it.

Names in capitals are compile-time constants, and one that ends in _PAD is a size rounded up to a
power of two. Triton reads annotations as its own types, so a kernel's tensors and numbers have
none.
"""

from typing import Any

from compile_engine import ops
from compile_engine.ops.gpu import attention, experts, int8, lora, quantized, recurrent, sample
from compile_engine.ops.registry import implement

KERNELS: dict[Any, Any] = {
    ops.write_kv: attention.write_kv,
    ops.prefill_attention: attention.prefill_attention,
    ops.decode_attention: attention.decode_attention,
    ops.causal_conv: recurrent.causal_conv,
    ops.state_scan: recurrent.state_scan,
    ops.expert_linear: experts.expert_linear,
    ops.int8_linear: int8.int8_linear,
    ops.quantized_linear: quantized.quantized_linear,
    ops.quantized_expert_linear: quantized.quantized_expert_linear,
    ops.quantized_embedding: quantized.quantized_embedding,
    ops.add_lora: lora.add_lora,
    ops.add_expert_lora: lora.add_expert_lora,
    ops.add_embedding_lora: lora.add_lora,
    ops.add_sorted_lora: lora.add_sorted_lora,
    ops.sample_tokens: sample.sample_tokens,
}


def register(dispatch_key: str) -> None:
    """Registers the kernels for "CUDA", or for "CPU" under Triton's interpreter."""
    for op, kernel in KERNELS.items():
        implement(op, kernel, dispatch_key)
