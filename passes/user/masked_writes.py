"""This module rewrites writes such as `h[mask] += v`, whose number of rows depends on the data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.metadata.graph_inputs import Task
from compile_engine.passes.graph.editing import Builder
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import ancestors, arguments, aten, aten_ops, dynamic_dims, is_call, shape, value

_LOOKUPS = aten_ops("index index_select embedding gather one_hot scatter scatter_add")


def unmask_writes(graph: GraphModule, nodes: Sequence[Node]) -> None:
    """Makes each masked write among `nodes` compute all rows, and keep those that the mask selects.

    before:  y = index_put(x, [mask], f(index(x, [mask])))
    after:   y = where(mask, f(x), x)

    The two are equal if `f` treats each row by itself. The rows are tokens, so `check_flat_batch`
    makes sure of that.
    """
    info = info_of(graph)
    if info.padded or info.task == Task.SCORE:  # that check does not see all of these graphs
        return
    for write in nodes:
        if not is_call(write, aten.index_put):
            continue
        args = arguments(write)
        mask = _token_mask(write)
        if mask is None or args["accumulate"]:
            continue
        emit = Builder(graph, write)
        new_rows = _for_all_rows(emit, args["values"], mask, nodes)
        if new_rows is None:
            continue
        old_rows = _as_rows(emit, args["self"], mask)
        written = emit(aten.where.self, _row_mask(emit, mask, old_rows), new_rows, old_rows)
        write.replace_all_uses_with(emit.reshape(written, shape(write)))


def _for_all_rows(emit: Builder, values: Node, mask: Node, nodes: Sequence[Node]) -> Node | None:
    """Repeats the computation of `values` without the mask. Returns None if it never read through the mask."""
    sources = ancestors(values)
    unmasked: dict[Node, Node] = {}
    for node in nodes:
        if node not in sources:
            continue
        if is_call(node, aten.index) and _is_same(_token_mask(node), mask):
            unmasked[node] = _as_rows(emit, node.args[0], mask)
        elif any(arg in unmasked for arg in node.all_input_nodes):
            unmasked[node] = _copy_call(emit, node, unmasked, mask)
    return unmasked.get(values)


def _copy_call(emit: Builder, node: Any, unmasked: dict[Node, Node], mask: Node) -> Node:
    """Calls the node's op on the unmasked versions of its inputs."""
    inputs = {}
    for arg in node.all_input_nodes:
        inputs[arg] = unmasked.get(arg, arg)
        if arg in unmasked and is_call(node, *_LOOKUPS):
            inputs[arg] = _in_range(emit, inputs[arg], mask)
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    return emit(node.target, *args, **kwargs)


def _as_rows(emit: Builder, tensor: Any, mask: Node) -> Node:
    """Flattens the dimensions that the mask covers."""
    return emit(aten.flatten.using_ints, tensor, 0, len(shape(mask)) - 1)


def _row_mask(emit: Builder, mask: Node, rows: Node) -> Node:
    """Reshapes the mask so that it broadcasts over each of the rows."""
    ones = [1] * (len(shape(rows)) - 1)
    return emit(aten.reshape.default, mask, [-1, *ones])


def _in_range(emit: Builder, rows: Node, mask: Node) -> Node:
    """Zeroes the indices that the mask leaves out, since it may do so because they are out of range."""
    if value(rows).dtype not in (torch.int32, torch.int64) or dynamic_dims(rows) != [0]:
        return rows
    return emit(aten.mul.Tensor, rows, _row_mask(emit, mask, rows))


def _is_same(left: Any, right: Any) -> bool:
    """Returns whether the same ops compute both from the same nodes, as in `h[~mask] = f(h[~mask])`."""
    if left is right:
        return True
    if isinstance(left, Node) and isinstance(right, Node):
        is_same_op = left.op == "call_function" and left.target is right.target
        return is_same_op and left.kwargs == right.kwargs and _is_same(left.args, right.args)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_is_same, left, right))
    return type(left) is type(right) and left == right


def _token_mask(node: Node) -> Node | None:
    """Returns the node's index, if that is one mask that has a value for each token."""
    mask, *other_indices = arguments(node)["indices"]
    if other_indices or mask is None or value(mask).dtype != torch.bool or not dynamic_dims(mask):
        return None
    return mask
