"""These ops are the grouped matmul of an MoE layer. They read only the experts that some token is routed to."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from compile_engine.ops.linear import unpack
from compile_engine.ops.registry import define


def result_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Returns float32 for int8 weights, whose sums are scaled later and may until then be beyond float16's range."""
    return x.dtype if weight.is_floating_point() else torch.float32


def expert_linear_reference(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """Returns `[tokens, k, out]`, from `x [tokens, k or 1, in]`, `weight [experts, out, in]` and `ids [tokens, k]`."""

    def multiply(rows: Tensor, expert: int) -> Tensor:
        return functional.linear(rows, weight[expert].to(rows.dtype))

    return multiply_by_expert(x.to(result_dtype(x, weight)), ids, weight.shape[1], multiply)


def packed_expert_linear_reference(x: Tensor, weight: Tensor, ids: Tensor, out_features: int) -> Tensor:
    """Computes `expert_linear` with each expert's matrix in the panels of linear.py."""

    def multiply(rows: Tensor, expert: int) -> Tensor:
        return functional.linear(rows, unpack(weight[expert], out_features).to(rows.dtype))

    return multiply_by_expert(x, ids, out_features, multiply)


def multiply_by_expert(x: Tensor, ids: Tensor, out_features: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Calls `multiply(rows, expert)` on the rows that are routed to each expert, and returns `[tokens, k, out]`."""
    rows = x.expand(*ids.shape, -1)
    out = x.new_empty(*ids.shape, out_features)
    for expert in ids.unique().tolist():
        is_routed = ids == expert
        out[is_routed] = multiply(rows[is_routed], expert)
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
