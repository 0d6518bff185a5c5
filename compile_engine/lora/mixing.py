"""A weighted mix of plain LoRA adapters is one more adapter: their matrices side by side, with the weights in B."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from compile_engine.lora.deltas import LoRADelta
from compile_engine.lora.packing import largest_rank, lay_out
from compile_engine.lora.targets import LoRATargets, Part
from compile_engine.lora.tower import mixed_tower
from compile_engine.metadata.lora_weights import LoRAShard, PackedAdapter, TowerChanges
from compile_engine.ops.lora import Entry, bits_float

Weighted = Sequence[tuple[PackedAdapter, float]]


def why_not_additive(adapter: PackedAdapter) -> str | None:
    entries = adapter.shards[0].entries
    if adapter.vocab_size:
        return "has a vocabulary of its own"
    if entries[:, Entry._fields.index("scale")].any():
        return "is a DoRA or IA3 adapter, whose scales do not add"
    if entries[:, Entry._fields.index("whole")].any() or adapter.shards[0].vectors:
        return "replaces weights of the model, and replacements do not add"
    return None


class Mix:
    """The recipe of a mix. It only refers to its parts, and takes memory of its own once it is packed."""

    def __init__(self, weighted: Weighted, base: LoRATargets) -> None:
        self._weighted = sorted(weighted, key=lambda pair: (pair[0].key, pair[1]))
        self._base = base
        # Equal for equal mixes, whatever their names and order.
        self.key = hashlib.sha256(repr([(adapter.key, weight) for adapter, weight in self._weighted]).encode()).digest()
        self.rank = sum(adapter.rank for adapter, _ in weighted)

    def tower(self) -> TowerChanges:
        return mixed_tower([(adapter.tower, weight) for adapter, weight in self._weighted])

    @torch.no_grad()
    def pack(self) -> PackedAdapter:
        """Returns the language model's weights."""
        base = self._base
        parts = [part for of_matrix in (*base.parts.values(), *base.expert_parts.values()) for part in of_matrix]
        shards = []
        for rank in range(base.ranks):
            of_rank = [(adapter.shards[rank], weight) for adapter, weight in self._weighted]
            shards.append(lay_out(_mixed(of_rank, parts), base.num_parts))
        return PackedAdapter(self.key, tuple(shards), largest_rank(shards))


def _mixed(weighted: Sequence[tuple[LoRAShard, float]], parts: Sequence[Part]) -> list[tuple[Part, LoRADelta]]:
    tables = [[Entry(*row) for row in shard.entries.tolist()] for shard, _ in weighted]
    joined: dict[tuple[int, ...], Tensor] = {}  # by where the pieces lie: parts that shared a `down` still do
    deltas = []
    for part in parts:
        used = [(*pair, table[part.row]) for pair, table in zip(weighted, tables, strict=True) if table[part.row].rank]
        if not used:
            continue
        if (places := tuple(table[part.row].down for table in tables)) not in joined:
            downs = [_view(shard, entry.down, shard.down_shapes[part.row]) for shard, _, entry in used]
            joined[places] = torch.cat(downs, dim=int(part.kind == "embedding"))
        ups = [_view(shard, entry.up, (entry.rank, entry.width)).float() for shard, _, entry in used]
        factors = [weight * bits_float(entry.scaling) for _, weight, entry in used]
        up = torch.cat([factor * matrix for factor, matrix in zip(factors, ups, strict=True)])
        biases = [weight * _view(shard, entry.bias, (entry.width,)) for shard, weight, entry in used if entry.bias]
        deltas.append((part, LoRADelta(None, joined[places], up, None, torch.stack(biases).sum(0) if biases else None)))
    return deltas


def _view(shard: LoRAShard, offset: int, shape: Sequence[int]) -> Tensor:
    for flat in shard.matrices:
        if offset < len(flat):
            break
        offset -= len(flat)
    return flat[offset : offset + math.prod(shape)].view(*shape)
