"""An adapter's weights in the form in which a slot of the LoRA pool takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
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


class TowerDelta(NamedTuple):
    """A change to one parameter of the vision encoder or the projector. Its parts apply in this order."""

    name: str
    whole: Tensor | None = None  # a replacement
    down: Tensor | None = None  # `up @ down` is added, in the parameter's shape
    up: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA's, for each output
    factor: Tensor | None = None  # IA3's, which broadcasts
    mix_weight: float = 1.0  # multiplies `up`, which a mix so shares with its part

    def applied(self, weight: Tensor | None) -> Tensor:
        """In float32. Only a bias may be missing."""
        whole = weight if self.whole is None else self.whole
        new = None if whole is None else whole.to("cpu" if weight is None else weight.device, torch.float32)
        if self.down is not None and self.up is not None:
            device = self.up.device if new is None else new.device
            product = self.mix_weight * self.up.to(device, torch.float32) @ self.down.to(device, torch.float32)
            new = product.flatten() if new is None else new + product.view_as(new)
        assert new is not None
        if self.magnitude is not None:
            scale = self.magnitude.to(new).flatten() / new.flatten(1).norm(dim=1)
            new = new * scale.view(-1, *[1] * (new.dim() - 1))
        return new if self.factor is None else new * self.factor.to(new)


class TowerChanges(NamedTuple):
    """What an adapter does to images. It stays in the engine's process."""

    key: bytes = b""
    deltas: Sequence[TowerDelta] = ()
    problem: str = ""  # why it cannot take images. It still serves text

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for delta in self.deltas for part in delta if isinstance(part, Tensor))


NO_TOWER_CHANGES = TowerChanges()


@dataclass(frozen=True, eq=False)
class PackedAdapter:
    key: bytes  # a hash of all the rest
    shards: tuple[LoRAShard, ...]  # a worker is given only its own
    rank: int  # the largest
    vocab_size: int = 0  # if it is not the model's
    tower: TowerChanges = NO_TOWER_CHANGES

    @property
    def nbytes(self) -> int:
        own = (tensor.nbytes for shard in self.shards for tensor in (*shard.matrices, *shard.vectors.values()))
        return sum(own) + self.tower.nbytes

    def of_rank(self, rank: int) -> "PackedAdapter":
        return PackedAdapter(self.key, self.shards[rank : rank + 1], self.rank, self.vocab_size)
