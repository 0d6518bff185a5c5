"""Partitioning cuts the rewritten graph into programs, and those into subgraphs at its layers and its collectives.

Pieces that compute the same become one subgraph, which takes weights and caches as inputs.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from compile_engine.metadata.graph_inputs import Constant, MetadataInput, Task
from compile_engine.metadata.model_spec import (
    HEAD_OUTPUT,
    Call,
    Collective,
    CollectiveKind,
    HookPoint,
    ModelSpec,
    Port,
    ProgramName,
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

SizeNames = dict[Any, str]  # the name of each dynamic size, by its expression
_COLLECTIVES = (all_reduce, expert_dispatch, expert_combine)


class _Piece(NamedTuple):
    """A piece is a subgraph, with the nodes of the graph that it reads and that it gives."""

    subgraph: Subgraph
    inputs: list[Node]
    outputs: list[Node]
    layer: int | None = None
    collective_nodes: Sequence[Node] = ()


def partition(graph: GraphModule) -> ModelSpec:
    info = info_of(graph)
    size_names = {expression(size): name for name, size in info.sizes.items()}
    inputs = tuple((input_of(node), spec_of(node, size_names)) for node in placeholders(graph))

    # The graph's first result is its task's. A causal LM has its hidden states as a second.
    backbone, after_layers = _cut_backbone(graph, size_names)
    results = graph.graph.output_node().all_input_nodes
    head_names = [ProgramName.LM_HEAD, ProgramName.POOLER] if info.task == Task.GENERATE else [ProgramName.POOLER]
    heads = [_cut(_needed_for(result, after_layers), size_names, result) for result in results]

    compiled: dict[str, Subgraph] = {}
    for piece in (*backbone, heads[0]):
        compiled.setdefault(piece.subgraph.identity, piece.subgraph)
    eager = [piece.subgraph for piece in heads[1:]]
    linker = _Linker(graph, size_names, [*compiled.values(), *eager])

    hooked = calls_of(graph, hook_output)
    read_by_heads = [node for piece in heads for node in piece.inputs if node.op != "placeholder"]
    passed_on = {f"hidden_{index}": node for index, node in enumerate(dict.fromkeys([*read_by_heads, *hooked]))}
    names = {node: name for name, node in passed_on.items()}
    programs = {ProgramName.BACKBONE: linker.program(backbone, inputs={}, outputs=passed_on)}
    for name, piece in zip(head_names, heads, strict=False):
        head_inputs = {names[node]: node for node in piece.inputs if node in names}
        programs[name] = linker.program([piece], inputs=head_inputs, outputs={HEAD_OUTPUT: piece.outputs[0]})

    calls = programs[ProgramName.BACKBONE].calls + programs[head_names[0]].calls
    used_constants = {source.name for source, _ in inputs if isinstance(source, Constant)}
    constants = {name: tensor for name, tensor in info.constants.items() if name in used_constants}
    return ModelSpec(
        inputs=inputs,  # type: ignore[arg-type]
        programs=programs,
        subgraphs=tuple(replace(subgraph, title=_title(i, calls)) for i, subgraph in enumerate(compiled.values())),
        eager_subgraphs=tuple(eager),
        constants={name: tensor.contiguous().clone() for name, tensor in constants.items()},
        num_logits=info.num_logits or shape(results[0])[-1],
        fixed_weights=tuple(sorted(info.fixed_weights)),
        layers=tuple(info.layers),
        kv_groups=tuple(info.kv_groups),
        task=info.task,
        padded=info.padded,
        bidirectional=info.bidirectional,
        ranks=info.target.ranks,
        shards=info.shards,
        hook_points=tuple(_hook_point(node, names[node]) for node in hooked),
    )


def as_one_subgraph(graph: GraphModule) -> tuple[Subgraph, list[Any]]:
    """Returns a graph with one result as a single subgraph, and what each of its inputs stands for."""
    size_names = {expression(size): name for name, size in info_of(graph).sizes.items()}
    nodes = [node for node in graph.graph.nodes if node.op == "call_function" and not _is_size(node)]
    (result,) = graph.graph.output_node().all_input_nodes
    piece = _cut(nodes, size_names, result)
    return piece.subgraph, [input_of(node) for node in piece.inputs]


class _Linker:
    """A linker numbers the values of one model, and makes programs of its pieces."""

    def __init__(self, graph: GraphModule, size_names: SizeNames, subgraphs: Sequence[Subgraph]) -> None:
        self._size_names = size_names
        self._identities = [subgraph.identity for subgraph in subgraphs]
        self._numbers = {node: number for number, node in enumerate(placeholders(graph))}

    def program(self, pieces: Sequence[_Piece], inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> ProgramSpec:
        """Returns the program of these pieces. The step fields that they read are added to its inputs."""
        calls = tuple(map(self._call, pieces))
        all_inputs = dict(inputs)
        for piece in pieces:
            for node in piece.inputs:
                if isinstance(source := input_of(node), MetadataInput):
                    all_inputs[source.field] = node
        return ProgramSpec(calls=calls, inputs=self._ports(all_inputs), outputs=self._ports(outputs))

    def _call(self, piece: _Piece) -> Call:
        outputs = tuple(self._numbers.setdefault(node, len(self._numbers)) for node in piece.outputs)
        collective = None
        if piece.collective_nodes:
            last: Any = piece.collective_nodes[-1]
            values = tuple(self._numbers[node] for node in piece.collective_nodes)
            collective = Collective(CollectiveKind(last.target.overloadpacket.__name__), values, *last.args[1:])
        return Call(
            subgraph=self._identities.index(piece.subgraph.identity),
            inputs=tuple(self._numbers[node] for node in piece.inputs),
            outputs=outputs,
            layer=piece.layer,
            collective=collective,
        )

    def _ports(self, nodes: Mapping[str, Node]) -> dict[str, Port]:
        return {name: Port(self._numbers[node], spec_of(node, self._size_names)) for name, node in nodes.items()}


def _cut_backbone(graph: GraphModule, size_names: SizeNames) -> tuple[list[_Piece], list[Node]]:
    """Returns the backbone's pieces, and the nodes after its last layer.

    One piece comes before the layers, and one is each layer with whatever follows it. A collective also ends a piece.
    """
    nodes = [node for node in graph.graph.nodes if node.op == "call_function" and not _is_size(node)]
    end = 1 + max(index for index, node in enumerate(nodes) if node.meta["layer"] is not None)
    places = {}
    layer = None
    num_collectives = 0
    for node in nodes[:end]:
        if node.meta["layer"] is not None:
            layer = node.meta["layer"]
        places[node] = (layer, num_collectives)
        dispatch_goes_on = node.target is expert_dispatch and node.next.target is expert_dispatch
        if is_call(node, *_COLLECTIVES) and not dispatch_goes_on:
            num_collectives += 1

    pieces = []
    for (layer, _), group in groupby(nodes[:end], places.__getitem__):
        members = list(group)
        piece = _cut(members, size_names)._replace(layer=layer)
        if is_call(members[-1], *_COLLECTIVES):
            piece = piece._replace(collective_nodes=[node for node in members if node.target is members[-1].target])
        if piece.outputs:
            pieces.append(piece)
    return pieces, nodes[end:]


def _needed_for(result: Node, nodes: list[Node]) -> list[Node]:
    """Returns those of the nodes that `result` depends on, with the ops that return nothing and fill one of them in."""
    needed = ancestors(result)
    fills = [node for node in nodes if value(node) is None and needed.intersection(node.all_input_nodes[:1])]
    needed |= ancestors(*fills)
    return [node for node in nodes if node in needed]


def _cut(nodes: list[Node], size_names: SizeNames, result: Node | None = None) -> _Piece:
    """Returns the piece of these nodes. It gives `result`, or else all that is read outside it.

    Sizes are not passed between pieces: each computes those that it needs.
    """
    members = set(nodes)
    ops: dict[Node, None] = {}
    inputs: dict[Node, None] = {}

    def add(node: Node) -> None:
        for source in node.all_input_nodes:
            if source in ops or source in members:
                continue
            if _is_size(source):
                add(source)
            else:
                inputs.setdefault(source)
        ops[node] = None

    def is_read_outside(node: Node) -> bool:
        for user in node.users:
            if user.op != "output" and _is_size(user):
                if is_read_outside(user):
                    return True
            elif user not in members:
                return True
        return False

    for node in nodes:
        add(node)
    if result:
        outputs = [result]
        if result not in members:  # the last layer gives it, and the piece only passes it on
            inputs[result] = None
    else:
        outputs = [node for node in nodes if is_read_outside(node) or is_call(node, hook_output)]

    numbers = {node: number for number, node in enumerate([*inputs, *ops])}
    # The next subgraph is compiled for contiguous inputs.
    endings = [["torch.ops.aten.contiguous.default", [{"value": numbers[node]}], {}] for node in outputs]
    subgraph = Subgraph(
        inputs=tuple(spec_of(node, size_names) for node in inputs),
        ops=[*(encode_op(node, numbers) for node in ops), *endings],
        outputs=tuple(range(len(numbers), len(numbers) + len(outputs))),
        names=(*(node.name for node in numbers), *(f"{node.name}_out" for node in outputs)),
        origins=tuple(_origin(node) for node in (*numbers, *outputs)),
        custom_ops=tuple(_described(node, size_names) for node in ops if is_custom(node)),
    )
    return _Piece(subgraph, list(inputs), outputs)


def _is_size(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | int)


def _hook_point(node: Node, output: str) -> HookPoint:
    sizes = shape(node)
    row_shape = sizes[1:] if len(sizes) == 2 else sizes[2:]
    return HookPoint(path=node.meta["hook"], output=output, shape=row_shape)


def _title(subgraph: int, calls: Sequence[Call]) -> str:
    uses = [call for call in calls if call.subgraph == subgraph]
    layers = [call.layer for call in uses if call.layer is not None]
    if layers:
        title = layer_numbers(layers)
    elif calls[-1].subgraph == subgraph:
        title = "head"
    else:
        title = "embedding"
    parts = [call for call in calls[:-1] if call.layer == uses[0].layer]
    if uses[0] in parts and len(parts) > 1:
        return f"{title}, part {parts.index(uses[0]) + 1}"
    return title


def _described(node: Any, size_names: SizeNames) -> str:
    """Describes a call of a user's op. A notebook may define the op anew, and compiled code trusts its result type."""
    names = {str(size): name for size, name in size_names.items()}
    return f"{schema_of(node.target)} {type_text(value(node), names)}"


def _origin(node: Node) -> str:
    text = " ".join(node.meta.get(key) or "" for key in ("module", "source"))
    return " ".join(text.split())


def spec_of(node: Node, size_names: SizeNames) -> TensorSpec:
    fake = value(node)
    is_tensor = isinstance(fake, torch.Tensor)
    if not is_tensor or not all(isinstance(size, int) or size in size_names for size in shape(node)):
        raise unsupported(node, f"The result of {node.target} passes between layers, but is no tensor of plain sizes")
    sizes = tuple(size_names.get(size, size) for size in shape(node))
    return TensorSpec(str(fake.dtype).removeprefix("torch."), sizes)


def encode_op(node: Node, numbers: Mapping[Node, int]) -> list[Any]:
    """Returns a node as plain data, for `Subgraph.ops`."""
    name = getattr(node.target, "__name__", "")
    if isinstance(node.target, OpOverload):
        target = f"torch.ops.{node.target}"
    elif getattr(operator, name, None) is node.target:
        target = f"operator.{name}"
    elif getattr(torch, name, None) is node.target:
        target = f"torch.{name}"
    else:
        raise unsupported(node, f"{name or node.target} is not a torch op")

    def encode(argument: Any) -> Any:
        if isinstance(argument, Node):
            return {"value": numbers[argument]}
        if isinstance(argument, list | tuple):
            return [encode(item) for item in argument]
        if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(argument).removeprefix("torch.")}
        if isinstance(argument, torch.device):
            return {"device": None}
        if argument is None or isinstance(argument, int | float | str):
            return argument
        raise unsupported(node, f"{node.target} has an argument of type {type(argument).__name__}")

    keywords = {key: encode(argument) for key, argument in node.kwargs.items()}
    return [target, encode(node.args), keywords]
