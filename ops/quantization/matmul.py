"""Linear layers, MoE experts and embeddings on the weights of quantization/layout.py.

With `int8`, a matrix of integer levels multiplies activations that are rounded to int8, in groups of 32 with a scale
each. Every other matrix, and all without it, is dequantized and multiplied in the activations' dtype.
"""

import torch
from torch import Tensor

from compile_engine.ops.linear import PANEL
from compile_engine.ops.quantization.layout import STEP, read_rows, segments_of
from compile_engine.ops.registry import define


def rounded_to_int8(x: Tensor) -> Tensor:
    groups = x.unflatten(1, (-1, STEP))
    largest = groups.abs().amax(-1, keepdim=True)
    return ((groups * torch.full_like(largest, 127).div_(largest.clamp(min=1e-30))).round() * (largest / 127)).flatten(
        1
    )


def _matmul(x: Tensor, weight: Tensor, expert: int, int8: int) -> Tensor:
    outputs = []
    for segment in segments_of(weight, expert):
        rows = read_rows(weight, segment)
        padded = torch.nn.functional.pad(x.float(), (0, max(segment.depth - x.shape[1], 1)))  # index -1 is a zero
        own = padded[:, : segment.depth] if rows.order is None else padded[:, rows.order.long()]
        own = rounded_to_int8(own) if int8 and segment.largest >= 0 else own
        outputs.append(own @ rows.levels_scaled()[: segment.width].T)
    return torch.cat(outputs, 1).to(x.dtype)


def quantized_linear_reference(x: Tensor, weight: Tensor, out_features: int, int8: int) -> Tensor:
    return _matmul(x, weight, 0, int8)


def quantized_expert_linear_reference(x: Tensor, weight: Tensor, ids: Tensor, out_features: int, int8: int) -> Tensor:
    """The shapes are those of `expert_linear`."""
    rows = x.expand(*ids.shape, -1)
    out = x.new_empty(*ids.shape, out_features)
    for expert in ids.unique().tolist():
        out[ids == expert] = _matmul(rows[ids == expert], weight, expert, int8)
    return out


def quantized_embedding_reference(ids: Tensor, weight: Tensor, in_features: int) -> Tensor:
    """In float32."""
    (segment,) = segments_of(weight)
    panels, places = (ids // PANEL).unique(return_inverse=True)
    return read_rows(weight, segment, panels).dequantize(in_features)[places * PANEL + ids % PANEL]


quantized_linear = define(
    "quantized_linear(Tensor x, Tensor weight, int out_features, int int8) -> Tensor",
    quantized_linear_reference,
    lambda x, weight, out_features, int8: x.new_empty(x.shape[0], out_features),
)
quantized_expert_linear = define(
    "quantized_expert_linear(Tensor x, Tensor weight, Tensor ids, int out_features, int int8) -> Tensor",
    quantized_expert_linear_reference,
    lambda x, weight, ids, out_features, int8: x.new_empty(*ids.shape, out_features),
)
quantized_embedding = define(
    "quantized_embedding(Tensor ids, Tensor weight, int in_features) -> Tensor",
    quantized_embedding_reference,
    lambda ids, weight, in_features: weight.new_empty(ids.shape[0], in_features, dtype=torch.float32),
)
