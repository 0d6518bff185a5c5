"""These rules say which shard of an op's inputs a rank needs, to compute its shard of the result.

An op that has no rule here is replicated on every rank, which is always correct.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from compile_engine.ops import batched_rotary, expert_linear
from compile_engine.ops.markers import conv_marker, scan_marker
from compile_engine.passes.graph.nodes import (
    arguments,
    aten,
    aten_ops,
    is_call,
    is_pointwise,
    is_tensor,
    shape,
    value,
    weight_of,
)

RESHAPES = aten_ops("reshape flatten unflatten squeeze unsqueeze")
_ELEMENTWISE = (
    *aten_ops("gelu silu mish softplus leaky_relu elu hardtanh"),
    *aten_ops("to _to_copy square where masked_fill rsub clip expand"),
)
# These ops work along their `dim` or `dims`, and keep the other dimensions where they are.
_ALONG_DIMS = (
    *aten_ops("mean sum var amax linalg_vector_norm softmax"),
    *aten_ops("roll flip cat repeat_interleave slice"),
)


@dataclass(frozen=True, eq=False)
class ShardSpec:
    """A ShardSpec holds each rank's indices along one dimension of a tensor.

    Every rank has equally many indices, and ranks may overlap.
    """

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

    def local_sizes(self, sizes: Any) -> list[Any]:
        """Returns the sizes that a tensor of `sizes` has on each rank."""
        local = list(sizes)
        local[self.dim] = self.count
        return local

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShardSpec):
            return False
        return self.dim == other.dim and torch.equal(self.indices, other.indices)


class StaticSlice(NamedTuple):
    dim: int
    indices: range


# The shard that a node needs of each input. It needs all of an input that is not listed.
Needs = dict[Node, ShardSpec]


def even_shard(dim: int, size: int, ranks: int) -> ShardSpec:
    """Splits a dimension evenly.

    If the size does not divide, the last rank is padded with indices that it, or the rank before it,
    has already.
    """
    padded_size = ranks * math.ceil(size / ranks)
    indices = torch.arange(padded_size)
    indices[size:] -= padded_size - size
    return ShardSpec(dim, indices.view(ranks, -1))


def union(wanted: list[ShardSpec | None], sizes: tuple[Any, ...]) -> ShardSpec | None:
    """Returns the shard that covers what all users want. None stands for the entire tensor."""
    shards = [shard for shard in wanted if shard is not None]
    if len(shards) < len(wanted) or len({shard.dim for shard in shards}) != 1:
        return None
    if all(shard.is_replicated for shard in shards):
        return None
    first = shards[0]
    if all(shard == first for shard in shards):
        return first

    all_indices = torch.cat([shard.indices for shard in shards], 1)
    by_rank = [indices.unique() for indices in all_indices]
    counts = {len(indices) for indices in by_rank}
    if len(counts) == 1 and counts.pop() < sizes[first.dim]:
        return ShardSpec(first.dim, torch.stack(by_rank))
    return None


def is_matmul(node: Node) -> bool:
    """Returns whether the node multiplies tokens by one of the model's weight matrices."""
    if not is_call(node, aten.linear, expert_linear):
        return False
    return weight_of(node.args[1]) is not None and len(node.args) in (2, 3)


def slice_of(node: Node) -> StaticSlice | None:
    """Returns what the node selects, if it is a slice with fixed bounds along a fixed size."""
    if not is_call(node, aten.slice):
        return None
    args = arguments(node)
    dim = args["dim"] % value(node).dim()
    bounds = (args["start"], args["end"], args["step"])
    size = shape(args["self"])[dim]
    if not isinstance(size, int) or any(isinstance(bound, Node) for bound in bounds):
        return None
    return StaticSlice(dim, range(size)[slice(*bounds)])


def needs_of(node: Node, shard: ShardSpec) -> Needs | None:
    """Returns what the node needs to compute this shard of its result, or None if it cannot."""
    if node.op != "call_function" or not is_tensor(node):
        return None
    tensors = [arg for arg in node.all_input_nodes if is_tensor(arg)]
    num_dims = value(node).dim()
    if is_matmul(node):
        if shard.dim != num_dims - 1 or arguments(node).get("bias"):
            return None
        matrix = tensors[1]
        return {matrix: shard.along(value(matrix).dim() - 2)}
    if is_call(node, conv_marker):
        x, weight = tensors[:2]
        return {x: shard, weight: shard.along(0)}
    if is_call(node, scan_marker):
        return _scan_needs(node, shard)
    if is_call(node, *_ELEMENTWISE) or is_pointwise(node):
        return _broadcast_needs(tensors, shard, num_dims)
    if is_call(node, *RESHAPES):
        return _reshape_needs(tensors[0], node, shard)

    sliced = slice_of(node)
    if sliced and sliced.dim == shard.dim:
        source_indices = sliced.indices.start + shard.indices * sliced.indices.step
        return {tensors[0]: ShardSpec(shard.dim, source_indices)}
    source_dim = _source_dim(node, shard.dim, num_dims)
    if source_dim is None:
        return None
    if not is_call(node, aten.cat, aten.stack):
        tensors = tensors[:1]
    return dict.fromkeys(tensors, shard.along(source_dim))


def _scan_needs(node: Node, shard: ShardSpec) -> Needs | None:
    """A scan gives [tokens, heads, size]. Its heads are independent, and so are a head's columns."""
    args = arguments(node)
    if shard.dim == 2:
        needs = {args["value"]: shard}
        if args["rates"]:
            needs[args["log_decay"]] = shard
            needs[args["rates"]] = shard
        return needs
    if args["rates"]:
        return None

    # Several heads may share a key head. Each rank must use each of its key heads equally often.
    num_key_heads = shape(args["key"])[1]
    heads_per_key = shape(node)[1] // num_key_heads
    key_of_head = shard.indices // heads_per_key
    local_heads_per_key = min(heads_per_key, shard.count)
    key_heads = key_of_head[:, ::local_heads_per_key]
    if not torch.equal(key_heads.repeat_interleave(local_heads_per_key, 1), key_of_head):
        return None
    needs = {args[name]: shard for name in ("value", "log_decay", "beta") if args[name]}
    if num_key_heads > 1:
        needs[args["query"]] = ShardSpec(1, key_heads)
        needs[args["key"]] = ShardSpec(1, key_heads)
    return needs


def _broadcast_needs(tensors: list[Node], shard: ShardSpec, num_dims: int) -> Needs:
    """An elementwise op needs the same shard of each input that is not broadcast along it."""
    needs = {}
    for tensor in tensors:
        dim = shard.dim - num_dims + value(tensor).dim()
        if dim >= 0 and shape(tensor)[dim] != 1:
            needs[tensor] = shard.along(dim)
    return needs


def _source_dim(node: Node, dim: int, num_dims: int) -> int | None:
    """Returns where a dimension of the result is in the input, or None if the op works along it."""
    if is_call(node, batched_rotary):
        return dim if dim == 1 else None
    if not hasattr(node.target, "overloadpacket") or not node.all_input_nodes:
        return None
    args = arguments(node)
    if is_call(node, aten.transpose):
        dim0 = args["dim0"] % num_dims
        dim1 = args["dim1"] % num_dims
        return {dim0: dim1, dim1: dim0}.get(dim, dim)
    if is_call(node, aten.permute):
        return args["dims"][dim] % num_dims
    if is_call(node, aten.select):
        removed_dim = args["dim"] % (num_dims + 1)
        return dim if dim < removed_dim else dim + 1
    if is_call(node, aten.stack):
        added_dim = args["dim"] % num_dims
        if dim == added_dim:
            return None
        return dim if dim < added_dim else dim - 1
    if dim in _untouched_dims(node, num_dims):
        return dim
    return None


def _untouched_dims(node: Node, num_dims: int) -> list[int]:
    """Returns the dimensions that a norm, a padding or an op of _ALONG_DIMS leaves alone."""
    args = arguments(node)
    if is_call(node, aten.layer_norm, aten.rms_norm):
        return list(range(num_dims - len(args["normalized_shape"])))
    if is_call(node, aten.pad, aten.constant_pad_nd):
        return list(range(num_dims - len(args["pad"]) // 2))
    if not is_call(node, *_ALONG_DIMS) or value(node.all_input_nodes[0]).dim() != num_dims:
        return []
    along = args.get("dim", args.get("dims"))
    if isinstance(along, int):
        along = [along]
    if not along:  # the op then works along all dimensions
        return []
    touched = {dim % num_dims for dim in along}
    return [dim for dim in range(num_dims) if dim not in touched]


def _reshape_needs(source: Node, node: Node, shard: ShardSpec) -> Needs | None:
    """Finds one dimension of the source that describes the elements of each rank."""
    before = _example_shape(source)
    after = _example_shape(node)
    fixed_dims = [dim for dim, size in enumerate(shape(source)) if isinstance(size, int)]
    for dim in fixed_dims:
        has_same_size = before[dim] == after[shard.dim]
        if has_same_size and math.prod(before[dim:]) == math.prod(after[shard.dim :]):
            return {source: shard.along(dim)}
    if (shard.indices.diff() <= 0).any():
        return None

    # The reshape splits or joins the sharded dimension. So mark each rank's elements, reshape the
    # marks back, and look for a dimension along which alone they vary.
    ranks = len(shard.indices)
    marks = torch.zeros(ranks, after[shard.dim], dtype=torch.bool).scatter(1, shard.indices, True)
    outer_size = math.prod(after[: shard.dim])
    inner_size = math.prod(after[shard.dim + 1 :])
    marks = marks[:, None, :, None].expand(-1, outer_size, -1, inner_size)
    for dim in fixed_dims:
        source_marks = marks.reshape(ranks, math.prod(before[:dim]), before[dim], -1)
        along_dim = source_marks[:, :1, :, :1]
        if (source_marks == along_dim).all():
            indices = along_dim.flatten(1).nonzero()[:, 1].view(ranks, -1)
            return {source: ShardSpec(dim, indices)}
    return None


def _example_shape(node: Node) -> list[int]:
    """Returns the node's shape when every dynamic size is 2."""
    sizes = []
    for size in shape(node):
        if not isinstance(size, int):
            size = int(size.subs(dict.fromkeys(size.free_symbols, 2)))
        sizes.append(size)
    return sizes
