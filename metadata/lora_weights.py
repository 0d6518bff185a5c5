"""An adapter's weights in the form in which a slot of the LoRA pool takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

ALIGNMENT = 16  # numbers; also what keeps every offset above 0


class LoRAShard(NamedTuple):
    """One rank's shard."""

    matrices: Tensor  # flat
    entries: Tensor  # [parts of all sites, fields of Entry], with offsets into `matrices`
    vectors: Mapping[str, Tensor]
    down_shapes: Mapping[int, tuple[int, ...]] = {}  # by the row of `entries`


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    key: bytes  # a hash of all the rest
    shards: tuple[LoRAShard, ...]  # a worker is given only its own
    rank: int  # the largest

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for shard in self.shards for tensor in (shard.matrices, *shard.vectors.values()))

    def of_rank(self, rank: int) -> "PackedAdapter":
        return PackedAdapter(self.key, self.shards[rank : rank + 1], self.rank)
