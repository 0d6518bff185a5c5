"""Partitions the rewritten graph at its layers and its collectives, and deduplicates the subgraphs."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Constant
from compile_engine.metadata.program_spec import (
    Call,
    Collective,
    CollectiveKind,
    HookPoint,
    ProgramSpec,
    Subgraph,
    TensorSpec,
    layer_numbers,
)
from compile_engine.ops import all_reduce, expert_combine, expert_dispatch, hook_output
from compile_engine.ops.torch_private import OpOverload, expression, schema_of
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.history import type_text
from compile_engine.passes.graph.nodes import ancestors, input_of, is_call, placeholders, shape, unsupported, value
from compile_engine.passes.graph.nodes import calls as calls_of
from compile_engine.passes.user.custom_ops import is_custom

_COLLECTIVES = (all_reduce, expert_dispatch, expert_combine)


def partition(graph: GraphModule) -> ProgramSpec:
    info = info_of(graph)
    size_names = {expression(size): name for name, size in info.sizes.items()}
    numbers = {node: number for number, node in enumerate(placeholders(graph))}
    inputs: Any = tuple((input_of(node), spec_of(node, size_names)) for node in numbers)
    subgraphs: dict[str, Subgraph] = {}
    calls = []
    *body, (_, tail) = _pieces(graph)
    first, *others = graph.graph.output_node().all_input_nodes
    for layer, nodes in (*body, (None, _needed_for(first, tail))):
        subgraph, taken, given = _subgraph(nodes, size_names, first if first in nodes else None)
        if given:
            subgraphs.setdefault(subgraph.identity, subgraph)
            outputs = tuple(numbers.setdefault(node, len(numbers)) for node in given)
            number = list(subgraphs).index(subgraph.identity)
            calls.append(
                Call(number, tuple(numbers[node] for node in taken), outputs, layer, _collective(nodes, numbers))
            )
    used = {source.name for source, _ in inputs if isinstance(source, Constant)}
    pooling, taken, _ = _subgraph(_needed_for(others[0], tail), size_names, others[0]) if others else (None, [], [])
    return ProgramSpec(
        inputs=inputs,
        subgraphs=tuple(replace(subgraph, title=_title(i, calls)) for i, subgraph in enumerate(subgraphs.values())),
        calls=tuple(calls),
        constants={name: tensor.contiguous().clone() for name, tensor in info.constants.items() if name in used},
        num_logits=info.num_logits or shape(first)[-1],
        fixed_weights=tuple(sorted(info.fixed_weights)),
        layers=tuple(info.layers),
        kv_groups=tuple(info.kv_groups),
        task=info.task,
        padded=info.padded,
        bidirectional=info.bidirectional,
        pooling=pooling,
        pooling_inputs=tuple(numbers[node] for node in taken),
        ranks=info.target.ranks,
        shards=info.shards,
        hook_points=tuple(_hook_point(node, numbers[node]) for node in calls_of(graph, hook_output)),
    )


def _hook_point(node: Node, number: int) -> HookPoint:
    return HookPoint(node.meta["hook"], number, shape(node)[1 if len(shape(node)) == 2 else 2 :])


def _collective(nodes: list[Node], numbers: Mapping[Node, int]) -> Collective | None:
    last: Any = nodes[-1]
    if not is_call(last, *_COLLECTIVES):
        return None
    values = tuple(numbers[node] for node in nodes if node.target is last.target)
    return Collective(CollectiveKind(last.target.overloadpacket.__name__), values, *last.args[1:])


def _title(subgraph: int, calls: list[Call]) -> str:
    layers = [call.layer for call in calls if call.subgraph == subgraph and call.layer is not None]
    title = layer_numbers(layers) if layers else "head" if calls[-1].subgraph == subgraph else "embedding"
    own = next(call for call in calls if call.subgraph == subgraph)
    parts = [call for call in calls[:-1] if call.layer == own.layer]
    return f"{title}, part {parts.index(own) + 1}" if own in parts and len(parts) > 1 else title


def _needed_for(output: Node, tail: list[Node]) -> list[Node]:
    """With the ops that return nothing, and fill in one of those nodes."""
    needed = ancestors(output)
    fills = [node for node in tail if value(node) is None and needed.intersection(node.all_input_nodes[:1])]
    needed |= ancestors(*fills)
    return [node for node in tail if node in needed]


def _is_size(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | int)


def _pieces(graph: GraphModule) -> list[tuple[int | None, list[Node]]]:
    """What comes before the layers, each layer with whatever follows it, and the LM head. A collective ends one."""
    nodes = [node for node in graph.graph.nodes if node.op == "call_function" and not _is_size(node)]
    last = max(i for i, node in enumerate(nodes) if node.meta["layer"] is not None)
    places = {}
    layer = None
    collectives = 0
    for node in nodes[: last + 1]:
        layer = layer if node.meta["layer"] is None else node.meta["layer"]
        places[node] = (layer, collectives)
        collectives += is_call(node, *_COLLECTIVES) and not (node.target is node.next.target is expert_dispatch)
    body = [(layer, list(group)) for (layer, _), group in groupby(nodes[: last + 1], places.__getitem__)]
    return [*body, (None, nodes[last + 1 :])]


def _subgraph(
    nodes: list[Node], size_names: dict[Any, str], result: Node | None
) -> tuple[Subgraph, list[Node], list[Node]]:
    """The subgraph, its input nodes and its output nodes. Sizes are recomputed, not passed."""
    own = set(nodes)
    ops: dict[Node, None] = {}
    taken: dict[Node, None] = {}

    def add(node: Node) -> None:
        for source in node.all_input_nodes:
            if source not in ops and source not in own:
                add(source) if _is_size(source) else taken.setdefault(source)
        ops[node] = None

    def leaves(node: Node) -> bool:
        return any(leaves(user) if user.op != "output" and _is_size(user) else user not in own for user in node.users)

    for node in nodes:
        add(node)
    given = [result] if result else [node for node in nodes if leaves(node) or is_call(node, hook_output)]
    numbers = {node: number for number, node in enumerate([*taken, *ops])}
    # The next subgraph is compiled for contiguous inputs.
    endings = [["torch.ops.aten.contiguous.default", [{"value": numbers[node]}], {}] for node in given]
    subgraph = Subgraph(
        inputs=tuple(spec_of(node, size_names) for node in taken),
        ops=[*(encode_op(node, numbers) for node in ops), *endings],
        outputs=tuple(range(len(numbers), len(numbers) + len(given))),
        names=(*(node.name for node in numbers), *(f"{node.name}_out" for node in given)),
        origins=tuple(_origin(node) for node in (*numbers, *given)),
        custom_ops=tuple(_described(node, size_names) for node in ops if is_custom(node)),
    )
    return subgraph, list(taken), given


def _described(node: Any, size_names: dict[Any, str]) -> str:
    """A notebook may define the op anew, and compiled code trusts the shapes and dtypes of its results."""
    return f"{schema_of(node.target)} {type_text(value(node), {str(size): name for size, name in size_names.items()})}"


def _origin(node: Node) -> str:
    return " ".join(" ".join(node.meta.get(key) or "" for key in ("module", "source")).split())


def spec_of(node: Node, size_names: dict[Any, str]) -> TensorSpec:
    fake = value(node)
    if not isinstance(fake, torch.Tensor) or not all(isinstance(n, int) or n in size_names for n in shape(node)):
        raise unsupported(node, f"The result of {node.target} passes between layers, but is no tensor of plain sizes")
    return TensorSpec(str(fake.dtype).removeprefix("torch."), tuple(size_names.get(n, n) for n in shape(node)))


def encode_op(node: Node, numbers: Mapping[Node, int]) -> list[Any]:
    name = getattr(node.target, "__name__", "")
    if isinstance(node.target, OpOverload):
        target = f"torch.ops.{node.target}"
    elif getattr(operator, name, None) is node.target:
        target = f"operator.{name}"
    elif getattr(torch, name, None) is node.target:
        target = f"torch.{name}"
    else:
        raise unsupported(node, f"{name or node.target} is not a torch op")

    def encode(arg: Any) -> Any:
        if isinstance(arg, Node):
            return {"value": numbers[arg]}
        if isinstance(arg, list | tuple):
            return [encode(item) for item in arg]
        if isinstance(arg, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(arg).removeprefix("torch.")}
        if isinstance(arg, torch.device):
            return {"device": None}
        if arg is None or isinstance(arg, int | float | str):
            return arg
        raise unsupported(node, f"{node.target} has an argument of type {type(arg).__name__}")

    return [target, encode(node.args), {key: encode(arg) for key, arg in node.kwargs.items()}]
