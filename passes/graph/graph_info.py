"""This module holds what the trace and the passes know of a graph as a whole."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from compile_engine.metadata.graph_inputs import CompileTarget, Shard, Task
from compile_engine.metadata.plan import MaskSpec


@dataclass
class GraphInfo:
    """A GraphInfo travels with a graph, from the trace through every pass.

    The trace sets the fields up to `span_modules`, and the passes fill in the rest.
    """

    target: CompileTarget
    task: Task
    fake_mode: Any
    # The dynamic sizes, by name. `editing.dynamic_size` adds more.
    sizes: dict[str, torch.SymInt]
    # Sympy conditions on those sizes, each with the source line that added it.
    assumptions: list[tuple[Any, str]]
    # The path of each layer's module.
    layers: list[str] = field(default_factory=list)
    # The class name of each module, by its path.
    module_classes: dict[str, str] = field(default_factory=dict)
    # Under M-RoPE, the position axis of each pair of features, by the index of the RoPE table.
    rope_axes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # The paths of the attention modules that are bidirectional within an image.
    span_modules: frozenset[str] = frozenset()

    # The values of the `Constant` inputs, which the trace or any pass may add.
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    # The names of the weights that an adapter cannot change, which the trace or any pass may add.
    fixed_weights: set[str] = field(default_factory=set)
    # The fake result of each distinct call that a pass has made. Most calls recur in every layer.
    fake_results: dict[Hashable, Any] = field(default_factory=dict)
    # A sentence for each search of the running user pass that has matched nothing.
    misses: list[str] = field(default_factory=list)

    # paged_attention sets the mask of each KV cache group, and whether any mask is bidirectional.
    kv_groups: list[MaskSpec] = field(default_factory=lambda: [MaskSpec()])
    bidirectional: bool = False

    # tensor_parallel sets the shards by weight name, and the number of logits over all ranks.
    shards: dict[str, Shard] = field(default_factory=dict)
    num_logits: int | None = None

    @property
    def padded(self) -> bool:
        """Returns True for a padded batch `[batch, width]`, and False for a flattened one `[tokens]`."""
        return "tokens" not in self.sizes

    def attach(self, graph: GraphModule) -> None:
        graph.meta[GraphInfo.__name__] = self


def info_of(graph: GraphModule) -> GraphInfo:
    return graph.meta[GraphInfo.__name__]
