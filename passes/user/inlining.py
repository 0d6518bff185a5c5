"""This module turns plain torch code into nodes of the kind that the other passes expect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from compile_engine.ops.torch_private import (
    OpOverload,
    drop_mode_switches,
    out_of_place,
    schema_of,
    symbolic_kernels,
    write_counts,
)
from compile_engine.passes.graph.editing import Builder, constant
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import all_calls, aten, value
from compile_engine.passes.user.respelling import Respelling

_REPLACED_OPS: dict[Any, Any] = {
    # Passes change strides, which a view depends on and a reshape does not.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    # A tensor literal is traced with these two.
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
    """Traces a call whose arguments may be nodes, emits its ops, and returns its result as nodes.

    Tensors that the function refers to become constants. In-place ops become out-of-place ones, so
    a write to an argument changes only what the function itself sees.
    """
    call_args = map_arg((tuple(args), dict(kwargs)), lambda node: _unpacked(emit, node))
    inputs = _nodes_in(call_args)
    result_types: list[type] = []

    def call(*values: Any) -> Any:
        value_of = dict(zip(inputs, values, strict=True))
        fake_args, fake_kwargs = map_arg(call_args, value_of.__getitem__)
        result = _call_like_a_hook(function, fake_args, fake_kwargs, first_input=values[:1])
        result_types.append(type(result))
        return result

    with _tracing(graph):
        # The trace runs on aliases, since an op like `unsqueeze_` would change the shape of the
        # graph's own fake value.
        aliases = _map_tensors(Tensor.detach, [value(node) for node in inputs])
        traced = make_fx(call, pre_dispatch=True)(*aliases)
    drop_mode_switches(traced.graph)
    writes = [node for node in traced.graph.nodes if _writes_in_place(node.target)]
    for write in writes:
        _check_write(write, may_write_arguments)
    inputs += _lift_constants(graph, traced)
    if writes:
        traced = _without_writes(graph, traced, inputs)

    result = _copy_nodes(emit, traced, inputs)
    result_type = result_types[0]
    if result_type.__module__ == torch.return_types.__name__:
        return result_type(result)  # such as the result of `topk`, whose fields have names
    return result


def _unpacked(emit: Builder, node: Node) -> Any:
    """Returns the node, or for an op with several results, a node for each."""
    if not isinstance(value(node), list | tuple):
        return node
    return tuple(emit(getitem, node, index) for index in range(len(value(node))))


def _nodes_in(nested: Any) -> list[Node]:
    """Returns the distinct nodes in nested arguments, in order."""
    nodes: list[Node] = []
    map_arg(nested, nodes.append)
    return list(dict.fromkeys(nodes))


def _call_like_a_hook(function: Callable[..., Any], args: Any, kwargs: Any, first_input: Sequence[Any]) -> Any:
    """Calls the function. Like a forward hook, it may change its first input and return None.

    `first_input` is empty if the call has no input.
    """
    writes_before = write_counts(first_input)
    with Respelling() as respelling:
        result = function(*args, **kwargs)
    if result is None and first_input:
        (tensor,) = first_input
        is_rebound = respelling.current(tensor) is not tensor
        if is_rebound or write_counts(first_input) != writes_before:
            result = tensor
    result = respelling.current(result)
    if not isinstance(result, Tensor | torch.SymInt | int | list | tuple):
        raise TypeError(f"the function must return tensors, not {result!r}")
    return result


@contextmanager
def _tracing(graph: GraphModule) -> Iterator[None]:
    with info_of(graph).fake_mode, symbolic_kernels(), torch.no_grad():
        yield


def _check_write(node: Node, may_write_arguments: bool) -> None:
    written = _base_of(node.kwargs.get("out", node.args[0]))
    if written.op == "get_attr":
        problem = "writes to a tensor from outside the function, and a pass can keep no state"
        raise TypeError(f"{node.target} {problem}")
    if written.op == "placeholder" and not may_write_arguments:
        refuse_in_place(node.target)


def _base_of(node: Any) -> Node:
    """Returns the node that this one is a view of, or else the node itself."""
    while node.target is getitem or (isinstance(node.target, OpOverload) and node.target.is_view):
        node = node.args[0]
    return node


def _lift_constants(graph: GraphModule, traced: GraphModule) -> list[Node]:
    """Makes the tensors that `traced` refers to its last inputs, and returns their nodes in `graph`."""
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
    on_copies = out_of_place(lambda *values: traced(*_map_tensors(Tensor.clone, values)))
    with _tracing(graph):
        return make_fx(on_copies, pre_dispatch=True)(*map(value, inputs))


def _map_tensors(function: Callable[[Tensor], Tensor], values: Sequence[Any]) -> list[Any]:
    return [function(item) if isinstance(item, Tensor) else item for item in values]


def _copy_nodes(emit: Builder, traced: GraphModule, inputs: Sequence[Node]) -> Any:
    """Emits the calls of `traced` on these inputs, and returns the copy of its result."""
    placeholders = traced.graph.find_nodes(op="placeholder")
    copies: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
    for node in all_calls(traced):
        target = _REPLACED_OPS.get(node.target, node.target)
        refuse_in_place(target)
        args = map_arg(node.args, copies.__getitem__)
        kwargs = map_arg(node.kwargs, copies.__getitem__)
        copies[node] = emit(target, *args, **kwargs)
    return map_arg(traced.graph.output_node().args[0], copies.__getitem__)


def substitute(graph: GraphModule, node: Node, result: Any) -> None:
    """Puts what `inline` returned in the node's place."""
    redirect(graph, node, list(node.users), result)
    graph.graph.erase_node(node)


def redirect(graph: GraphModule, node: Node, users: Sequence[Node], result: Any) -> None:
    """Gives these users of the node what `inline` returned, in place of the node's result."""

    def swap(arg: Node) -> Any:
        return result if arg is node else arg

    for user in users:
        picks_an_item = user.target in (getitem, getattr) and user.args[0] is node
        if picks_an_item and not isinstance(result, Node):
            pick: Any = user.target
            substitute(graph, user, pick(result, user.args[1]))
        else:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), swap)


def _writes_in_place(target: Any) -> bool:
    if target in _REPLACED_OPS or not isinstance(target, OpOverload):
        return False
    return schema_of(target).is_mutable


def refuse_in_place(target: Any) -> None:
    if _writes_in_place(target):
        raise TypeError(f"{target} writes in place, where others may read. Write `x = x + y`, not `x += y`")
