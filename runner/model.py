"""A compiled model is one rank's named programs, over one weight store."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.metadata.builder import MetadataBuilder
from compile_engine.metadata.graph_inputs import ImageTable, KVCache, RopeCacheInput, StateCache, SteeringTable
from compile_engine.metadata.model_spec import ModelSpec, ProgramName, Subgraph
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.memory import zeros_on
from compile_engine.runner.program import CompiledProgram, SubgraphFunction, eager
from compile_engine.runner.weight_store import WeightStore

# torch.compile would compile again for a size of 1.
_LEAST_ROWS = 2


class Caches(NamedTuple):
    """These tensors hold what sequences keep from step to step."""

    kv: list[Tensor]
    states: list[Tensor]
    steering_tables: list[Tensor]  # one for each hook point


class CompiledModel:
    def __init__(
        self,
        spec: ModelSpec,
        functions: Sequence[SubgraphFunction],
        device: torch.device,
        *,
        communicator: Communicator,
        micro_batches: int = 1,
        has_fixed_shapes: bool = False,
    ) -> None:
        """Takes a function for each of `spec.subgraphs`. The caller then binds the weights."""
        self.spec = spec
        self.device = device
        self.communicator = communicator
        self.micro_batches = micro_batches
        self.has_fixed_shapes = has_fixed_shapes
        self.runs_in_parts = micro_batches > 1 or any(call.collective for call in spec.calls)
        # A long prompt's logprobs need rows x vocabulary logits, so the LM head and the sampler take them in slices.
        # On a GPU, one slice holds a full batch, which so reads the head once.
        logits_at_once = 1 << 24 if device.type == "cpu" else 1 << 26
        self.head_rows = max(logits_at_once // spec.num_logits, 1)
        self.builder = MetadataBuilder(device, len(spec.kv_groups), spec.step_fields)
        self.weights = WeightStore(spec.inputs)
        self.added_tokens_index: Tensor | None = None  # the LoRA pool's; see `ForwardOutput.added_logits`
        self.programs: dict[ProgramName, CompiledProgram] = {}
        self.backbone_and_head: CompiledProgram | None = None
        self.use(functions)
        self._image_table_rows = 0
        self.image_tables(_LEAST_ROWS)

    def use(self, functions: Sequence[SubgraphFunction]) -> None:
        """Makes the programs from these functions, one for each of `spec.subgraphs`."""
        self.functions = functions
        all_functions = [*functions, *(_eager_when_used(graph, self.device) for graph in self.spec.eager_subgraphs)]
        for name, program in self.spec.programs.items():
            self.programs[name] = CompiledProgram(program, all_functions, self.weights)
        head = self.spec.programs.get(ProgramName.LM_HEAD)
        # Several ranks must gather the head's columns, and fixed shapes must pad its rows.
        head_stands_apart = self.spec.ranks > 1 or self.runs_in_parts or self.has_fixed_shapes
        if head and "logit_rows" in head.inputs and not head_stands_apart:
            both = self.spec.programs[ProgramName.BACKBONE].followed_by(head)
            self.backbone_and_head = CompiledProgram(both, all_functions, self.weights)

    @property
    def seconds(self) -> float:
        """Returns the time that has been spent in the programs."""
        return sum(program.seconds for program in (*self.programs.values(), self.backbone_and_head) if program)

    def entries(self, kind: type[KVCache | StateCache]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Returns the shape and dtype of one block of each KV cache, or of one slot of each state cache."""
        return [(tuple(map(int, spec.shape[1:])), spec.torch_dtype) for spec in self.weights.specs(kind).values()]

    def bind_new_caches(self, num_blocks: int, num_state_slots: int = 0, num_steering_slots: int = 1) -> Caches:
        """Replaces the caches with empty ones. No block or slot that a scheduler has handed out is valid after that."""
        return Caches(
            states=self._bind_zeros(StateCache, max(num_state_slots, _LEAST_ROWS), huge_pages=True),
            kv=self._bind_zeros(KVCache, num_blocks),
            steering_tables=self._bind_zeros(SteeringTable, num_steering_slots + 1),
        )

    def bind_rope_tables(self, tables: Sequence[Tensor]) -> None:
        """Binds those of the RoPE modules' tables that the model reads."""
        by_source = {RopeCacheInput(index): table for index, table in enumerate(tables)}
        self.weights.bind({source: table for source, table in by_source.items() if source in self.weights})

    def image_tables(self, rows: int) -> list[Tensor]:
        """Returns the image tables, with at least so many rows. They grow with the first images, and not before."""
        if rows > self._image_table_rows:
            power_of_two = 2 ** (rows - 1).bit_length()
            self._bind_zeros(ImageTable, power_of_two)
            self._image_table_rows = power_of_two
        return [self.weights[ImageTable(index)] for index in range(self.spec.images.tables)]

    def _bind_zeros(
        self, kind: type[KVCache | StateCache | SteeringTable | ImageTable], rows: int, huge_pages: bool = False
    ) -> list[Tensor]:
        tensors = {}
        for source, spec in self.weights.specs(kind).items():
            shape = (rows, *map(int, spec.shape[1:]))
            tensors[source] = zeros_on(self.device, shape, spec.torch_dtype, huge_pages)
        self.weights.bind(tensors)
        return list(tensors.values())


def _eager_when_used(subgraph: Subgraph, device: torch.device) -> SubgraphFunction:
    build = functools.cache(functools.partial(eager, subgraph, str(device)))
    return lambda inputs: build()(inputs)
