"""This pass removes what does nothing at inference, so that later passes see one canonical form."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, propagate, step_input, token_count
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    all_calls,
    arguments,
    aten,
    aten_ops,
    dynamic_dims,
    is_call,
    is_pointwise,
    is_tensor,
    look_through,
    shape,
    value,
)

_ASSERTS = aten_ops("_assert_tensor_metadata _assert_scalar _assert_async sym_constrain_range_for_size")
_COPIES = aten_ops("contiguous clone detach alias lift_fresh_copy")
_CASTS = aten_ops("to _to_copy type_as")
_RESHAPES = aten_ops("reshape expand slice")


def tidy(graph: GraphModule) -> int:
    """Drops asserts, copies, no-op casts and dropout, and reads the token count in one place.

    before:  y = view(dropout(to(x, float32), 0.1, train=False), [sym_size(x, 1), 64])
    after:   y = reshape(x, [num_tokens, 64])
    """
    changed = tidy_nodes(graph, all_calls(graph))
    if not info_of(graph).padded:
        changed += _unfold_heads(graph)
    return changed


def tidy_nodes(graph: GraphModule, nodes: Sequence[Node]) -> int:
    """Tidies these calls alone, and returns how many it has replaced."""
    num_tokens = None
    if nodes and not info_of(graph).padded:
        emit = Builder(graph, nodes[0])
        num_tokens = emit(aten.sym_size.int, step_input(graph, "positions"), 0)

    changed = 0
    for node in nodes:
        # Passes change strides, which a view depends on and a reshape does not.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        if num_tokens and _is_token_count(graph, node):
            node.replace_all_uses_with(num_tokens)
        elif replacement := _simplified(graph, node):
            node.replace_all_uses_with(replacement)
        elif not is_call(node, *_ASSERTS):
            continue
        graph.graph.erase_node(node)
        changed += 1
    return changed


def _is_token_count(graph: GraphModule, node: Node) -> bool:
    return isinstance(value(node), torch.SymInt) and expression(value(node)) == token_count(graph)


def _simplified(graph: GraphModule, node: Node) -> Node | None:
    """Returns a simpler node with the same value, which it may have added, or None."""
    if _is_identity(node):
        return node.all_input_nodes[0]
    if source := _earlier_equal(node):
        return source
    emit = Builder(graph, node)
    if is_call(node, aten.index_put):
        return _as_masked_fill(emit, node)
    if is_call(node, aten.index):
        return _as_full(emit, node)
    if is_call(node, aten.slice_scatter):
        return _as_cat(emit, node)
    if is_call(node, aten.repeat):
        return _as_expand(emit, node)
    if is_call(node, aten.squeeze) and len(dynamic_dims(node)) == 1:
        # In a step of one token, the squeeze would also drop the tokens' dimension.
        return emit.reshape(node.all_input_nodes[0], shape(node))
    return None


def _is_identity(node: Any) -> bool:
    if is_call(node, aten.dropout):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if is_call(node, *_CASTS):
        return value(node).dtype == value(node.args[0]).dtype
    if is_call(node, *_RESHAPES):
        return shape(node) == shape(node.args[0])
    if is_call(node, aten.cat):
        return len(node.args[0]) == 1
    return is_call(node, *_COPIES)


def _earlier_equal(node: Any) -> Node | None:
    """Returns an earlier node that has this node's value, or None.

    That is the source of a split into one piece, of a write that covers its entire target, or of a
    product with the padding mask, which is all ones.
    """
    if is_call(node, operator.getitem) and is_call(node.args[0], aten.tensor_split):
        source = node.args[0].args[0]
    elif is_call(node, aten.copy, aten.slice_scatter):
        source = node.args[1]
    elif is_call(node, aten.mul) and _is_ones(node.args[1]):
        source = node.args[0]
    else:
        return None
    if shape(source) == shape(node) and value(source).dtype == value(node).dtype:
        return source
    return None


def _is_ones(node: Any) -> bool:
    source = look_through(node, *_CASTS, aten.unsqueeze, aten.reshape)
    return is_call(source, aten.ones_like)


def _as_masked_fill(emit: Builder, node: Node) -> Node | None:
    """Rewrites `x[mask] = number` or `x[mask] = row` as a `where`.

    Multimodal wrappers hide their placeholder tokens from the embedding in this way.
    """
    args = arguments(node)
    mask, *other_indices = args["indices"]
    if other_indices or not mask or value(mask).dtype != torch.bool or args["accumulate"]:
        return None
    fill = args["values"]
    row_dims = len(shape(node)) - len(shape(mask))
    if len(shape(fill)) > row_dims:
        return None
    for _ in range(row_dims):
        mask = emit(aten.unsqueeze.default, mask, -1)
    return emit(aten.where.self, mask, fill, args["self"])


def _as_full(emit: Builder, node: Node) -> Node | None:
    """Rewrites a lookup in a constant tensor as a constant.

    A mask does such a lookup to find each token's image, also when there is none.
    """
    if dynamic_dims(node) or not is_call(node.args[0], aten.full):
        return None
    fill_value = arguments(node.all_input_nodes[0])["fill_value"]
    return emit(aten.full.default, shape(node), fill_value, dtype=value(node).dtype)


def _as_cat(emit: Builder, node: Any) -> Node | None:
    """Rewrites a tensor whose two parts were each written in place as their concatenation."""
    if not is_call(node.args[0], aten.slice_scatter):
        return None
    first = arguments(node.args[0])
    second = arguments(node)
    dim = second["dim"]
    parts = [first["src"], second["src"]]
    boundary = shape(first["src"])[dim]

    is_contiguous = first["dim"] == dim and first["step"] == 1 and second["step"] == 1
    is_adjacent = not first["start"] and second["start"] == boundary
    covers_all = boundary + shape(second["src"])[dim] == shape(node)[dim]
    keeps_dtype = all(value(part).dtype == value(node).dtype for part in parts)
    if is_contiguous and is_adjacent and covers_all and keeps_dtype:
        return emit(aten.cat.default, parts, dim)
    return None


def _as_expand(emit: Builder, node: Any) -> Node | None:
    """Rewrites a `repeat` that makes a copy for each token, and repeats only dimensions of size 1."""
    source, repeats = node.args
    if dynamic_dims(source) or not any(isinstance(count, Node) for count in repeats):
        return None
    for size, count in zip(reversed(shape(source)), reversed(repeats), strict=False):
        if size != 1 and count != 1:
            return None
    sizes = list(shape(node))
    for dim, count in enumerate(repeats):
        if isinstance(count, Node):
            sizes[dim] = count
    return emit(aten.expand.default, source, sizes)


def _unfold_heads(graph: GraphModule) -> int:
    """Gives a norm over [tokens * heads, size] the shape [tokens, heads, size].

    Adapters and shards can follow it only in that shape.
    """
    regions: dict[tuple[int | None, int], list[Node]] = defaultdict(list)  # by layer and head count
    for node in graph.graph.nodes:
        if is_tensor(node) and dynamic_dims(node) == [0] and len(shape(node)) == 2:
            heads = shape(node)[0] / token_count(graph)
            if heads.is_Integer and heads > 1:
                regions[node.meta["layer"], int(heads)].append(node)

    changed = 0
    for (_, heads), region in regions.items():
        if not _can_unfold(region):
            continue
        for node in region:
            if is_call(node, aten.reshape):
                node.update_arg(1, [-1, heads, shape(node)[1]])
            propagate(graph, node)
        changed += 1
    return changed


def _can_unfold(region: list[Node]) -> bool:
    """Returns whether only reshapes lead into and out of the region, and the rest works row by row."""
    for node in region:
        if not is_call(node, aten.reshape) and not _works_by_row(node):
            return False
        if not all(user in region or is_call(user, aten.reshape) for user in node.users):
            return False
    return True


def _works_by_row(node: Node) -> bool:
    if is_call(node, aten.mean):
        return arguments(node).get("dim") == [-1]
    return is_call(node, *_CASTS, aten.silu) or is_pointwise(node)
