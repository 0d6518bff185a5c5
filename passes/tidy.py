"""Removes what does nothing at inference, so that later passes see one canonical form."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.editing import Builder, propagate, size, step_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import arguments, aten, dynamic_dims, is_call, shape, value

_ASSERTS = (aten._assert_tensor_metadata, aten._assert_scalar, aten._assert_async, aten.sym_constrain_range_for_size)
_COPIES = (aten.contiguous, aten.clone, aten.detach, aten.alias, aten.lift_fresh_copy)
_CASTS = (aten.to, aten._to_copy, aten.type_as)
_RESHAPES = (aten.reshape, aten.expand, aten.slice)


def tidy(graph: GraphModule) -> int:
    """Drops asserts, copies, no-op casts and dropout, and reads the token count in one place.

    before:  y = view(dropout(to(x, float32), 0.1, train=False), [sym_size(x, 1), 64])
    after:   y = reshape(x, [num_tokens, 64])
    """
    changed = tidy_nodes(graph, [node for node in graph.graph.nodes if node.op == "call_function"])
    return changed + (0 if info_of(graph).padded else _unfold_heads(graph))


def tidy_nodes(graph: GraphModule, nodes: Sequence[Node]) -> int:
    """Tidies these calls alone, and returns how many it has replaced."""
    counts = {}
    if nodes and not info_of(graph).padded:
        counts[expression(size(graph, "tokens"))] = Builder(graph, nodes[0])(
            aten.sym_size.int, step_input(graph, "positions"), 0
        )
    changed = 0
    for node in nodes:
        # Passes change strides, which a view depends on and a reshape does not.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        if isinstance(value(node), torch.SymInt) and expression(value(node)) in counts:
            node.replace_all_uses_with(counts[expression(value(node))])
        elif _is_identity(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif source := _same_as(node):
            node.replace_all_uses_with(source)
        elif is_call(node, aten.index_put) and (fill := _as_masked_fill(graph, node)):
            node.replace_all_uses_with(fill)
        elif is_call(node, aten.index) and not dynamic_dims(node) and is_call(node.args[0], aten.full):
            # As when a mask looks up which image each token belongs to, and there is none.
            number = arguments(node.all_input_nodes[0])["fill_value"]
            node.replace_all_uses_with(
                Builder(graph, node)(aten.full.default, shape(node), number, dtype=value(node).dtype)
            )
        elif is_call(node, aten.slice_scatter) and (joined := _as_cat(graph, node)):
            node.replace_all_uses_with(joined)
        elif is_call(node, aten.repeat) and _only_broadcasts(node):
            node.replace_all_uses_with(Builder(graph, node)(aten.expand.default, node.args[0], _expanded_sizes(node)))
        elif is_call(node, aten.squeeze) and len(dynamic_dims(node)) == 1:
            # It would also drop the tokens' dimension, in a step of one token.
            node.replace_all_uses_with(Builder(graph, node).reshape(node.all_input_nodes[0], shape(node)))
        elif not is_call(node, *_ASSERTS):
            continue
        graph.graph.erase_node(node)
        changed += 1
    return changed


def _unfold_heads(graph: GraphModule) -> int:
    """A norm over `[tokens * heads, size]` gets `[tokens, heads, size]`, so that adapters and shards can follow it."""
    tokens = expression(size(graph, "tokens"))
    regions = dict[Any, list[Node]]()
    for node in graph.graph.nodes:
        if isinstance(node.meta.get("val"), torch.Tensor) and dynamic_dims(node) == [0] and len(shape(node)) == 2:
            heads = shape(node)[0] / tokens
            if heads.is_Integer and heads > 1:
                regions.setdefault((node.meta["layer"], int(heads)), []).append(node)
    changed = 0
    for (_, heads), nodes in regions.items():
        inner = [node for node in nodes if not is_call(node, aten.reshape)]
        closed = all(user in nodes or is_call(user, aten.reshape) for node in nodes for user in node.users)
        if closed and all(map(_works_by_row, inner)):
            for node in nodes:
                if node not in inner:
                    node.update_arg(1, [-1, heads, shape(node)[1]])
                propagate(graph, node)
            changed += 1
    return changed


def _works_by_row(node: Node) -> bool:
    if is_call(node, aten.mean):
        return arguments(node).get("dim") == [-1]
    return is_call(node, *_CASTS, aten.silu) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_identity(node: Node) -> bool:
    source: Any = node.args[0] if node.args else None
    if is_call(node, aten.dropout):
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if is_call(node, *_CASTS):
        return value(node).dtype == value(source).dtype
    if is_call(node, *_RESHAPES):
        return shape(node) == shape(source)
    if is_call(node, aten.cat):
        return len(source) == 1
    return is_call(node, *_COPIES)


def _same_as(node: Node) -> Node | None:
    """An earlier node with its value: it is the whole of a split or a write, or a product with the padding mask."""
    args: Any = node.args
    if is_call(node, operator.getitem) and is_call(args[0], aten.tensor_split):
        source = args[0].args[0]
    elif is_call(node, aten.copy, aten.slice_scatter):
        source = args[1]
    elif is_call(node, aten.mul) and _is_ones(args[1]):
        source = args[0]
    else:
        return None
    return source if (shape(source), value(source).dtype) == (shape(node), value(node).dtype) else None


def _is_ones(node: Any) -> bool:
    while is_call(node, *_CASTS, aten.unsqueeze, aten.reshape):
        node = node.args[0]
    return is_call(node, aten.ones_like)


def _only_broadcasts(repeat: Any) -> bool:
    """Whether it makes one copy for each token, and repeats only dimensions of size 1."""
    counts = repeat.args[1]
    pairs = zip(reversed(shape(repeat.args[0])), reversed(counts), strict=False)
    return (
        any(isinstance(count, Node) for count in counts)
        and all(1 in pair for pair in pairs)
        and not dynamic_dims(repeat.args[0])
    )


def _expanded_sizes(repeat: Any) -> list[Any]:
    counts = repeat.args[1]
    return [count if isinstance(count, Node) else size for count, size in zip(counts, shape(repeat), strict=True)]


def _as_masked_fill(graph: GraphModule, node: Node) -> Node | None:
    """`x[mask] = number` or `= row`, as multimodal wrappers hide their placeholder tokens from the embedding."""
    given = arguments(node)
    (mask, *others) = given["indices"]
    number = given["values"]
    if others or not mask or value(mask).dtype != torch.bool or given["accumulate"]:
        return None
    row_dims = len(shape(node)) - len(shape(mask))
    if len(shape(number)) > row_dims:
        return None
    emit = Builder(graph, node)
    for _ in range(row_dims):
        mask = emit(aten.unsqueeze.default, mask, -1)
    return emit(aten.where.self, mask, number, given["self"])


def _as_cat(graph: GraphModule, node: Node) -> Node | None:
    """A tensor whose two halves were each written in place."""
    first: Any = node.args[0]
    if not is_call(first, aten.slice_scatter):
        return None
    a = arguments(first)
    b = arguments(node)
    dim = b["dim"]
    parts = [a["src"], b["src"]]
    cut = shape(a["src"])[dim]
    adjacent = (a["dim"], a["start"] or 0, a["step"], b["start"], b["step"]) == (dim, 0, 1, cut, 1)
    whole = cut + shape(b["src"])[dim] == shape(node)[dim] and {value(x).dtype for x in parts} == {value(node).dtype}
    return Builder(graph, node)(aten.cat.default, parts, dim) if adjacent and whole else None
