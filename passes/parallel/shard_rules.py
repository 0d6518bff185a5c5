"""Sharding rules: which shard of an op's inputs a rank needs, to compute its shard of the result.

An op that has no rule here is replicated on every rank, which is always correct.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compile_engine.ops import batched_rotary, expert_linear
from compile_engine.ops.markers import conv_marker, scan_marker
from compile_engine.passes.graph.nodes import arguments, aten, is_call, shape, value
from compile_engine.passes.projections import weight_of

RESHAPES = (aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
_ELEMENTWISE = (
    *(aten.to, aten._to_copy, aten.gelu, aten.silu, aten.mish, aten.softplus, aten.leaky_relu, aten.elu, aten.square),
    *(aten.hardtanh, aten.where, aten.masked_fill, aten.rsub, aten.clip, aten.expand),
)
# These work along their `dim` or `dims`, and keep the other dimensions where they are.
_ALONG_DIMS = (
    *(aten.mean, aten.sum, aten.var, aten.amax, aten.linalg_vector_norm, aten.softmax),
    *(aten.roll, aten.flip, aten.cat, aten.repeat_interleave, aten.slice),
)


@dataclass(frozen=True, eq=False)
class ShardSpec:
    """A tensor's shards along one dimension. Every rank has equally many indices, and ranks may overlap."""

    dim: int
    indices: Tensor  # [ranks, count]

    @property
    def count(self) -> int:
        return self.indices.shape[1]

    @property
    def is_replicated(self) -> bool:
        return bool((self.indices == self.indices[0]).all())

    def along(self, dim: int) -> "ShardSpec":
        return ShardSpec(dim, self.indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardSpec) and self.dim == other.dim and torch.equal(self.indices, other.indices)


Needs = dict[Node, ShardSpec]  # an input that is not listed is needed whole


def even_shard(dim: int, size: int, ranks: int) -> ShardSpec:
    """If the size does not divide, the last rank is padded with indices that it, or the one before, has already."""
    indices = torch.arange(ranks * -(-size // ranks))
    return ShardSpec(dim, indices.where(indices < size, indices - (len(indices) - size)).view(ranks, -1))


def union(shards: list[ShardSpec | None], sizes: tuple[Any, ...]) -> ShardSpec | None:
    """The shard that covers all these users, or None for the whole tensor."""
    given = [shard for shard in shards if shard is not None]
    if len(given) < len(shards) or len({s.dim for s in given}) != 1 or all(s.is_replicated for s in given):
        return None
    if all(shard == given[0] for shard in given):
        return given[0]
    rows = [row.unique() for row in torch.cat([shard.indices for shard in given], 1)]
    fits = len({len(row) for row in rows}) == 1 and len(rows[0]) < sizes[given[0].dim]
    return ShardSpec(given[0].dim, torch.stack(rows)) if fits else None


def is_matmul(node: Node) -> bool:
    """Whether it multiplies tokens by one of the model's weight matrices."""
    return is_call(node, aten.linear, expert_linear) and bool(weight_of(node.args[1])) and len(node.args) in (2, 3)


def slice_of(node: Node) -> tuple[int, range] | None:
    """The dimension and the indices of a slice along a fixed size."""
    if not is_call(node, aten.slice):
        return None
    given = arguments(node)
    dim = given["dim"] % value(node).dim()
    bounds = (given["start"], given["end"], given["step"])
    size = shape(given["self"])[dim]
    fixed = isinstance(size, int) and not any(isinstance(bound, Node) for bound in bounds)
    return (dim, range(size)[slice(*bounds)]) if fixed else None


def needs_of(node: Node, shard: ShardSpec) -> Needs | None:
    """None if the op cannot be computed in this shard."""
    if node.op != "call_function" or not isinstance(value(node), Tensor):
        return None
    tensors = [arg for arg in node.all_input_nodes if isinstance(value(arg), Tensor)]
    dims = value(node).dim()
    if is_matmul(node):
        columns = shard.dim == dims - 1 and not arguments(node).get("bias")
        return {tensors[1]: shard.along(value(tensors[1]).dim() - 2)} if columns else None
    if is_call(node, conv_marker):
        return {tensors[0]: shard, tensors[1]: shard.along(0)}
    if is_call(node, scan_marker):
        return _scan_needs(node, shard)
    if is_call(node, *_ELEMENTWISE) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return _broadcast(tensors, shard, dims)
    if is_call(node, *RESHAPES):
        return _reshaped(tensors[0], node, shard)
    if (sliced := slice_of(node)) and sliced[0] == shard.dim:
        return {tensors[0]: ShardSpec(shard.dim, sliced[1].start + shard.indices * sliced[1].step)}
    dim = _moved(node, shard.dim, dims)
    if dim is None:
        return None
    return {arg: shard.along(dim) for arg in (tensors if is_call(node, aten.cat, aten.stack) else tensors[:1])}


def _scan_needs(node: Node, shard: ShardSpec) -> Needs | None:
    """A scan's heads are independent, and so are a head's columns."""
    given = arguments(node)
    if shard.dim == 2:
        return {given[name]: shard for name in ("value", *(("log_decay", "rates") if given["rates"] else ()))}
    group = shape(node)[1] // shape(given["key"])[1]
    key_heads = shard.indices // group
    distinct = key_heads[:, :: min(group, shard.count)]
    if given["rates"] or not torch.equal(distinct.repeat_interleave(min(group, shard.count), 1), key_heads):
        return None
    needs = {given[name]: shard for name in ("value", "log_decay", "beta") if given[name]}
    return needs | {given[name]: ShardSpec(1, distinct) for name in ("query", "key") if group < shape(node)[1]}


def _broadcast(tensors: list[Node], shard: ShardSpec, dims: int) -> Needs:
    places = {arg: shard.dim - dims + value(arg).dim() for arg in tensors}
    return {arg: shard.along(dim) for arg, dim in places.items() if dim >= 0 and shape(arg)[dim] != 1}


def _moved(node: Node, dim: int, dims: int) -> int | None:
    """Where a dimension of the result is in the input, if the op leaves it alone."""
    if is_call(node, batched_rotary):
        return dim if dim == 1 else None
    if not hasattr(node.target, "overloadpacket") or not node.all_input_nodes:
        return None
    given = arguments(node)
    first = node.all_input_nodes[0]
    if is_call(node, aten.transpose):
        a = given["dim0"] % dims
        b = given["dim1"] % dims
        return {a: b, b: a}.get(dim, dim)
    if is_call(node, aten.permute):
        return given["dims"][dim] % dims
    if is_call(node, aten.select):
        return dim + (dim >= given["dim"] % (dims + 1))
    if is_call(node, aten.stack):
        return None if dim == given["dim"] % dims else dim - (dim > given["dim"] % dims)
    if is_call(node, aten.layer_norm, aten.rms_norm):
        return dim if dim < dims - len(given["normalized_shape"]) else None
    if is_call(node, aten.pad, aten.constant_pad_nd):
        return dim if dim < dims - len(given["pad"]) // 2 else None
    if is_call(node, *_ALONG_DIMS) and value(first).dim() == dims:
        along = given.get("dim", given.get("dims"))
        along = [along] if isinstance(along, int) else along
        return dim if along and dim not in [d % dims for d in along] else None
    return None


def _reshaped(source: Node, node: Node, shard: ShardSpec) -> Needs | None:
    """Marks each rank's elements, reshapes the marks, and looks for one dimension that describes them."""
    before, after = (
        [size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, 2))) for size in shape(arg)]
        for arg in (source, node)
    )
    fixed = [dim for dim, size in enumerate(shape(source)) if isinstance(size, int)]
    for dim in fixed:
        if before[dim] == after[shard.dim] and math.prod(before[dim:]) == math.prod(after[shard.dim :]):
            return {source: shard.along(dim)}
    if (shard.indices.diff() <= 0).any():
        return None
    ranks = len(shard.indices)
    marks = torch.zeros(ranks, after[shard.dim], dtype=torch.bool).scatter(1, shard.indices, True)
    marks = marks[:, None, :, None].expand(-1, math.prod(after[: shard.dim]), -1, math.prod(after[shard.dim + 1 :]))
    for dim in fixed:
        seen = marks.reshape(ranks, math.prod(before[:dim]), before[dim], -1)
        own = seen[:, :1, :, :1]
        if (seen == own).all():
            return {source: ShardSpec(dim, own.flatten(1).nonzero()[:, 1].view(ranks, -1))}
    return None
