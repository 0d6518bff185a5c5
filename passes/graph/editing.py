"""These tools edit a graph, and give every new node its fake value and its origin."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from compile_engine.metadata.fields import field_named, numbered_name
from compile_engine.metadata.graph_inputs import Constant, Input, MetadataInput
from compile_engine.ops.torch_private import OpOverload, expression, new_size, schema_of, symbolic_kernels
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    aten,
    dynamic_dims,
    input_of,
    is_call,
    placeholders,
    shape,
    unsupported,
    value,
)

# These keys of a node's `meta` say where it came from: its module's path, its line of
# transformers, and its layer's number or None.
ORIGIN = ("module", "source", "layer")


def propagate(graph: GraphModule, node: Node) -> None:
    """Recomputes the node's fake value from those of its arguments."""
    assert callable(node.target)
    info = info_of(graph)
    args = map_arg(node.args, value)
    kwargs = map_arg(node.kwargs, value)
    call = (node.target, _signature(args), _signature(list(kwargs.items())))
    if call not in info.fake_results:
        with info.fake_mode, symbolic_kernels():
            info.fake_results[call] = node.target(*args, **kwargs)
    node.meta["val"] = info.fake_results[call]


def _signature(argument: Any) -> tuple[Any, ...]:
    """Returns all that an op's fake result can depend on in an argument."""
    if isinstance(argument, list | tuple):
        return tuple(map(_signature, argument))
    if isinstance(argument, Tensor):
        layout = (argument.shape, argument.stride(), argument.storage_offset())
        return (argument.dtype, argument.device, _signature(layout))
    if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool):
        return (type(argument), expression(argument))
    return (type(argument), repr(argument))  # 1, 1.0 and True are equal, but promote differently


def set_shape(graph: GraphModule, node: Node, sizes: Sequence[Any]) -> None:
    """Gives the node's fake value other sizes, where those do not follow from its arguments."""
    with info_of(graph).fake_mode:
        node.meta["val"] = torch.empty(sizes, dtype=value(node).dtype)


class Builder:
    """A Builder adds nodes just before `anchor`. Calling it with an op and its arguments adds one.

    Each new node gets a fake value, and the origin of `like`, which by default is the anchor.
    """

    def __init__(self, graph: GraphModule, anchor: Node, like: Node | None = None) -> None:
        self._graph = graph
        self._anchor = anchor
        self._like = like or anchor

    @classmethod
    def after(cls, graph: GraphModule, node: Node) -> "Builder":
        """Returns a builder whose nodes follow `node`, and have its origin."""
        return cls(graph, node.next, like=node)

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        name = None
        if isinstance(target, OpOverload):
            name = target.overloadpacket.__name__
        with self._graph.graph.inserting_before(self._anchor):
            node = self._graph.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update({key: self._like.meta.get(key) for key in ORIGIN})
        propagate(self._graph, node)
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        """Casts the node, unless it has this dtype already."""
        if value(node).dtype == dtype:
            return node
        return self(aten.to.dtype, node, dtype)

    def transpose(self, node: Node, first: int, second: int) -> Node:
        """Transposes the node, or undoes its own transpose of the same dimensions."""
        if is_call(node, aten.transpose) and set(node.args[1:]) == {first, second}:
            assert isinstance(node.args[0], Node)
            return node.args[0]
        return self(aten.transpose.int, node, first, second)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        """Reshapes the node, and merges this reshape with one that precedes it.

        The last dynamic size is inferred. Any other must be a size of one of the graph's inputs.
        """
        if tuple(sizes) == shape(node):
            return node
        source: Any = node
        if is_call(node, aten.reshape):
            source = node.args[0]
        if tuple(sizes) == shape(source):
            return source

        size_args = list(sizes)
        dynamic = [dim for dim, size in enumerate(sizes) if not isinstance(size, int)]
        for dim in dynamic[:-1]:
            size_args[dim] = self._read_size(sizes[dim])
        if dynamic:
            size_args[dynamic[-1]] = -1
        return self(aten.reshape.default, source, size_args)

    def flatten(self, node: Node) -> Node:
        return self.reshape(node, (math.prod(shape(node)),))

    def broadcast_rows(self, rows: Node, to: Node) -> Node:
        """Reshapes [tokens, width] so that it broadcasts to a node of [..., tokens, ..., width]."""
        tokens, width = shape(rows)
        dims_between = len(shape(to)) - dynamic_dims(to)[0] - 2
        ones = [1] * dims_between
        return self.reshape(rows, (tokens, *ones, width))

    def _read_size(self, size: Any) -> Node:
        for node in placeholders(self._graph):
            if size in shape(node):
                return self(aten.sym_size.int, node, shape(node).index(size))
        raise unsupported(self._anchor, "A size depends on the data")


def dynamic_size(graph: GraphModule, name: str) -> torch.SymInt:
    """Returns the graph's dynamic size of this name, which is added at its first use."""
    info = info_of(graph)
    if name not in info.sizes:
        info.sizes[name] = new_size(info.fake_mode, name, hint=101 + 2 * len(info.sizes))
    return info.sizes[name]


def token_count(graph: GraphModule) -> Any:
    """Returns the length of the flattened batch, as the sympy symbol that `shape` gives for it."""
    return expression(dynamic_size(graph, "tokens"))


def start_of_body(graph: GraphModule) -> Node:
    """Returns the first node after the placeholders."""
    return next(node for node in graph.graph.nodes if node.op != "placeholder")


def graph_input(graph: GraphModule, source: Input, name: str, sizes: Sequence[int | str], dtype: torch.dtype) -> Node:
    """Returns the placeholder for `source`, which is added at its first use.

    A string among `sizes` names a dynamic size.
    """
    for node in placeholders(graph):
        if input_of(node) == source:
            return node
    with graph.graph.inserting_before(start_of_body(graph)):
        node = graph.graph.placeholder(re.sub(r"\W", "_", name))
    node.target = node.name
    dims = [dynamic_size(graph, size) if isinstance(size, str) else size for size in sizes]
    with info_of(graph).fake_mode:
        node.meta.update(input=source, val=torch.empty(dims, dtype=dtype, device="cpu"))
    return node


def step_input(graph: GraphModule, name: str, number: int = 0) -> Node:
    """Returns the placeholder for a field of the step, which metadata/fields.py must declare.

    `number` is the KV cache group or the RoPE axis, for a field that has a tensor for each.
    """
    field = field_named(name)
    full_name = numbered_name(name, number)
    return graph_input(graph, MetadataInput(full_name), full_name, field.shape, field.torch_dtype)


def constant(graph: GraphModule, tensor: Tensor) -> Node:
    """Returns a new placeholder that holds a copy of the tensor.

    It is an input like a weight, so layers that differ only in such values are compiled once.
    """
    constants = info_of(graph).constants
    name = f"constant_{len(constants)}"
    constants[name] = tensor.detach().to("cpu", copy=True)
    return graph_input(graph, Constant(name), name, tensor.shape, tensor.dtype)


def remove_dead_nodes(graph: GraphModule) -> None:
    for node in reversed(graph.graph.nodes):
        mutates = isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable
        if not node.users and node.op != "output" and not mutates:
            graph.graph.erase_node(node)
