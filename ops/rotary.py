"""These ops apply rotary position embeddings (RoPE) to a batch in which each token may have its own scaling.

All scalings of a model are stacked in one RoPE table, `[rows, 2, pairs]`, of cosines and sines. A
token reads the row `offset + position`. Under M-RoPE each pair has a position of its own, and
without positions the table has each token's row already. Both ops decompose: their CPU and GPU
kernels are the ones that Inductor generates.
"""

import torch
from torch import Tensor

from compile_engine.ops.registry import define_composite


def rotary_lookup_reference(table: Tensor, positions: Tensor | None, offsets: Tensor | None) -> Tensor:
    """Returns each token's cosines and sines, `[tokens, 2, pairs]`. `positions` is `[tokens]` or `[tokens, pairs]`."""
    if positions is None or offsets is None:
        return table
    if positions.dim() == 2:
        row_of_pair = offsets[:, None] + positions
        return table.gather(0, row_of_pair[:, None].expand(-1, 2, -1))
    return table.index_select(0, offsets + positions)


def batched_rotary_reference(
    x: Tensor, table: Tensor, positions: Tensor | None, offsets: Tensor | None, interleaved: bool
) -> Tensor:
    """Rotates x, `[tokens, heads, 2 * pairs]`. Pair i is the features (2i, 2i + 1), or else (i, i + pairs)."""
    cos, sin = rotary_lookup_reference(table, positions, offsets)[:, None].unbind(2)
    if interleaved:
        pairs = x.unflatten(-1, (-1, 2))
        axis = -1
    else:
        pairs = x.unflatten(-1, (2, -1))
        axis = -2
    first, second = pairs.unbind(axis)
    rotated = (first * cos - second * sin, second * cos + first * sin)
    # The halves are downcast before they are stacked, or Inductor would write them out in float32
    # first.
    return torch.stack([half.to(x.dtype) for half in rotated], axis).flatten(-2)


rotary_lookup = define_composite(
    "rotary_lookup(Tensor table, Tensor positions, Tensor offsets) -> Tensor", rotary_lookup_reference
)
batched_rotary = define_composite(
    "batched_rotary(Tensor x, Tensor table, Tensor? positions, Tensor? offsets, bool interleaved) -> Tensor",
    batched_rotary_reference,
)
