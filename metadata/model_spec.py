"""A model's spec is its programs, as calls of subgraphs. It holds no weights, so the compile cache can store it."""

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
from compile_engine.metadata.fields import field_named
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
    """This describes a contiguous tensor. A string names a dynamic size."""

    dtype: str
    shape: tuple[int | str, ...]

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


@dataclass(frozen=True)
class Subgraph:
    """A subgraph's values are numbered: its inputs, then each op's result. Names, origins and title are for people."""

    inputs: tuple[TensorSpec, ...]
    ops: Sequence[Any]  # [target, args, kwargs]
    outputs: tuple[int, ...]
    names: tuple[str, ...]  # for each value
    origins: tuple[str, ...]  # for each value: its module and its line of transformers
    title: str = ""
    custom_ops: tuple[str, ...] = ()  # the schema and the result of each call of a user's own op

    @cached_property
    def identity(self) -> str:
        """Returns a text that is equal for subgraphs that compute the same."""
        input_types = [(spec.dtype, spec.shape) for spec in self.inputs]
        return json.dumps([input_types, self.ops, self.outputs, self.custom_ops])

    def to_graph(self, device: str) -> GraphModule:
        graph = Graph()
        nodes = [graph.placeholder(name) for name in self.names[: len(self.inputs)]]
        for op, name in zip(self.ops, self.names[len(self.inputs) :], strict=True):
            nodes.append(graph.create_node("call_function", *decode_op(op, nodes, device), name))
        graph.output(tuple(nodes[number] for number in self.outputs))
        return GraphModule(torch.nn.Module(), graph)


def layer_numbers(numbers: Sequence[int]) -> str:
    """Names the layers in a few words, such as "layers 0 to 29"."""
    first = numbers[0]
    last = numbers[-1]
    if len(numbers) == 1:
        return f"layer {first}"
    if list(numbers) == list(range(first, last + 1)):
        return f"layers {first} to {last}"
    shown = numbers if len(numbers) < 6 else [*numbers[:3], "...", last]
    return "layers " + ", ".join(map(str, shown))


def decode_op(op: Any, nodes: Sequence[Node], device: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Returns the function, the arguments and the keyword arguments of one of a subgraph's ops."""
    target, args, kwargs = op
    root, *path = target.split(".")
    keywords = {key: _decode(argument, nodes, device) for key, argument in kwargs.items()}
    function = reduce(getattr, path, {"operator": operator, "torch": torch}[root])
    return function, tuple(_decode(args, nodes, device)), keywords


def _decode(argument: Any, nodes: Sequence[Node], device: str) -> Any:
    if isinstance(argument, list):
        return [_decode(item, nodes, device) for item in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return nodes[argument["value"]]
    if "torch" in argument:
        return getattr(torch, argument["torch"])
    return torch.device(device)


class CollectiveKind(StrEnum):
    ALL_REDUCE = "all_reduce"
    DISPATCH = "expert_dispatch"
    COMBINE = "expert_combine"


class Collective(NamedTuple):
    """A collective follows a call, and replaces some of its outputs."""

    kind: CollectiveKind
    values: tuple[int, ...]  # for a dispatch, the experts' ids come first
    experts_per_rank: int = 0


@dataclass(frozen=True)
class Call:
    """A call runs one subgraph. Values are numbered across the model: its inputs, then the outputs of each call."""

    subgraph: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    layer: int | None
    collective: Collective | None = None


class Port(NamedTuple):
    """A port is an input or an output of a program."""

    value: int
    tensor: TensorSpec


class ProgramName(StrEnum):
    BACKBONE = "backbone"  # from the step's tokens through the last layer
    LM_HEAD = "lm_head"  # from the backbone's outputs to the logits of `logit_rows`
    POOLER = "pooler"  # from the backbone's outputs to those rows' hidden states, or a cross-encoder's scores


HEAD_OUTPUT = "result"  # the name of the one output of the LM head, and of the pooler


@dataclass(frozen=True)
class ProgramSpec:
    """A program is a list of calls. It reads its ports from the caller, and all else from the model's weight store.

    An input has the name of a step field, or of another program's output.
    """

    calls: tuple[Call, ...]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]

    def followed_by(self, second: "ProgramSpec") -> "ProgramSpec":
        """Returns the program that runs this one, and then `second` on its outputs."""
        other_inputs = {name: port for name, port in second.inputs.items() if name not in self.outputs}
        inputs = {**self.inputs, **other_inputs}
        return ProgramSpec(calls=self.calls + second.calls, inputs=inputs, outputs=second.outputs)


class HookPoint(NamedTuple):
    path: str
    output: str  # of the backbone
    shape: tuple[int, ...]  # of a token's row


class ImageSpec(NamedTuple):
    """This says what a model takes of images."""

    tables: int = 0  # none for a model of text alone
    rope_axes: int = 0  # under M-RoPE
    has_spans: bool = False  # whether some layers attend both ways within an image


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model is some named programs, which share its inputs and its subgraphs."""

    inputs: tuple[tuple[Input, TensorSpec], ...]
    programs: Mapping[ProgramName, ProgramSpec]
    subgraphs: tuple[Subgraph, ...]
    eager_subgraphs: tuple[Subgraph, ...] = ()  # a few ops each, not worth compiling; numbered after `subgraphs`
    constants: Mapping[str, Tensor]
    num_logits: int
    fixed_weights: tuple[str, ...]  # those that an adapter cannot change
    layers: tuple[str, ...]  # the path of each layer's module
    kv_groups: tuple[MaskSpec, ...]  # see passes/kv_groups.py
    task: Task
    padded: bool  # whether it runs on a padded batch, and not on a flattened one
    bidirectional: bool
    ranks: int = 1
    shards: Mapping[str, Shard] = field(default_factory=dict)
    hook_points: tuple[HookPoint, ...] = ()  # numbered as their steering tables are

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """Returns the calls of `subgraphs`: the backbone's, and last that of the task's head."""
        head = ProgramName.LM_HEAD if self.task == Task.GENERATE else ProgramName.POOLER
        return self.programs[ProgramName.BACKBONE].calls + self.programs[head].calls

    @cached_property
    def step_fields(self) -> tuple[str, ...]:
        """Returns the names of the step's tensors that any program reads."""
        return tuple(source.field for source, _ in self.inputs if isinstance(source, MetadataInput))

    @cached_property
    def splits_experts(self) -> bool:
        """Tells whether each rank has requests of its own, and some of the experts."""
        return any(call.collective and call.collective.kind == CollectiveKind.DISPATCH for call in self.calls)

    @cached_property
    def is_tensor_parallel(self) -> bool:
        """Tells whether the ranks share each step. The LM head then gives only a rank's columns of the logits."""
        return self.ranks > 1 and not self.splits_experts

    @cached_property
    def images(self) -> ImageSpec:
        return ImageSpec(
            tables=sum(isinstance(source, ImageTable) for source, _ in self.inputs),
            rope_axes=sum(field_named(name).name == "rope_shifts" for name in self.step_fields),
            has_spans="bidirectional_span" in self.step_fields,
        )

    @property
    def custom_ops(self) -> list[str]:
        """Returns the names of the user's own ops. Only a process that has defined them can run the model."""
        return sorted({call.partition("(")[0] for subgraph in self.subgraphs for call in subgraph.custom_ops})

    @property
    def embeds(self) -> bool:
        return ProgramName.POOLER in self.programs

    @property
    def runs_as_one_chain(self) -> bool:
        """Tells whether the batch is flat and needs no collective, so that C++ can run all the layers in one call."""
        return not self.padded and self.ranks == 1 and all(call.collective is None for call in self.calls)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(source, StateCache) for source, _ in self.inputs)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Returns the cache groups.

        A model without attention has one paged group too. Its blocks are empty, and only tell prefixes apart.
        """
        specs = [CacheSpec.of_attention(mask) for mask in self.kv_groups]
        if self.recurrent:
            specs.append(CacheSpec(CacheKind.RECURRENT))
        return tuple(specs)

    @property
    def weights(self) -> dict[Weight, TensorSpec]:
        return {source: spec for source, spec in self.inputs if isinstance(source, Weight)}

    @property
    def head_site(self) -> AdapterIndex | None:
        """Returns the head's last adapted matmul."""
        sources = [self.inputs[number][0] for number in self.calls[-1].inputs if number < len(self.inputs)]
        return next((source for source in reversed(sources) if isinstance(source, AdapterIndex)), None)
