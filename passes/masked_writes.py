"""Writes such as `h[mask] += v`, whose number of rows depends on the data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.metadata.graph_inputs import Task
from compile_engine.passes.editing import Builder
from compile_engine.passes.graph_info import info_of
from compile_engine.passes.nodes import ancestors, arguments, aten, dynamic_dims, is_call, shape, value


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
            if is_call(node, aten.index) and _token_mask(node) is mask:
                of_all_rows[node] = emit(aten.flatten.using_ints, node.args[0], 0, len(shape(mask)) - 1)
            elif not of_all_rows.keys().isdisjoint(node.all_input_nodes):
                args, kwargs = map_arg((node.args, node.kwargs), lambda arg: of_all_rows.get(arg, arg))  # noqa: B023
                target: Any = node.target
                of_all_rows[node] = emit(target, *args, **kwargs)
        if given["values"] not in of_all_rows:
            continue
        rows = emit(aten.flatten.using_ints, given["self"], 0, len(shape(mask)) - 1)
        selected = emit(aten.reshape.default, mask, [-1, *[1] * (len(shape(rows)) - 1)])
        written = emit(aten.where.self, selected, of_all_rows[given["values"]], rows)
        write.replace_all_uses_with(emit.reshape(written, shape(write)))


def _token_mask(node: Node) -> Node | None:
    """Returns the node's index, if that is one mask that has a value for each token."""
    mask, *others = arguments(node)["indices"]
    if others or mask is None or value(mask).dtype != torch.bool or not dynamic_dims(mask):
        return None
    return mask
