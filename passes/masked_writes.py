"""Writes such as `h[mask] += v`, whose number of rows depends on the data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.metadata.graph_inputs import Task
from compile_engine.passes.graph.editing import Builder
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import ancestors, arguments, aten, dynamic_dims, is_call, shape, value

_LOOKUPS = (aten.index, aten.index_select, aten.embedding, aten.gather, aten.one_hot, aten.scatter, aten.scatter_add)


def unmask_writes(graph: GraphModule, nodes: Sequence[Node]) -> None:
    """Among these nodes, computes the new values of all rows, and keeps those that the mask selects.

    before:  y = index_put(x, [mask], f(index(x, [mask])))
    after:   y = where(mask, f(x), x)

    The two are equal if `f` treats each row by itself. The rows are tokens, so `check_flat_batch` makes sure of that.
    """
    if info_of(graph).padded or info_of(graph).task == Task.SCORE:  # that check does not see all of these graphs
        return
    for write in nodes:
        mask = _token_mask(write) if is_call(write, aten.index_put) else None
        if mask is None or arguments(write)["accumulate"]:
            continue
        given = arguments(write)
        sources = ancestors(given["values"])
        emit = Builder(graph, write)
        of_all_rows: dict[Node, Node] = {}
        for node in (node for node in nodes if node in sources):
            if is_call(node, aten.index) and _is_same(_token_mask(node), mask):
                of_all_rows[node] = emit(aten.flatten.using_ints, node.args[0], 0, len(shape(mask)) - 1)
            elif not of_all_rows.keys().isdisjoint(node.all_input_nodes):
                inputs = {arg: of_all_rows.get(arg, arg) for arg in node.all_input_nodes}
                if is_call(node, *_LOOKUPS):
                    for arg in filter(of_all_rows.__contains__, node.all_input_nodes):
                        inputs[arg] = _in_range(emit, inputs[arg], mask)
                args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
                target: Any = node.target
                of_all_rows[node] = emit(target, *args, **kwargs)
        if given["values"] not in of_all_rows:
            continue
        rows = emit(aten.flatten.using_ints, given["self"], 0, len(shape(mask)) - 1)
        written = emit(aten.where.self, _by_row(emit, mask, rows), of_all_rows[given["values"]], rows)
        write.replace_all_uses_with(emit.reshape(written, shape(write)))


def _by_row(emit: Builder, mask: Node, rows: Node) -> Node:
    return emit(aten.reshape.default, mask, [-1, *[1] * (len(shape(rows)) - 1)])


def _in_range(emit: Builder, rows: Node, mask: Node) -> Node:
    """If these are indices, zeroes those that the mask leaves out, perhaps because they are out of range."""
    if value(rows).dtype not in (torch.int32, torch.int64) or dynamic_dims(rows) != [0]:
        return rows
    return emit(aten.mul.Tensor, rows, _by_row(emit, mask, rows))


def _is_same(one: Any, other: Any) -> bool:
    """Whether the same ops compute both from the same nodes, as in `h[~mask] = f(h[~mask])`."""
    if one is other:
        return True
    if isinstance(one, Node) and isinstance(other, Node):
        is_same_op = one.op == "call_function" and one.target is other.target and one.kwargs == other.kwargs
        return is_same_op and _is_same(one.args, other.args)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) is type(other) and one == other


def _token_mask(node: Node) -> Node | None:
    """Returns the node's index, if that is one mask that has a value for each token."""
    mask, *others = arguments(node)["indices"]
    if others or mask is None or value(mask).dtype != torch.bool or not dynamic_dims(mask):
        return None
    return mask
