"""Reading a graph in which every node has its fake value in `meta["val"]`."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.errors import UnsupportedModelError
from compile_engine.metadata.graph_inputs import Input
from compile_engine.ops.torch_private import OpOverload, expression, schema_of
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.layer_types import not_supported

aten = torch.ops.aten
# These only select, repeat, reorder or cast elements.
DATA_MOVEMENT = (
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, operator.getitem),
    *(aten.cat, aten.stack, aten.repeat_interleave, aten.repeat, aten.expand, aten.to, aten._to_copy, aten.type_as),
    *(aten.reshape, aten.flatten, aten.unflatten, aten.unsqueeze, aten.squeeze, aten.transpose, aten.permute),
)


def value(node: Any) -> Any:
    return node.meta["val"]


def input_of(node: Any) -> Input | None:
    return node.meta.get("input") if isinstance(node, Node) else None


def calls(graph: GraphModule, *targets: Any) -> list[Node]:
    """The nodes that call one of `targets`, in order. A target is an op, with or without its overload."""
    return [node for node in graph.graph.nodes if is_call(node, *targets)]


def is_call(node: Any, *targets: Any) -> bool:
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    return node.target in targets or getattr(node.target, "overloadpacket", None) in targets


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by the names in its schema, defaults included."""
    assert isinstance(node.target, OpOverload)
    return {
        arg.name: node.args[i] if i < len(node.args) else node.kwargs.get(arg.name, arg.default_value)
        for i, arg in enumerate(schema_of(node.target).arguments)
    }


def shape(node: Node) -> tuple[Any, ...]:
    """Ints, and sympy expressions for the dynamic sizes."""
    return tuple(expression(size) for size in value(node).shape)


def dynamic_dims(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(shape(node)) if not isinstance(size, int)]


def ancestors(*nodes: Node) -> set[Node]:
    """The nodes, and all that they are computed from."""
    found = set(nodes)
    pending = list(nodes)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found


def evaluate(node: Node, known: Mapping[Node, Any]) -> Any:
    """The real value of `node`. Raises KeyError with the input that it needs, if `known` lacks one."""
    values = dict(known)

    def visit(current: Node) -> Any:
        if current not in values:
            if not callable(current.target):
                raise KeyError(current)
            values[current] = current.target(*map_arg(current.args, visit), **map_arg(current.kwargs, visit))
        return values[current]

    return visit(node)


def unsupported(node: Node, problem: str) -> UnsupportedModelError:
    place = ", ".join(str(node.meta[key]) for key in ("module", "source") if node.meta.get(key))
    path = (node.meta.get("module") or "").partition("@")[0].split(".")
    graph = node.graph.owning_module
    classes = info_of(graph).module_classes if graph else {}
    if opening := not_supported(classes.get(".".join(path[:count]), "") for count in range(len(path), 0, -1)):
        problem = opening + problem[0].lower() + problem[1:]
    return UnsupportedModelError(f"{problem} (in {place})." if place else f"{problem}.")


def placeholders(graph: GraphModule) -> Iterator[Node]:
    for node in graph.graph.nodes:
        if node.op != "placeholder":
            return
        yield node
