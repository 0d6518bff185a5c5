"""The CPU kernels are built in parts, each a library, so that a first start builds only what its model needs.

The core has the entry point of every op (see glue.py), and the kernels that every model calls. An
entry point asks for any other part when it is first called (see csrc/parts.h).
"""

from typing import NamedTuple

import torch


class Source(NamedTuple):
    """A source is a file in csrc/ whose kernels are not in the core."""

    file: str
    ops: tuple[str, ...]
    typed_by: str | None = None  # each dtype of this argument has a part of its own
    needs_adapters: bool = False  # its ops do nothing in a step without adapters, and then load no part


ATTENTION = Source("attention/attention.cpp", ("write_kv", "prefill_attention", "decode_attention"), "key_cache")
LINEAR = Source("matmul/linear.cpp", ("packed_linear", "int8_linear", "packed_embedding"), "weight")
QUANTIZED = Source("matmul/quantized.cpp", ("quantized_linear", "quantized_expert_linear", "quantized_embedding"))
LORA = Source("matmul/lora.cpp", ("add_lora", "add_expert_lora", "add_embedding_lora"), needs_adapters=True)
SOURCES = (
    ATTENTION,
    LORA,
    LINEAR,
    QUANTIZED,
    Source("matmul/experts.cpp", ("packed_expert_linear",)),
    Source("recurrent.cpp", ("causal_conv", "state_scan")),
)
SOURCE_OF_OP = {op: source for source in SOURCES for op in source.ops}
# Each dtype's name in C++, in the order of `stored_type` in csrc/parts.h.
STORED_TYPES = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Half", torch.int8: "int8_t"}


class Part(NamedTuple):
    source: Source | None  # None for the core
    dtype: torch.dtype | None = None

    @property
    def name(self) -> str:
        """Names the part, as in "attention-float32"."""
        if self.source is None:
            return "core"
        stem = self.source.file.rpartition("/")[2].removesuffix(".cpp")
        if self.dtype is None:
            return stem
        return f"{stem}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def library_name(self) -> str:
        return f"{self.name}.so"


def part_of(source: Source, dtype: torch.dtype) -> Part:
    """Returns the part that has the source's kernels for weights or a KV cache of this dtype."""
    return Part(source, dtype if source.typed_by else None)


CORE = Part(None)
ALL = (CORE, *dict.fromkeys(part_of(source, dtype) for source in SOURCES for dtype in STORED_TYPES))
