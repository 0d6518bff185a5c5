"""A whole model as calls of blocks, and its form in the cache."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from safetensors.torch import load, save_file
from torch import Tensor

from compile_engine.compiling.block import Block, TensorSpec
from compile_engine.passes.inputs import Input


@dataclass(frozen=True)
class Call:
    """Values are numbered across the layout: its inputs, then the outputs of each call."""

    block: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    layer: int | None


@dataclass(frozen=True)
class Layout:
    """The last call is the head. It has one output, the logits of `logit_rows`."""

    inputs: tuple[tuple[Input, TensorSpec], ...]
    blocks: tuple[Block, ...]
    calls: tuple[Call, ...]
    constants: Mapping[str, Tensor]
    num_logits: int
    fixed_weights: tuple[str, ...]  # those that an adapter cannot change
    layers: tuple[str, ...]  # the path of each layer's module

    def save(self, folder: Path) -> None:
        record = {
            "inputs": [[type(source).__name__, asdict(source), asdict(spec)] for source, spec in self.inputs],
            "blocks": [asdict(block) for block in self.blocks],
            "calls": [asdict(call) for call in self.calls],
            "num_logits": self.num_logits,
            "fixed_weights": self.fixed_weights,
            "layers": self.layers,
        }
        (folder / "layout.json").write_text(json.dumps(record))
        constants = {name: each.contiguous().clone() for name, each in self.constants.items()}
        save_file(constants, folder / "constants.safetensors")

    @classmethod
    def read(cls, folder: Path) -> "Layout":
        # JSON has no tuples. Only the ops of a block are meant to be lists.
        record = json.loads((folder / "layout.json").read_text(), object_hook=_with_tuples)
        kinds = {kind.__name__: kind for kind in get_args(Input)}
        return cls(
            inputs=tuple((kinds[kind](**source), TensorSpec(**spec)) for kind, source, spec in record["inputs"]),
            blocks=tuple(
                Block(**each | {"inputs": tuple(TensorSpec(**spec) for spec in each["inputs"])})
                for each in record["blocks"]
            ),
            calls=tuple(Call(**each) for each in record["calls"]),
            constants=load((folder / "constants.safetensors").read_bytes()),
            num_logits=record["num_logits"],
            fixed_weights=record["fixed_weights"],
            layers=record["layers"],
        )


def _with_tuples(record: dict[str, object]) -> dict[str, object]:
    fields = ("inputs", "outputs", "names", "origins", "shape", "fixed_weights", "layers")
    return {key: tuple(each) if key in fields and isinstance(each, list) else each for key, each in record.items()}
