"""What a graph's inputs stand for.

A graph holds no tensors. Each placeholder has one of these records in `meta["input"]`, and the program binds it when
it loads. So passes run before any weight is read, and one compiled block serves every layer.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Step:
    """A tensor of the step's metadata."""

    field: str


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer of the model, or several matrices joined along their output features."""

    names: tuple[str, ...]
    transposed: bool = False  # stored as [in, out]
    packed: bool = False
    stacked: bool = False  # a vector in row 0, and below it each adapter slot's version


@dataclass(frozen=True)
class Constant:
    """A tensor that the model's code or a pass made. Its value is in the graph's `meta["constants"]`."""

    name: str


@dataclass(frozen=True)
class KVCache:
    """Blocks of the runner's KV memory. Each attention has two, for keys and for values."""

    index: int


@dataclass(frozen=True)
class RotaryTable:
    index: int


@dataclass(frozen=True)
class AdapterArena:
    """The matrices of all adapters that have a slot. See ops/lora.py."""


@dataclass(frozen=True)
class AdapterIndex:
    """Where in the arena each slot's changes to these weights are."""

    names: tuple[str, ...]
    kind: str  # "linear", "transposed" (stored as [in, out]) or "embedding"


Input = Step | Weight | Constant | KVCache | RotaryTable | AdapterArena | AdapterIndex


@dataclass(frozen=True)
class Target:
    """What a graph is being rewritten for. It is in the graph's `meta["target"]`."""

    device: str
    compute_dtype: torch.dtype
    weight_dtype: torch.dtype
    kv_dtype: torch.dtype
    triton: bool = False  # whether the ops run on their Triton kernels, and linear layers on torch's
