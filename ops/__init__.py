"""This package defines the custom ops. Importing it registers them as `torch.ops.compile_engine.*`.

Each op has a schema, a fake for tracing and a plain-torch reference, which runs wherever no kernel
is loaded.
"""

from compile_engine.ops.attention import decode_attention, prefill_attention, write_kv
from compile_engine.ops.collectives import all_reduce, expert_combine, expert_dispatch
from compile_engine.ops.experts import expert_linear, packed_expert_linear
from compile_engine.ops.hooks import hook_output
from compile_engine.ops.linear import packed_embedding, packed_linear
from compile_engine.ops.lora import (
    add_embedding_lora,
    add_expert_lora,
    add_lora,
    add_sorted_lora,
    select_by_slot,
    slots_by_head,
    sort_by_slot,
)
from compile_engine.ops.quantization.int8 import int8_embedding, int8_linear
from compile_engine.ops.quantization.matmul import quantized_embedding, quantized_expert_linear, quantized_linear
from compile_engine.ops.recurrent import causal_conv, state_scan
from compile_engine.ops.rotary import batched_rotary, rotary_lookup
from compile_engine.ops.sample import sample_tokens, token_logprobs

__all__ = [
    "add_embedding_lora",
    "add_expert_lora",
    "add_lora",
    "add_sorted_lora",
    "all_reduce",
    "batched_rotary",
    "causal_conv",
    "decode_attention",
    "expert_combine",
    "expert_dispatch",
    "expert_linear",
    "hook_output",
    "int8_embedding",
    "int8_linear",
    "packed_embedding",
    "packed_expert_linear",
    "packed_linear",
    "prefill_attention",
    "quantized_embedding",
    "quantized_expert_linear",
    "quantized_linear",
    "rotary_lookup",
    "sample_tokens",
    "select_by_slot",
    "slots_by_head",
    "sort_by_slot",
    "state_scan",
    "token_logprobs",
    "write_kv",
]
