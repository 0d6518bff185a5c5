"""Matching and replacing, for passes of your own. Replacements are plain torch code."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import nearest
from compile_engine.passes.graph.editing import Builder
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import is_call, value
from compile_engine.passes.user.inlining import inline, redirect, substitute


def find(graph: GraphModule, op: Any, module: str = "*") -> list[Node]:
    """The calls of `op`, such as `torch.ops.aten.silu`, inside the modules whose path matches the pattern."""
    if not hasattr(op, "overloads") and not hasattr(op, "overloadpacket"):
        raise TypeError(f"op must be one of torch.ops, such as torch.ops.aten.silu, not {op!r}")
    found = [node for node in graph.graph.nodes if is_call(node, op) and _owner(node, module) is not None]
    if not found:
        _note_miss(graph, module, op)
    return found


def find_outputs(graph: GraphModule, module: str) -> list[Node]:
    """The result of each module whose path matches the pattern: its last tensor that is used outside it."""
    outputs = {}
    for node in graph.graph.nodes:
        if (owner := _owner(node, module)) is None or not isinstance(node.meta.get("val"), torch.Tensor):
            continue
        if any(_owner(user, module) != owner for user in node.users):
            outputs[owner] = node
    if not outputs:
        _note_miss(graph, module)
    return list(outputs.values())


def replace(graph: GraphModule, nodes: Iterable[Node], function: Callable[..., Any]) -> int:
    """Computes `function(*node.args, **node.kwargs)` in place of each node. Returns how many there were."""
    nodes = list(nodes)
    for node in nodes:
        substitute(graph, node, inline(graph, Builder(graph, node), function, node.args, node.kwargs))
    return len(nodes)


def append(graph: GraphModule, nodes: Iterable[Node], function: Callable[..., Any]) -> int:
    """Gives the users of each node `function(result)` in place of its result. Returns how many there were.

    Like a forward hook, the function may instead change the result in place, and return None.
    """
    nodes = list(nodes)
    for node in nodes:
        # Attention's result is complete only after decode_attention, which fills in its rows.
        users = [user for user in node.users if user.op == "output" or value(user) is not None]
        last = max((node, *(user for user in node.users if user not in users and user.args[0] is node)))
        result = inline(graph, Builder(graph, last.next, like=node), function, (node,), {})
        redirect(graph, node, users, result)
    return len(nodes)


def _note_miss(graph: GraphModule, module: str, op: Any = None) -> None:
    """For the warning that follows the pass."""
    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    if not (inside := [node for node in nodes if _owner(node, module) is not None]):
        near = nearest(module, info_of(graph).module_classes)
        info_of(graph).misses.append(f"No op is in a module that matches {module!r}. The nearest paths are {near}.")
    if op is not None and not any(is_call(node, op) for node in inside or nodes):
        names = {str(getattr(node.target, "overloadpacket", "")) for node in inside or nodes} - {""}
        place = f" in {module!r}" if inside and module != "*" else ""
        info_of(graph).misses.append(f"{op} is not called{place}. The nearest ops are {nearest(str(op), names)}.")


def _owner(node: Node, pattern: str) -> str | None:
    """The outermost module around the node that matches."""
    parts = (node.meta.get("module") or "").split(".")
    paths = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return next((path for path in paths if fnmatchcase(path, pattern)), None) if node.op == "call_function" else None
