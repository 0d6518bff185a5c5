"""This module has weight-only int8 quantization: symmetric, with a scale for each output channel.

The general layout of layout.py can hold the same weights, but this path stands beside it because it
is measurably faster, above all in a decode step of few sequences. With one scale for a channel, the
plain linear kernel can multiply the codes as they are, and scale each sum once. The general kernel
first dequantizes the weights, group by group.
"""

import torch
from torch import Tensor

from compile_engine.ops.linear import PANEL, packed_linear_reference
from compile_engine.ops.registry import define, define_composite

_INT8_MAX = 127


def scales_of(matrix: Tensor) -> Tensor:
    """Returns the float32 scale of each output channel of `[..., out, in]`. A channel of zeros gets a tiny one."""
    largest = matrix.abs().amax(-1).float()
    return largest.clamp(min=torch.finfo(torch.float32).tiny * _INT8_MAX) / _INT8_MAX


def quantized(matrix: Tensor) -> Tensor:
    return (matrix / scales_of(matrix)[..., None]).round_().to(torch.int8)


def int8_linear_reference(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Multiplies `x` by int8 weights, which are in the panels of linear.py on every device."""
    return (packed_linear_reference(x, weight, scales.shape[0]) * scales).to(x.dtype)


def int8_embedding_reference(ids: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Returns the dequantized rows, in float32."""
    return weight[ids // PANEL, :, ids % PANEL] * scales[ids][:, None]


int8_linear = define(
    "int8_linear(Tensor x, Tensor weight, Tensor scales) -> Tensor",
    int8_linear_reference,
    lambda x, weight, scales: x.new_empty(x.shape[0], scales.shape[0]),
)
int8_embedding = define_composite(
    "int8_embedding(Tensor ids, Tensor weight, Tensor scales) -> Tensor", int8_embedding_reference
)
