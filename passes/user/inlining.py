"""Turns plain torch code into nodes of the kind that the other passes expect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from compile_engine.metadata.graph_inputs import Constant
from compile_engine.ops.torch_private import (
    OpOverload,
    drop_mode_switches,
    out_of_place,
    schema_of,
    symbolic_kernels,
    write_counts,
)
from compile_engine.passes.graph.editing import Builder, graph_input
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, value
from compile_engine.passes.user.respelling import Respelling

# Passes change strides, which a view depends on. And a tensor literal is traced with a detach_.
_SPELLINGS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.detach_.default: aten.detach.default,
    aten.lift_fresh_copy.default: aten.clone.default,
}


def inline(
    graph: GraphModule,
    emit: Builder,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    may_write_arguments: bool = True,
) -> Any:
    """Traces the call, whose arguments may be nodes, and emits its ops. Tensors that it refers to become constants.

    Ops in place become ops out of place. A write to an argument changes only what the function itself sees.
    """
    arguments = map_arg((tuple(args), dict(kwargs)), lambda node: _as_tensors(emit, node))
    inputs: list[Node] = []
    map_arg(arguments, inputs.append)
    inputs = list(dict.fromkeys(inputs))
    result_types: list[type] = []

    def call(*values: Any) -> Any:
        given: Any = map_arg(arguments, dict(zip(inputs, values, strict=True)).__getitem__)
        versions = write_counts(values[:1])
        with Respelling() as respelling:
            result = function(*given[0], **given[1])
        is_rebound = any(respelling.current(first) is not first for first in values[:1])
        if result is None and (is_rebound or versions != write_counts(values[:1])):  # as a forward hook may do
            result = values[0]
        result = respelling.current(result)
        if not isinstance(result, Tensor | torch.SymInt | int | list | tuple):
            raise TypeError(f"the function must return tensors, not {result!r}")
        result_types.append(type(result))
        return result

    with _tracing(graph):
        # On aliases, since an op like `unsqueeze_` would change the shape of the graph's own fake value.
        traced = make_fx(call, pre_dispatch=True)(*_each_tensor(Tensor.detach, [value(node) for node in inputs]))
    drop_mode_switches(traced.graph)
    writes = [node for node in traced.graph.nodes if writes_in_place(node.target)]
    for node in writes:
        _check_write(node, may_write_arguments)
    inputs += _lift_constants(graph, traced)
    if writes:
        traced = _without_writes(graph, traced, inputs)
    copies: dict[Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.graph.nodes:
        if node.op == "call_function":
            target = _SPELLINGS.get(node.target, node.target)
            refuse_in_place(target)
            copies[node] = emit(
                target, *map_arg(node.args, copies.__getitem__), **map_arg(node.kwargs, copies.__getitem__)
            )
    result = map_arg(traced.graph.output_node().args[0], copies.__getitem__)
    # Such as the result of `topk`, whose fields have names.
    has_fields = result_types[0].__module__ == torch.return_types.__name__
    return result_types[0](result) if has_fields else result


def _as_tensors(emit: Builder, node: Node) -> Any:
    """Returns the node, or for an op with several results, a node for each."""
    if not isinstance(value(node), list | tuple):
        return node
    return tuple(emit(getitem, node, index) for index in range(len(value(node))))


@contextmanager
def _tracing(graph: GraphModule) -> Iterator[None]:
    with info_of(graph).fake_mode, symbolic_kernels(), torch.no_grad():
        yield


def _check_write(node: Node, may_write_arguments: bool) -> None:
    written = _base_of(node.kwargs.get("out", node.args[0]))
    if written.op == "get_attr":
        raise TypeError(f"{node.target} writes to a tensor from outside the function, and a pass can keep no state")
    if written.op == "placeholder" and not may_write_arguments:
        refuse_in_place(node.target)


def _lift_constants(graph: GraphModule, traced: GraphModule) -> list[Node]:
    """Makes the tensors that `traced` refers to its last inputs, and returns the nodes of `graph` that hold them."""
    constants = []
    body = next(node for node in traced.graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in traced.graph.find_nodes(op="get_attr"):
        constants.append(constant(graph, attrgetter(node.target)(traced)))
        with traced.graph.inserting_before(body):
            node.replace_all_uses_with(traced.graph.placeholder(f"constant_{len(constants)}"))
        traced.graph.erase_node(node)
    traced.recompile()
    return constants


def _without_writes(graph: GraphModule, traced: GraphModule, inputs: Sequence[Node]) -> GraphModule:
    on_copies = out_of_place(lambda *values: traced(*_each_tensor(Tensor.clone, values)))
    with _tracing(graph):
        return make_fx(on_copies, pre_dispatch=True)(*map(value, inputs))


def _each_tensor(change: Callable[[Tensor], Tensor], values: Sequence[Any]) -> list[Any]:
    return [change(given) if isinstance(given, Tensor) else given for given in values]


def _base_of(node: Any) -> Node:
    """Returns the node that this one is a view of, or else the node itself."""
    while node.target is getitem or (isinstance(node.target, OpOverload) and node.target.is_view):
        node = node.args[0]
    return node


def substitute(graph: GraphModule, node: Node, result: Any) -> None:
    """Puts what `inline` returned in the node's place."""
    redirect(graph, node, list(node.users), result)
    graph.graph.erase_node(node)


def redirect(graph: GraphModule, node: Node, users: Sequence[Node], result: Any) -> None:
    """Gives these users of the node what `inline` returned, in place of the node's result."""
    for user in users:
        if not isinstance(result, Node) and user.target in (getitem, getattr) and user.args[0] is node:
            pick: Any = user.target
            substitute(graph, user, pick(result, user.args[1]))
        else:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: result if arg is node else arg)


def writes_in_place(target: Any) -> bool:
    return target not in _SPELLINGS and isinstance(target, OpOverload) and schema_of(target).is_mutable


def refuse_in_place(target: Any) -> None:
    if writes_in_place(target):
        raise TypeError(f"{target} writes in place, where others may read. Write `x = x + y`, not `x += y`")


def constant(graph: GraphModule, tensor: Tensor) -> Node:
    """A subgraph input, like a weight. So layers that differ only in such values are still compiled once."""
    constants = info_of(graph).constants
    name = f"constant_{len(constants)}"
    constants[name] = tensor.detach().to("cpu", copy=True)
    return graph_input(graph, Constant(name), name, tensor.shape, tensor.dtype)
