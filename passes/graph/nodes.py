"""These functions read a graph in which every node has its fake value in `meta["val"]`."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from compile_engine.errors import UnsupportedModelError
from compile_engine.metadata.graph_inputs import Input, Weight
from compile_engine.ops.torch_private import OpOverload, expression, schema_of
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.layer_types import not_supported

aten = torch.ops.aten


def aten_ops(names: str) -> tuple[Any, ...]:
    """Returns the ATen ops with these names, which are separated by white space."""
    return tuple(getattr(aten, name) for name in names.split())


# These ops only select, repeat, reorder or cast elements.
DATA_MOVEMENT = (
    operator.getitem,
    *aten_ops("slice select split split_with_sizes chunk unbind"),
    *aten_ops("cat stack repeat_interleave repeat expand to _to_copy type_as"),
    *aten_ops("reshape flatten unflatten unsqueeze squeeze transpose permute"),
)

# A pass that recognizes a subgraph by its values runs it on this many random tokens.
PROBE_TOKENS = 3


def value(node: Any) -> Any:
    """Returns the node's fake value: a fake tensor, a symbolic number, or a list of those."""
    return node.meta["val"]


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    """Returns the node's sizes: an int for a fixed size, and a sympy expression for a dynamic one."""
    return tuple(expression(size) for size in value(node).shape)


def dynamic_dims(node: Node) -> list[int]:
    return [dim for dim, size in enumerate(shape(node)) if not isinstance(size, int)]


def probe_shape(node: Node) -> list[int]:
    """Returns the node's shape with PROBE_TOKENS for each dynamic size."""
    return [size if isinstance(size, int) else PROBE_TOKENS for size in shape(node)]


def placeholders(graph: GraphModule) -> Iterator[Node]:
    for node in graph.graph.nodes:
        if node.op != "placeholder":
            return
        yield node


def input_of(node: Any) -> Input | None:
    """Returns what a placeholder stands for, or None for any other node or argument."""
    if not isinstance(node, Node):
        return None
    return node.meta.get("input")


def weight_of(node: Any) -> Weight | None:
    """Returns the model's weight that a placeholder stands for, or None for anything else."""
    source = input_of(node)
    if not isinstance(source, Weight):
        return None
    return source


def is_call(node: Any, *targets: Any) -> bool:
    """Returns whether the node calls one of `targets`, which are ops with or without an overload."""
    if not isinstance(node, Node) or node.op != "call_function":
        return False
    return node.target in targets or getattr(node.target, "overloadpacket", None) in targets


def calls(graph: GraphModule, *targets: Any) -> list[Node]:
    """Returns the nodes that call one of `targets`, in the graph's order."""
    return [node for node in graph.graph.nodes if is_call(node, *targets)]


def all_calls(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "call_function"]


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def arguments(node: Node) -> dict[str, Any]:
    """Returns an op's arguments by their names in its schema, defaults included."""
    assert isinstance(node.target, OpOverload)
    by_name = {}
    for position, parameter in enumerate(schema_of(node.target).arguments):
        if position < len(node.args):
            by_name[parameter.name] = node.args[position]
        else:
            by_name[parameter.name] = node.kwargs.get(parameter.name, parameter.default_value)
    return by_name


def look_through(node: Any, *ops: Any) -> Any:
    """Follows first arguments backwards, and returns the first node that calls none of `ops`."""
    while is_call(node, *ops):
        node = node.args[0]
    return node


def ancestors(*nodes: Node) -> set[Node]:
    """Returns the nodes together with every node that they are computed from."""
    reached = set(nodes)
    pending = list(nodes)
    while pending:
        unseen = set(pending.pop().all_input_nodes) - reached
        reached |= unseen
        pending += unseen
    return reached


def end_of_layers(graph: GraphModule) -> Node:
    """Returns the last node that belongs to one of the model's layers."""
    return max(node for node in graph.graph.nodes if node.meta.get("layer") is not None)


def evaluate(node: Node, known: Mapping[Node, Any]) -> Any:
    """Computes the real value of `node`. Raises KeyError with any input that `known` lacks."""
    values = dict(known)

    def visit(current: Node) -> Any:
        if current not in values:
            if not callable(current.target):
                raise KeyError(current)
            args = map_arg(current.args, visit)
            kwargs = map_arg(current.kwargs, visit)
            values[current] = current.target(*args, **kwargs)
        return values[current]

    return visit(node)


def unsupported(node: Node, problem: str) -> UnsupportedModelError:
    """Returns the error that refuses the model, with the kind of layer and the place of `node`."""
    opening = not_supported(_enclosing_classes(node))
    if opening:
        problem = opening + problem[0].lower() + problem[1:]
    place = ", ".join(str(node.meta[key]) for key in ("module", "source") if node.meta.get(key))
    if place:
        return UnsupportedModelError(f"{problem} (in {place}).")
    return UnsupportedModelError(f"{problem}.")


def _enclosing_classes(node: Node) -> list[str]:
    """Returns the class names of the modules around the node, innermost first."""
    graph = node.graph.owning_module
    if not graph:
        return []
    classes = info_of(graph).module_classes
    path = (node.meta.get("module") or "").partition("@")[0]
    parts = path.split(".")
    return [classes.get(".".join(parts[:depth]), "") for depth in range(len(parts), 0, -1)]
