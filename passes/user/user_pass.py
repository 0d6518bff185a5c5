"""This module runs a user's pass, and then restores what the built-in passes rely on.

The user's pass may edit the graph with any of FX's tools.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.ops.torch_private import OpOverload, assumptions, call_composite, expression
from compile_engine.passes.graph.editing import ORIGIN, Builder, constant, propagate
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import all_calls, aten, input_of, is_tensor, shape, value
from compile_engine.passes.tidy import tidy_nodes
from compile_engine.passes.user.custom_ops import is_custom
from compile_engine.passes.user.inlining import inline, refuse_in_place, substitute
from compile_engine.passes.user.masked_writes import unmask_writes

_MAX_MISSES_SHOWN = 3


class _NodeState(NamedTuple):
    """A _NodeState holds all that a pass can edit of a node."""

    op: str
    target: Any
    args: Any
    kwargs: Any

    @classmethod
    def of(cls, node: Node) -> "_NodeState":
        return cls(node.op, node.target, node.args, node.kwargs)


_Snapshot = dict[Node, _NodeState]


def user_pass(function: Callable[[GraphModule], int]) -> Callable[[GraphModule], int]:
    """Wraps a user's function as a pass that checks its edits, and warns if it matches nothing."""

    def run(graph: GraphModule) -> int:
        info = info_of(graph)
        before = _snapshot(graph)
        num_assumptions = len(assumptions(info.fake_mode))
        info.misses.clear()
        try:
            sites = _run_checked(graph, function, before)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise CompileEngineError(f"The pass {run.__name__} failed: {cause}") from error
        info.assumptions += assumptions(info.fake_mode)[num_assumptions:]

        if note := _note_on_misses(graph, run.__name__, before):
            warnings.warn(note, stacklevel=2)
            vars(run)["note"] = note  # History shows it beside the graph
        return sites

    named = getattr(function, "func", function)  # a functools.partial has no name of its own
    run.__name__ = str(getattr(named, "__name__", type(function).__name__))
    run.__doc__ = inspect.getdoc(function) if inspect.isroutine(function) else None
    return run


def _run_checked(graph: GraphModule, function: Callable[[GraphModule], int], before: _Snapshot) -> int:
    output_shapes = _output_shapes(graph)
    sites = function(graph)
    if type(sites) is not int or sites < 0:
        raise TypeError(f"it must return the number of sites that it changed, not a {type(sites).__name__}")
    graph.graph.lint()
    _adopt_edits(graph, before)
    _decompose(graph)
    if any(isinstance(expression(size), int) for size in info_of(graph).sizes.values()):
        raise ValueError("it loops over the tokens, or fixes their number")
    unmask_writes(graph, _new_calls(graph, before))
    tidy_nodes(graph, _new_calls(graph, before))
    if _output_shapes(graph) != output_shapes:
        raise ValueError("it changed the shape of the logits")
    return sites


def _note_on_misses(graph: GraphModule, name: str, before: _Snapshot) -> str:
    """Returns the warning for a pass that has changed nothing or searched in vain, or else ""."""
    misses = list(dict.fromkeys(info_of(graph).misses))
    if _snapshot(graph) == before:
        summary = f"The pass {name} matched nothing."
    elif misses:
        summary = f"The pass {name} matched in part."
    else:
        return ""
    return " ".join([summary, *misses[:_MAX_MISSES_SHOWN]])


def _snapshot(graph: GraphModule) -> _Snapshot:
    return {node: _NodeState.of(node) for node in graph.graph.nodes}


def _new_calls(graph: GraphModule, before: _Snapshot) -> list[Node]:
    return [node for node in all_calls(graph) if node not in before]


def _output_shapes(graph: GraphModule) -> list[tuple[Any, ...]]:
    return [shape(node) for node in graph.graph.output_node().all_input_nodes]


def _adopt_edits(graph: GraphModule, before: _Snapshot) -> None:
    """Turns new and edited nodes into ATen ops, with fake values and an origin."""
    retyped: set[Node] = set()  # the users of these need new fake values too
    for node in graph.graph.nodes:
        if node.op == "placeholder" and input_of(node) is None:
            raise ValueError(f"it added the input {node.name}, which nothing would supply")
        if node.op in ("placeholder", "output"):
            continue
        if before.get(node) == _NodeState.of(node) and retyped.isdisjoint(node.all_input_nodes):
            continue
        if "layer" not in node.meta:
            node.meta.update({key: node.prev.meta.get(key) for key in ORIGIN})

        kept_its_target = node in before and before[node].target is node.target
        if node.op == "get_attr":
            substitute(graph, node, constant(graph, attrgetter(node.target)(graph)))
        elif kept_its_target or _is_plain_op(node):
            if not kept_its_target:
                refuse_in_place(node.target)
            if node.target == aten.view.default:
                node.target = aten.reshape.default
            if _update_value(graph, node):
                retyped.add(node)
        else:
            # The new nodes come before this one, so the loop does not meet them. This node's users
            # now count as edited.
            emit = Builder(graph, node)
            function = _callable_of(graph, node)
            result = inline(graph, emit, function, node.args, node.kwargs, may_write_arguments=False)
            substitute(graph, node, result)


def _update_value(graph: GraphModule, node: Node) -> bool:
    """Recomputes the node's fake value, and returns whether its shape or dtype may have changed."""
    old_type = _tensor_type(node)
    propagate(graph, node)
    if value(node) is None:
        return False
    return old_type is None or old_type != _tensor_type(node)


def _tensor_type(node: Node) -> tuple[Any, torch.dtype] | None:
    if not is_tensor(node):
        return None
    return shape(node), value(node).dtype


def _is_plain_op(node: Node) -> bool:
    """Returns whether the node needs no tracing: it calls an op, picks a result, or computes with sizes."""
    if isinstance(node.target, OpOverload):
        return True
    inputs = node.all_input_nodes
    if node.target is getitem:
        return isinstance(value(inputs[0]), list | tuple) and isinstance(node.args[1], int)
    return "val" in node.meta and bool(inputs) and not any(map(is_tensor, inputs))


def _callable_of(graph: GraphModule, node: Any) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda self, *args, **kwargs: getattr(self, node.target)(*args, **kwargs)
    if node.op == "call_module":
        return graph.get_submodule(node.target)
    return node.target


def _decompose(graph: GraphModule) -> None:
    """Replaces each composite custom op with its body.

    Inductor would inline that body, so it must be in the graph that keys the compile cache.
    """
    while composites := [node for node in graph.graph.nodes if _is_composite(node)]:
        for node in composites:
            body = partial(call_composite, node.target)
            result = inline(graph, Builder(graph, node), body, node.args, node.kwargs)
            substitute(graph, node, result)


def _is_composite(node: Any) -> bool:
    key = torch.DispatchKey.CompositeImplicitAutograd
    return is_custom(node) and node.target.has_kernel_for_dispatch_key(key)
