"""What a graph is for, and what its inputs stand for.

A graph holds no tensors. Each placeholder has one of these records in `meta["input"]`, and the program binds it when
it loads. So passes run before any weight is read, and one compiled subgraph serves every layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

import torch


class Task(StrEnum):
    GENERATE = "generate"  # a causal LM, which can embed too
    EMBED = "embed"  # an encoder, or a decoder without an LM head
    SCORE = "score"  # a cross-encoder


class Quantized(StrEnum):
    """How a matrix comes by the layout of ops/quantization/layout.py."""

    AS_STORED = "as stored"  # in whatever format the checkpoint has it
    INT4 = "int4"
    INT8 = "int8"


@dataclass(frozen=True)
class MetadataInput:
    """A tensor of the step's metadata."""

    field: str


@dataclass(frozen=True)
class HeadRows:
    """The rows [start, stop) of each head, in a matrix that makes keys and values from a latent."""

    count: int  # of the heads
    start: int
    stop: int
    of_keys: bool  # these multiply the query, transposed; those of the values multiply the attention's result
    takes_bias: bool  # False under sinks or soft-capping, where an adapter's bias cannot be moved out of the attention

    def of_head(self, head: int, height: int) -> slice:
        return slice(head * height // self.count + self.start, head * height // self.count + self.stop)


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer of the model, or several matrices joined along their output features."""

    names: tuple[str, ...]
    transposed: bool = False  # stored as [in, out]
    packed: bool = False
    stacked: bool = False  # a vector in row 0, and below it each adapter slot's version
    int8: str = ""  # the "values" or the "scales" of a matrix that has one scale for each output channel
    quantized: Quantized | None = None
    heads: HeadRows | None = None  # only these, as a matrix for each head


@dataclass(frozen=True)
class Constant:
    """A tensor that the model's code or a pass made. Its value is in `GraphInfo.constants`."""

    name: str
    per_rank: bool = False  # each rank takes its own row of the value


@dataclass(frozen=True)
class KVCache:
    """Blocks of the runner's KV memory. Each attention has two, for keys and for values."""

    index: int


@dataclass(frozen=True)
class StateCache:
    """The state slots of one convolution or scan."""

    index: int


@dataclass(frozen=True)
class RopeCacheInput:
    index: int


@dataclass(frozen=True)
class SteeringTable:
    """A hook point's vector for each steering slot. That of slot 0 is zero."""

    index: int


@dataclass(frozen=True)
class ImageTable:
    """The features of the step's image tokens, after a row of zeros. Those past table 0 are deepstack's."""

    index: int


@dataclass(frozen=True)
class AdapterArena:
    """On a GPU, the matrices of all adapters that have a slot. See ops/lora.py."""


@dataclass(frozen=True)
class AdapterIndex:
    """Where each slot's changes to these weights are."""

    names: tuple[str, ...]
    kind: str  # "linear", "transposed" (stored as [in, out]), "embedding", "experts" or "transposed experts"
    heads: HeadRows | None = None  # then `names` has the one name once for each head
    by_token_id: bool = False  # an embedding that the token ids index as they are

    @property
    def of_experts(self) -> bool:
        """Then `names` has the one name once for each expert."""
        return self.kind.endswith("experts")


@dataclass(frozen=True)
class Shard:
    """Each rank's shard of a tensor of the checkpoint. `GraphInfo.shards` has them by name."""

    dim: int
    runs: Sequence[Sequence[Sequence[int]]]  # for each rank, the starts and stops of its indices

    @classmethod
    def of(cls, dim: int, indices: torch.Tensor) -> "Shard":
        breaks = [[0, *((row.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(row)] for row in indices]
        rows = zip(indices, breaks, strict=True)
        return cls(dim, [[[int(row[a]), int(row[b - 1]) + 1] for a, b in pairwise(cuts)] for row, cuts in rows])

    @property
    def count(self) -> int:
        return sum(stop - start for start, stop in self.runs[0])

    def pieces(self, whole: torch.Tensor, rank: int, dim: int | None = None) -> list[torch.Tensor]:
        return [whole.narrow(self.dim if dim is None else dim, a, b - a) for a, b in self.runs[rank]]

    def take(self, whole: torch.Tensor, rank: int, dim: int | None = None) -> torch.Tensor:
        """A view, if the shard is in one piece."""
        first, *others = self.pieces(whole, rank, dim)
        return torch.cat([first, *others], self.dim if dim is None else dim) if others else first

    def join(self, shards: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
        whole = shards[0].new_zeros(tuple(shape))
        for rank, shard in enumerate(shards):
            pieces = self.pieces(whole, rank)
            for to, piece in zip(pieces, shard.split([view.shape[self.dim] for view in pieces], self.dim), strict=True):
                to.copy_(piece)
        return whole


Input = (
    MetadataInput
    | Weight
    | Constant
    | KVCache
    | StateCache
    | RopeCacheInput
    | SteeringTable
    | ImageTable
    | AdapterArena
    | AdapterIndex
)


@dataclass(frozen=True)
class CompileTarget:
    """What a graph is being rewritten for. It is in `GraphInfo.target`."""

    device: str
    compute_dtype: torch.dtype
    weight_dtype: torch.dtype
    kv_dtype: torch.dtype
    triton: bool = False  # whether the ops run on their Triton kernels, and linear layers on torch's
    ranks: int = 1
    int8: bool = False  # weight-only, with one scale for each output channel
    bf16_matmuls: bool = False  # whether matmul inputs are cast to bfloat16
    quantized: Quantized | None = None
    int8_matmuls: bool = False  # whether quantized matrices multiply int8 activations
    splits_experts: bool = False  # the ranks do that, with data-parallel attention, in place of tensor parallelism

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]
