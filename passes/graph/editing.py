"""Editing a graph, so that every new node gets its fake value and its origin."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.metadata.graph_inputs import Input, MetadataInput
from compile_engine.metadata.step import TENSOR_SHAPES, of_group
from compile_engine.ops.torch_private import OpOverload, new_size, schema_of, symbolic_kernels
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, input_of, is_call, placeholders, shape, unsupported, value

# Where a node came from: its module's path, its line of transformers, and its layer's number or None.
ORIGIN = ("module", "source", "layer")


def propagate(graph: GraphModule, node: Node) -> None:
    """Recomputes the node's fake value from those of its arguments."""
    assert callable(node.target)
    with info_of(graph).fake_mode, symbolic_kernels():
        node.meta["val"] = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))


class Builder:
    """Adds nodes just before `anchor`. They get fake values, and the origin of `like`, or else of the anchor."""

    def __init__(self, graph: GraphModule, anchor: Node, like: Node | None = None) -> None:
        self._graph = graph
        self._anchor = anchor
        self._like = like or anchor

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._graph.graph.inserting_before(self._anchor):
            name = target.overloadpacket.__name__ if isinstance(target, OpOverload) else None
            node = self._graph.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update({key: self._like.meta.get(key) for key in ORIGIN})
        propagate(self._graph, node)
        return node

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        """All dynamic `sizes` but the last must be sizes of the step's tensors."""
        if tuple(sizes) == shape(node):
            return node
        source: Any = node.args[0] if is_call(node, aten.reshape) else node
        if tuple(sizes) == shape(source):
            return source
        dynamic = [dim for dim, size in enumerate(sizes) if not isinstance(size, int)]
        given = [
            -1 if dim in dynamic[-1:] else self._size(size) if dim in dynamic else size
            for dim, size in enumerate(sizes)
        ]
        return self(aten.reshape.default, source, given)

    def _size(self, size: Any) -> Node:
        holder = next((node for node in placeholders(self._graph) if size in shape(node)), None)
        if holder is None:
            raise unsupported(self._anchor, "A size depends on the data")
        return self(aten.sym_size.int, holder, shape(holder).index(size))

    def transpose(self, node: Node, first: int, second: int) -> Node:
        if is_call(node, aten.transpose) and set(node.args[1:]) == {first, second}:
            assert isinstance(node.args[0], Node)
            return node.args[0]
        return self(aten.transpose.int, node, first, second)


def size(graph: GraphModule, name: str) -> torch.SymInt:
    """The graph's dynamic size of this name."""
    sizes = info_of(graph).sizes
    if name not in sizes:
        sizes[name] = new_size(info_of(graph).fake_mode, name, hint=101 + 2 * len(sizes))
    return sizes[name]


def graph_input(graph: GraphModule, source: Input, name: str, sizes: Sequence[int | str], dtype: torch.dtype) -> Node:
    """The placeholder for `source`, which is added at its first use. A string names a dynamic size."""
    for node in placeholders(graph):
        if input_of(node) == source:
            return node
    with graph.graph.inserting_before(next(node for node in graph.graph.nodes if node.op != "placeholder")):
        node = graph.graph.placeholder(re.sub(r"\W", "_", name))
    node.target = node.name
    dims = [size(graph, dim) if isinstance(dim, str) else dim for dim in sizes]
    with info_of(graph).fake_mode:
        node.meta.update(input=source, val=torch.empty(dims, dtype=dtype, device="cpu"))
    return node


def step_input(graph: GraphModule, field: str, group: int = 0) -> Node:
    name = of_group(field, group)
    return graph_input(graph, MetadataInput(name), name, TENSOR_SHAPES[field], torch.int64)


def per_token_input(graph: GraphModule, name: str) -> Node:
    """One that an extra step of the metadata builder makes."""
    return graph_input(graph, MetadataInput(name), name, ("tokens",), torch.int64)


def remove_dead_nodes(graph: GraphModule) -> None:
    for node in reversed(graph.graph.nodes):
        mutates = isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable
        if not node.users and node.op != "output" and not mutates:
            graph.graph.erase_node(node)
