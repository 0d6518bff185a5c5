"""Runs a pass of the user's, which may edit the graph with any of FX's tools, and restores what our passes rely on."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter, getitem
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.ops.torch_private import OpOverload, assumptions, call_composite, expression
from compile_engine.passes.graph.editing import ORIGIN, Builder, propagate
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import aten, input_of, shape, value
from compile_engine.passes.masked_writes import unmask_writes
from compile_engine.passes.tidy import tidy_nodes
from compile_engine.passes.user.custom_ops import is_custom
from compile_engine.passes.user.inlining import constant, inline, refuse_in_place, substitute


def user_pass(function: Callable[[GraphModule], int]) -> Callable[[GraphModule], int]:
    def run(graph: GraphModule) -> int:
        before = {node: _signature(node) for node in graph.graph.nodes}
        logits = _result_shape(graph)
        known = len(assumptions(info_of(graph).fake_mode))
        info_of(graph).misses.clear()
        try:
            sites = function(graph)
            if type(sites) is not int or sites < 0:
                raise TypeError(f"it must return the number of sites that it changed, not a {type(sites).__name__}")
            graph.graph.lint()
            _adopt(graph, before)
            _decompose(graph)
            if any(isinstance(expression(size), int) for size in info_of(graph).sizes.values()):
                raise ValueError("it loops over the tokens, or fixes their number")
            unmask_writes(graph, _new_calls(graph, before))
            tidy_nodes(graph, _new_calls(graph, before))
            if _result_shape(graph) != logits:
                raise ValueError("it changed the shape of the logits")
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise CompileEngineError(f"The pass {run.__name__} failed: {cause}") from error
        info_of(graph).assumptions += assumptions(info_of(graph).fake_mode)[known:]
        is_same = before == {node: _signature(node) for node in graph.graph.nodes}
        if (misses := list(dict.fromkeys(info_of(graph).misses))) or is_same:
            note = " ".join([f"The pass {run.__name__} matched {'nothing' if is_same else 'in part'}.", *misses[:3]])
            warnings.warn(note, stacklevel=2)
            vars(run)["note"] = note
        return sites

    run.__name__ = str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
    run.__doc__ = inspect.getdoc(function) if inspect.isroutine(function) else None
    return run


def _new_calls(graph: GraphModule, before: dict[Node, Any]) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "call_function" and node not in before]


def _signature(node: Node) -> tuple[Any, ...]:
    return (node.op, node.target, node.args, node.kwargs)


def _result_shape(graph: GraphModule) -> Any:
    return [shape(node) for node in graph.graph.output_node().all_input_nodes]


def _kind(node: Node) -> Any:
    fake = node.meta.get("val")
    return (shape(node), fake.dtype) if isinstance(fake, torch.Tensor) else object()


def _adopt(graph: GraphModule, before: dict[Node, Any]) -> None:
    """New and edited nodes become ATen ops, with fake values and an origin."""
    changed: set[Node] = set()
    for node in graph.graph.nodes:
        if node.op == "placeholder" and input_of(node) is None:
            raise ValueError(f"it added the input {node.name}, which nothing would supply")
        if node.op in ("placeholder", "output"):
            continue
        if before.get(node) == _signature(node) and changed.isdisjoint(node.all_input_nodes):
            continue
        if "layer" not in node.meta:
            node.meta.update({key: node.prev.meta.get(key) for key in ORIGIN})
        if node.op == "get_attr":
            substitute(graph, node, constant(graph, attrgetter(node.target)(graph)))
        elif _is_plain_op(node) or before.get(node, (None, None))[1] is node.target:
            if before.get(node, (None, None))[1] is not node.target:
                refuse_in_place(node.target)
            node.target = aten.reshape.default if node.target == aten.view.default else node.target
            old = _kind(node)
            propagate(graph, node)
            changed |= {node} if value(node) is not None and _kind(node) != old else set()
        else:
            # Emitted before the node, so this loop does not meet them. Its users now count as edited.
            emit = Builder(graph, node)
            function = _callable(graph, node)
            substitute(graph, node, inline(graph, emit, function, node.args, node.kwargs, may_write_arguments=False))


def _is_plain_op(node: Node) -> bool:
    """Whether the node needs no tracing: it calls an op, picks one of an op's results, or computes with sizes."""
    if isinstance(node.target, OpOverload):
        return True
    values = [value(arg) for arg in node.all_input_nodes]
    if node.target is getitem:
        return isinstance(values[0], list | tuple) and isinstance(node.args[1], int)
    return "val" in node.meta and bool(values) and not any(isinstance(given, torch.Tensor) for given in values)


def _decompose(graph: GraphModule) -> None:
    """Inductor would inline a composite op's body, which must therefore be in the graph that keys the compile cache."""
    composite = torch.DispatchKey.CompositeImplicitAutograd
    while nodes := [x for x in graph.graph.nodes if is_custom(x) and x.target.has_kernel_for_dispatch_key(composite)]:
        for node in nodes:
            body = partial(call_composite, node.target)
            substitute(graph, node, inline(graph, Builder(graph, node), body, node.args, node.kwargs))


def _callable(graph: GraphModule, node: Any) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda self, *args, **kwargs: getattr(self, node.target)(*args, **kwargs)
    return graph.get_submodule(node.target) if node.op == "call_module" else node.target
