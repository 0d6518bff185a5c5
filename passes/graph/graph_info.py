"""What the trace and the passes know of a graph as a whole."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from compile_engine.metadata.graph_inputs import CompileTarget, Shard, Task
from compile_engine.metadata.plan import MaskSpec


@dataclass
class GraphInfo:
    # From the trace.
    target: CompileTarget
    task: Task
    fake_mode: Any
    sizes: dict[str, torch.SymInt]  # the dynamic sizes by name; `editing.size` adds more
    assumptions: list[tuple[Any, str]]  # sympy conditions on those sizes, each with the source line that added it
    layers: list[str] = field(default_factory=list)  # the path of each layer's module
    module_classes: dict[str, str] = field(default_factory=dict)  # by path
    rope_axes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # under M-RoPE: each pair's, by RoPE table
    span_modules: frozenset[str] = frozenset()  # the attentions that see both ways within an image
    # From the trace and any pass.
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # the values of the `Constant` inputs
    fixed_weights: set[str] = field(default_factory=set)  # those that an adapter cannot change
    misses: list[str] = field(default_factory=list)  # what the running pass of the user's has looked for in vain
    # From paged_attention.
    kv_groups: list[MaskSpec] = field(default_factory=lambda: [MaskSpec()])
    bidirectional: bool = False
    # From tensor_parallel.
    shards: dict[str, Shard] = field(default_factory=dict)  # by the weight's name
    num_logits: int | None = None  # of all ranks together

    @property
    def padded(self) -> bool:
        """Whether the graph runs on a padded batch `[batch, width]`, and not on a flattened one `[tokens]`."""
        return "tokens" not in self.sizes

    def attach(self, graph: GraphModule) -> None:
        graph.meta[GraphInfo.__name__] = self


def info_of(graph: GraphModule) -> GraphInfo:
    return graph.meta[GraphInfo.__name__]
