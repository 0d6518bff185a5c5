"""A whole model as calls of subgraphs. It holds no weights, and is what the compile cache stores of a trace."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from compile_engine.metadata.cache_spec import CacheKind, CacheSpec
from compile_engine.metadata.graph_inputs import (
    AdapterIndex,
    ImageTable,
    Input,
    MetadataInput,
    Shard,
    StateCache,
    Task,
    Weight,
)
from compile_engine.metadata.plan import MaskSpec


@dataclass(frozen=True)
class TensorSpec:
    """A contiguous tensor. A string names a dynamic size."""

    dtype: str
    shape: tuple[int | str, ...]

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


@dataclass(frozen=True)
class Subgraph:
    """Values are numbered: the inputs, then the result of each op. Names, origins and title are only for people."""

    inputs: tuple[TensorSpec, ...]
    ops: Sequence[Any]  # [target, args, kwargs]
    outputs: tuple[int, ...]
    names: tuple[str, ...]  # for each value
    origins: tuple[str, ...]  # for each value: its module and its line of transformers
    title: str = ""
    custom_ops: tuple[str, ...] = ()  # the schema and the result of each call of a user's own op

    @cached_property
    def identity(self) -> str:
        """Equal for subgraphs that compute the same."""
        return json.dumps([[(spec.dtype, spec.shape) for spec in self.inputs], self.ops, self.outputs, self.custom_ops])

    def to_graph(self, device: str) -> GraphModule:
        graph = Graph()
        nodes = [graph.placeholder(name) for name in self.names[: len(self.inputs)]]
        for op, name in zip(self.ops, self.names[len(self.inputs) :], strict=True):
            nodes.append(graph.create_node("call_function", *decode_op(op, nodes, device), name))
        graph.output(tuple(nodes[number] for number in self.outputs))
        return GraphModule(torch.nn.Module(), graph)


def layer_numbers(numbers: Sequence[int]) -> str:
    first = numbers[0]
    last = numbers[-1]
    if len(numbers) == 1:
        return f"layer {first}"
    if list(numbers) == list(range(first, last + 1)):
        return f"layers {first} to {last}"
    return "layers " + ", ".join(map(str, numbers if len(numbers) < 6 else [*numbers[:3], "...", last]))


def decode_op(op: Any, nodes: Sequence[Node], device: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Its function, and its arguments."""
    target, args, kwargs = op
    root, *path = target.split(".")
    keywords = {key: _decode(argument, nodes, device) for key, argument in kwargs.items()}
    return (
        reduce(getattr, path, {"operator": operator, "torch": torch}[root]),
        (*_decode(args, nodes, device),),
        keywords,
    )


def _decode(argument: Any, nodes: Sequence[Node], device: str) -> Any:
    if isinstance(argument, list):
        return [_decode(item, nodes, device) for item in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return nodes[argument["value"]]
    return getattr(torch, argument["torch"]) if "torch" in argument else torch.device(device)


class CollectiveKind(StrEnum):
    ALL_REDUCE = "all_reduce"
    DISPATCH = "expert_dispatch"
    COMBINE = "expert_combine"


class Collective(NamedTuple):
    """It follows a call, and replaces some of its outputs."""

    kind: CollectiveKind
    values: tuple[int, ...]  # for a dispatch, the experts' ids come first
    experts_per_rank: int = 0


@dataclass(frozen=True)
class Call:
    """Values are numbered across the program: its inputs, then the outputs of each call."""

    subgraph: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    layer: int | None
    collective: Collective | None = None


class HookPoint(NamedTuple):
    path: str
    value: int
    shape: tuple[int, ...]  # of a token's row


class ImageSpec(NamedTuple):
    """What a program takes of images."""

    tables: int = 0  # none for a model of text alone
    rope_axes: int = 0  # under M-RoPE
    has_spans: bool = False  # whether some layers attend both ways within an image


@dataclass(frozen=True)
class ProgramSpec:
    """The last call is the LM head. Its one output is the logits of `logit_rows`, or the task's equivalent."""

    inputs: tuple[tuple[Input, TensorSpec], ...]
    subgraphs: tuple[Subgraph, ...]
    calls: tuple[Call, ...]
    constants: Mapping[str, Tensor]
    num_logits: int
    fixed_weights: tuple[str, ...]  # those that an adapter cannot change
    layers: tuple[str, ...]  # the path of each layer's module
    kv_groups: tuple[MaskSpec, ...]  # see passes/kv_groups.py
    task: Task
    padded: bool  # whether it runs on a padded batch, and not on a flattened one
    bidirectional: bool
    pooling: Subgraph | None = None  # beside an LM head that gives logits, one that gives the hidden states
    pooling_inputs: tuple[int, ...] = ()
    ranks: int = 1
    shards: Mapping[str, Shard] = field(default_factory=dict)
    hook_points: tuple[HookPoint, ...] = ()  # numbered as their steering tables are

    @cached_property
    def splits_experts(self) -> bool:
        """Whether each rank has requests of its own, and some of the experts."""
        return any(call.collective and call.collective.kind == CollectiveKind.DISPATCH for call in self.calls)

    @cached_property
    def images(self) -> ImageSpec:
        fields = [source.field for source, _ in self.inputs if isinstance(source, MetadataInput)]
        tables = sum(isinstance(source, ImageTable) for source, _ in self.inputs)
        return ImageSpec(tables, sum(name.startswith("rope_shifts") for name in fields), "bidirectional_span" in fields)

    @property
    def is_tensor_parallel(self) -> bool:
        """Then the LM head gives only a rank's columns of the logits."""
        return self.ranks > 1 and not self.splits_experts

    @property
    def custom_ops(self) -> list[str]:
        """Only a process that has defined them can run the program."""
        return sorted({call.partition("(")[0] for subgraph in self.subgraphs for call in subgraph.custom_ops})

    @property
    def embeds(self) -> bool:
        return self.task != Task.GENERATE or self.pooling is not None

    @property
    def runs_as_one_chain(self) -> bool:
        """Whether a decode step needs no collective, and so can run in C++ from end to end."""
        return self.task == Task.GENERATE and self.ranks == 1 and all(call.collective is None for call in self.calls)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(source, StateCache) for source, _ in self.inputs)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """A model without attention has one paged group too. Its blocks are empty, and only tell prefixes apart."""
        return (*map(CacheSpec.of_attention, self.kv_groups), *[CacheSpec(CacheKind.RECURRENT)] * self.recurrent)

    @property
    def weights(self) -> dict[Weight, TensorSpec]:
        return {source: spec for source, spec in self.inputs if isinstance(source, Weight)}

    @property
    def head_site(self) -> AdapterIndex | None:
        """The adapted matmul that comes last."""
        sources = [self.inputs[number][0] for number in self.calls[-1].inputs if number < len(self.inputs)]
        return next((source for source in reversed(sources) if isinstance(source, AdapterIndex)), None)
