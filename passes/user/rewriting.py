"""These public functions match and replace nodes, for a user's passes. Replacements are plain torch code."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch.fx import GraphModule, Node

from compile_engine.errors import nearest
from compile_engine.passes.graph.editing import Builder
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import all_calls, calls, is_call, is_tensor, value
from compile_engine.passes.user.inlining import inline, redirect, substitute


def find(graph: GraphModule, op: Any, module: str = "*") -> list[Node]:
    """Returns the calls of `op`, such as `torch.ops.aten.silu`, in the modules whose path matches."""
    if not hasattr(op, "overloads") and not hasattr(op, "overloadpacket"):
        raise TypeError(f"op must be one of torch.ops, such as torch.ops.aten.silu, not {op!r}")
    matches = [node for node in calls(graph, op) if _matching_module(node, module) is not None]
    if not matches:
        _note_miss(graph, module, op)
    return matches


def find_outputs(graph: GraphModule, module: str) -> list[Node]:
    """Returns the result of each module whose path matches: its last tensor that is used outside it."""
    outputs = {}
    for node in graph.graph.nodes:
        path = _matching_module(node, module)
        if path is None or not is_tensor(node):
            continue
        if any(_matching_module(user, module) != path for user in node.users):
            outputs[path] = node
    if not outputs:
        _note_miss(graph, module)
    return list(outputs.values())


def replace(graph: GraphModule, nodes: Iterable[Node], function: Callable[..., Any]) -> int:
    """Computes `function(*node.args, **node.kwargs)` in place of each node. Returns the number of nodes."""
    nodes = list(nodes)
    for node in nodes:
        result = inline(graph, Builder(graph, node), function, node.args, node.kwargs)
        substitute(graph, node, result)
    return len(nodes)


def append(graph: GraphModule, nodes: Iterable[Node], function: Callable[..., Any]) -> int:
    """Gives the users of each node `function(result)` in place of its result. Returns the number of nodes.

    Like a forward hook, the function may instead change the result in place, and return None.
    """
    nodes = list(nodes)
    for node in nodes:
        readers = [user for user in node.users if user.op == "output" or value(user) is not None]
        # An attention's result is complete only after decode_attention, which fills in its rows.
        writers = [user for user in node.users if user not in readers and user.args[0] is node]
        last_write = max([node, *writers])
        emit = Builder(graph, last_write.next, like=node)
        redirect(graph, node, readers, inline(graph, emit, function, (node,), {}))
    return len(nodes)


def _note_miss(graph: GraphModule, module: str, op: Any = None) -> None:
    """Records why a search has matched nothing, for the warning that follows the pass."""
    info = info_of(graph)
    in_module = [node for node in all_calls(graph) if _matching_module(node, module) is not None]
    if not in_module:
        paths = nearest(module, info.module_classes)
        info.misses.append(f"No op is in a module that matches {module!r}. The nearest paths are {paths}.")

    searched = in_module or all_calls(graph)
    if op is None or any(is_call(node, op) for node in searched):
        return
    op_names = {str(getattr(node.target, "overloadpacket", "")) for node in searched} - {""}
    place = ""
    if in_module and module != "*":
        place = f" in {module!r}"
    info.misses.append(f"{op} is not called{place}. The nearest ops are {nearest(str(op), op_names)}.")


def _matching_module(node: Node, pattern: str) -> str | None:
    """Returns the path of the outermost module around the node that matches the pattern."""
    if node.op != "call_function":
        return None
    parts = (node.meta.get("module") or "").split(".")
    for depth in range(1, len(parts) + 1):
        path = ".".join(parts[:depth])
        if fnmatchcase(path, pattern):
            return path
    return None
