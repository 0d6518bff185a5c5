"""An adapter's weights in the form in which a slot of the LoRA pool takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

ALIGNMENT = 16  # numbers; also what keeps every offset above 0
USUAL_RANK = 16  # what a GPU prepares for, if no adapter is given at load


class LoRAShard(NamedTuple):
    """One rank's shard."""

    matrices: tuple[Tensor, ...]  # flat, one for each dtype
    # [parts of all sites + 1, fields of Entry], with offsets into `matrices` laid end to end. The last part is the LM
    # head's rows for added tokens, as if they were its first.
    entries: Tensor
    vectors: Mapping[str, Tensor]
    down_shapes: Mapping[int, tuple[int, ...]] = {}  # by the row of `entries`

    @property
    def numel(self) -> int:
        return sum(map(len, self.matrices))


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    key: bytes  # a hash of all the rest
    shards: tuple[LoRAShard, ...]  # a worker is given only its own
    rank: int  # the largest
    vocab_size: int = 0  # if it is not the model's

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for shard in self.shards for tensor in (*shard.matrices, *shard.vectors.values()))

    def of_rank(self, rank: int) -> "PackedAdapter":
        return PackedAdapter(self.key, self.shards[rank : rank + 1], self.rank, self.vocab_size)
