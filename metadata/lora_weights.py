"""These records hold an adapter's weights, in the form in which a slot of the LoRA pool takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # numbers; also what keeps every offset above 0
USUAL_RANK = 16  # what a GPU prepares for, if no adapter is given at load


class LoRAShard(NamedTuple):
    """A shard is one rank's part of an adapter."""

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
    """A delta changes one parameter of the vision encoder or the projector. Its parts apply in this order."""

    name: str
    whole: Tensor | None = None  # a replacement
    down: Tensor | None = None  # `up @ down` is added, in the parameter's shape
    up: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA's, for each output
    factor: Tensor | None = None  # IA3's, which broadcasts
    mix_weight: float = 1.0  # multiplies `up`, which a mix so shares with its part

    def applied(self, weight: Tensor | None) -> Tensor:
        """Returns the changed parameter, in float32. `weight` is None for a bias that the model lacks."""
        changed = weight if self.whole is None else self.whole
        if changed is not None:
            changed = changed.to("cpu" if weight is None else weight.device, torch.float32)
        if self.down is not None and self.up is not None:
            device = self.up.device if changed is None else changed.device
            product = self.mix_weight * self.up.to(device, torch.float32) @ self.down.to(device, torch.float32)
            changed = product.flatten() if changed is None else changed + product.view_as(changed)
        assert changed is not None
        if self.magnitude is not None:
            scale = self.magnitude.to(changed).flatten() / changed.flatten(1).norm(dim=1)
            changed = changed * scale.view(-1, *[1] * (changed.dim() - 1))
        if self.factor is not None:
            changed = changed * self.factor.to(changed)
        return changed


class TowerChanges(NamedTuple):
    """This is what an adapter does to images. It stays in the engine's process."""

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
        tensors = (tensor for shard in self.shards for tensor in (*shard.matrices, *shard.vectors.values()))
        return sum(tensor.nbytes for tensor in tensors) + self.tower.nbytes

    def of_rank(self, rank: int) -> "PackedAdapter":
        """Returns what the worker of this rank needs: its own shard, and no changes to the vision encoder."""
        shards = self.shards[rank : rank + 1]
        return PackedAdapter(key=self.key, shards=shards, rank=self.rank, vocab_size=self.vocab_size)
