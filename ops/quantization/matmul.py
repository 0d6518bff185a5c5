"""These ops are linear layers, MoE experts and embeddings on the weights of quantization/layout.py.

With `int8`, a matrix of integer levels multiplies activations that are rounded to int8, in groups
of 32 with a scale each. Every other matrix, and all without it, is dequantized and multiplied in
the activations' dtype.
"""

import torch
from torch import Tensor

from compile_engine.ops.experts import multiply_by_expert
from compile_engine.ops.linear import PANEL
from compile_engine.ops.quantization.layout import STEP, read_rows, segments_of
from compile_engine.ops.registry import define


def _rounded_to_int8(x: Tensor) -> Tensor:
    """Returns the values that the activations have after rounding, still as floats."""
    groups = x.unflatten(1, (-1, STEP))
    largest = groups.abs().amax(-1, keepdim=True)
    # `127 / tensor` would multiply by a reciprocal, and round differently from the kernel's
    # division.
    inverse_scale = torch.full_like(largest, 127).div_(largest.clamp(min=1e-30))
    levels = (groups * inverse_scale).round()
    return (levels * (largest / 127)).flatten(1)


def _matmul(x: Tensor, weight: Tensor, expert: int, int8: int) -> Tensor:
    outputs = []
    for segment in segments_of(weight, expert):
        rows = read_rows(weight, segment)
        # There is at least one column of padding, so that -1 in an order picks a zero.
        padded = torch.nn.functional.pad(x.float(), (0, max(segment.depth - x.shape[1], 1)))
        inputs = padded[:, : segment.depth]
        if rows.order is not None:
            inputs = padded[:, rows.order.long()]
        if int8 and segment.largest >= 0:
            inputs = _rounded_to_int8(inputs)
        outputs.append(inputs @ rows.levels_scaled()[: segment.width].T)
    return torch.cat(outputs, 1).to(x.dtype)


def quantized_linear_reference(x: Tensor, weight: Tensor, out_features: int, int8: int) -> Tensor:
    return _matmul(x, weight, expert=0, int8=int8)


def quantized_expert_linear_reference(x: Tensor, weight: Tensor, ids: Tensor, out_features: int, int8: int) -> Tensor:
    """Computes `expert_linear`, with the same shapes, on quantized weights."""
    return multiply_by_expert(x, ids, out_features, lambda rows, expert: _matmul(rows, weight, expert, int8))


def quantized_embedding_reference(ids: Tensor, weight: Tensor, in_features: int) -> Tensor:
    """Returns the dequantized rows, in float32. Only the panels that hold them are read."""
    (segment,) = segments_of(weight)
    panel_numbers, panel_of_id = (ids // PANEL).unique(return_inverse=True)
    rows = read_rows(weight, segment, panel_numbers).dequantize(in_features)
    return rows[panel_of_id * PANEL + ids % PANEL]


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
