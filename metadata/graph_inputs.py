"""These records say what a graph is for, and what its inputs stand for.

A graph holds no tensors. Each placeholder has one of these records in `meta["input"]`, and gets its tensor when the
model loads. So passes run before any weight is read, and one compiled subgraph serves every layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

import torch

from compile_engine.metadata.fields import field_named


class Task(StrEnum):
    GENERATE = "generate"  # a causal LM, which can embed too
    EMBED = "embed"  # an encoder, or a decoder without an LM head
    SCORE = "score"  # a cross-encoder


class Quantized(StrEnum):
    """This says how a matrix comes by the layout of ops/quantization/layout.py."""

    AS_STORED = "as stored"  # in whatever format the checkpoint has it
    INT4 = "int4"
    INT8 = "int8"


@dataclass(frozen=True)
class MetadataInput:
    """This input is one of the step's tensors, which fields.py declares."""

    field: str

    def __post_init__(self) -> None:
        field_named(self.field)  # raises for one that is not declared


@dataclass(frozen=True)
class LayerArgument:
    """This input is one of the tensors that a vision encoder passes to its layer."""

    index: int


@dataclass(frozen=True)
class HeadRows:
    """These are the rows [start, stop) of each head, in a matrix that makes keys and values from a latent."""

    count: int  # of the heads
    start: int
    stop: int
    of_keys: bool  # these multiply the query, transposed; those of the values multiply the attention's result
    takes_bias: bool  # False under sinks or soft-capping, where an adapter's bias cannot be moved out of the attention

    def of_head(self, head: int, height: int) -> slice:
        first_row = head * height // self.count
        return slice(first_row + self.start, first_row + self.stop)


@dataclass(frozen=True)
class Weight:
    """This input is a parameter or buffer of the model, or several matrices joined along their output features."""

    names: tuple[str, ...]
    transposed: bool = False  # stored as [in, out]
    packed: bool = False
    stacked: bool = False  # a vector in row 0, and below it each adapter slot's version
    int8: str = ""  # the "values" or the "scales" of a matrix that has one scale for each output channel
    quantized: Quantized | None = None
    heads: HeadRows | None = None  # only these rows, as a matrix for each head


@dataclass(frozen=True)
class Constant:
    """This input is a tensor that the model's code or a pass made. Its value is in `GraphInfo.constants`."""

    name: str
    per_rank: bool = False  # each rank takes its own row of the value


@dataclass(frozen=True)
class KVCache:
    """This input is blocks of the runner's KV memory. Each attention has two, for keys and for values."""

    index: int


@dataclass(frozen=True)
class StateCache:
    """This input is the state slots of one convolution or scan, or else their tapes. See ops/recurrent.py."""

    index: int
    is_tape: bool = False


@dataclass(frozen=True)
class RopeCacheInput:
    """This input is one RoPE module's cosines and sines, with the rows of all scalings stacked."""

    index: int


@dataclass(frozen=True)
class SteeringTable:
    """This input is a hook point's vector for each steering slot. That of slot 0 is zero."""

    index: int


@dataclass(frozen=True)
class ImageTable:
    """This input is the features of the step's image tokens, after a row of zeros. Tables past 0 are deepstack's."""

    index: int


@dataclass(frozen=True)
class AdapterArena:
    """On a GPU, this input is the matrices of all adapters that have a slot. See ops/lora.py."""


@dataclass(frozen=True)
class AdapterIndex:
    """This input says where each slot's changes to these weights are."""

    names: tuple[str, ...]
    kind: str  # "linear", "transposed" (stored as [in, out]), "embedding", "experts" or "transposed experts"
    heads: HeadRows | None = None  # then `names` has the one name once for each head
    by_token_id: bool = False  # an embedding that the token ids index as they are

    @property
    def of_experts(self) -> bool:
        """Tells whether the weight is a stack of experts. `names` then has its name once for each expert."""
        return self.kind.endswith("experts")


@dataclass(frozen=True)
class Shard:
    """This record gives each rank's shard of a tensor of the checkpoint. `GraphInfo.shards` has them by name."""

    dim: int
    runs: Sequence[Sequence[Sequence[int]]]  # for each rank, the starts and stops of its indices

    @classmethod
    def of(cls, dim: int, indices: torch.Tensor) -> "Shard":
        """Returns the shard in which each rank has its row of `indices`."""
        runs = []
        for row in indices:
            breaks = ((row.diff() != 1).nonzero()[:, 0] + 1).tolist()
            bounds = pairwise([0, *breaks, len(row)])
            runs.append([[int(row[first]), int(row[end - 1]) + 1] for first, end in bounds])
        return cls(dim, runs)

    @property
    def count(self) -> int:
        """Returns how many indices each rank has."""
        return sum(stop - start for start, stop in self.runs[0])

    def pieces(self, tensor: torch.Tensor, rank: int, dim: int | None = None) -> list[torch.Tensor]:
        dim = self.dim if dim is None else dim
        return [tensor.narrow(dim, start, stop - start) for start, stop in self.runs[rank]]

    def take(self, tensor: torch.Tensor, rank: int, dim: int | None = None) -> torch.Tensor:
        """Returns a rank's shard of the tensor, which is a view if the shard is in one piece."""
        pieces = self.pieces(tensor, rank, dim)
        if len(pieces) == 1:
            return pieces[0]
        return torch.cat(pieces, self.dim if dim is None else dim)

    def join(self, shards: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
        """Returns the tensor that these are the ranks' shards of."""
        joined = shards[0].new_zeros(tuple(shape))
        for rank, shard in enumerate(shards):
            destinations = self.pieces(joined, rank)
            pieces = shard.split([destination.shape[self.dim] for destination in destinations], self.dim)
            for destination, piece in zip(destinations, pieces, strict=True):
                destination.copy_(piece)
        return joined


Input = (
    MetadataInput
    | LayerArgument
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
    """A target is what a graph is being rewritten for. It is in `GraphInfo.target`."""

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
    tape_tokens: int = 0  # the most draft tokens that a recurrent layer can take back

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]
