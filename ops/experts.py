"""The grouped matmul of an MoE layer. Only the experts that some token is routed to are read."""

from collections.abc import Callable

import torch
from torch import Tensor

from compile_engine.ops.linear import unpack
from compile_engine.ops.registry import define


def result_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Sums over int8 weights are scaled later, and until then may be far beyond float16's range."""
    return x.dtype if weight.is_floating_point() else torch.float32


def expert_linear_reference(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """`[tokens, k, out]`, from `x [tokens, k or 1, in]`, `weight [experts, out, in]` and `ids [tokens, k]`."""
    return _by_expert(x.to(result_dtype(x, weight)), ids, weight.shape[1], weight.__getitem__)


def packed_expert_linear_reference(x: Tensor, weight: Tensor, ids: Tensor, out_features: int) -> Tensor:
    """The same, with each expert's matrix in the panels of linear.py."""
    return _by_expert(x, ids, out_features, lambda expert: unpack(weight[expert], out_features))


def _by_expert(x: Tensor, ids: Tensor, out_features: int, matrix_of: Callable[[int], Tensor]) -> Tensor:
    rows = x.expand(*ids.shape, -1)
    out = x.new_empty(*ids.shape, out_features)
    for expert in ids.unique().tolist():
        out[ids == expert] = torch.nn.functional.linear(rows[ids == expert], matrix_of(expert).to(x.dtype))
    return out


expert_linear = define(
    "expert_linear(Tensor x, Tensor weight, Tensor ids) -> Tensor",
    expert_linear_reference,
    lambda x, weight, ids: x.new_empty(*ids.shape, weight.shape[1], dtype=result_dtype(x, weight)),
    kernel=False,
)
packed_expert_linear = define(
    "packed_expert_linear(Tensor x, Tensor weight, Tensor ids, int out_features) -> Tensor",
    packed_expert_linear_reference,
    lambda x, weight, ids, out_features: x.new_empty(*ids.shape, out_features),
)
