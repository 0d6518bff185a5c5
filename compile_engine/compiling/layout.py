"""A whole model as calls of blocks, and its form in the cache."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from safetensors.torch import load, save_file
from torch import Tensor

from compile_engine.compiling.block import Block, TensorSpec
from compile_engine.metadata.plan import Visibility
from compile_engine.passes.inputs import Input, Shard, Weight


@dataclass(frozen=True)
class Call:
    """Values are numbered across the layout: its inputs, then the outputs of each call."""

    block: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    layer: int | None
    summed: int | None = None  # the output that is then summed over the ranks


@dataclass(frozen=True)
class Layout:
    """The last call is the head. It has one output: the logits of `logit_rows`, or what the task has in their place."""

    inputs: tuple[tuple[Input, TensorSpec], ...]
    blocks: tuple[Block, ...]
    calls: tuple[Call, ...]
    constants: Mapping[str, Tensor]
    num_logits: int
    fixed_weights: tuple[str, ...]  # those that an adapter cannot change
    layers: tuple[str, ...]  # the path of each layer's module
    kv_groups: tuple[Visibility, ...]  # see passes/kv_groups.py
    task: str  # see models/tasks.py
    padded: bool  # whether it runs on a padded batch, and not on a flat row
    bidirectional: bool
    pooling: Block | None = None  # beside a head that gives logits, one that gives the hidden states
    pooling_inputs: tuple[int, ...] = ()
    ranks: int = 1  # with several, the head gives only this rank's columns of the logits
    shards: Mapping[str, Shard] = field(default_factory=dict)

    @property
    def embeds(self) -> bool:
        return self.task != "generate" or self.pooling is not None

    @property
    def weights(self) -> dict[Weight, TensorSpec]:
        return {source: spec for source, spec in self.inputs if isinstance(source, Weight)}

    def save(self, folder: Path) -> None:
        record = asdict(replace(self, constants={}))
        record["inputs"] = [[type(source).__name__, asdict(source), asdict(spec)] for source, spec in self.inputs]
        (folder / "layout.json").write_text(json.dumps(record))
        constants = {name: each.contiguous().clone() for name, each in self.constants.items()}
        save_file(constants, folder / "constants.safetensors")

    @classmethod
    def read(cls, folder: Path) -> "Layout":
        # JSON has no tuples. Only the ops of a block are meant to be lists.
        record = json.loads((folder / "layout.json").read_text(), object_hook=_with_tuples)
        kinds = {kind.__name__: kind for kind in get_args(Input)}
        rebuilt = {
            "inputs": tuple((kinds[kind](**source), TensorSpec(**spec)) for kind, source, spec in record["inputs"]),
            "blocks": tuple(map(_block, record["blocks"])),
            "calls": tuple(Call(**each) for each in record["calls"]),
            "constants": load((folder / "constants.safetensors").read_bytes()),
            "kv_groups": tuple(Visibility(*each) for each in record["kv_groups"]),
            "shards": {name: Shard(**each) for name, each in record["shards"].items()},
            "pooling": record["pooling"] and _block(record["pooling"]),
        }
        return cls(**record | rebuilt)


def _block(record: dict[str, Any]) -> Block:
    return replace(Block(**record), inputs=tuple(TensorSpec(**spec) for spec in record["inputs"]))


def _with_tuples(record: dict[str, object]) -> dict[str, object]:
    fields = ("inputs", "outputs", "names", "origins", "shape", "fixed_weights", "layers", "pooling_inputs")
    return {key: tuple(each) if key in fields and isinstance(each, list) else each for key, each in record.items()}
