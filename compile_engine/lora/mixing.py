"""A weighted mix of plain LoRA adapters is one more adapter.

It has their matrices side by side, with each adapter's weight folded into its B.
"""

import hashlib
import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.lora.deltas import LoRADelta
from compile_engine.lora.layout import entry_column, largest_rank, lay_out
from compile_engine.lora.targets import LoRATargets, Part
from compile_engine.lora.tower import mixed_tower
from compile_engine.metadata.lora_weights import LoRAShard, PackedAdapter, TowerChanges
from compile_engine.ops.lora import Entry, bits_float


def why_not_additive(adapter: PackedAdapter) -> str | None:
    """Returns why the adapter is more than plain LoRA, as the predicate of a sentence, or None."""
    shard = adapter.shards[0]
    if adapter.vocab_size:
        return "has a vocabulary of its own"
    if entry_column(shard, "scale").any():
        return "is a DoRA or IA3 adapter, whose scales do not add"
    if entry_column(shard, "whole").any() or shard.vectors:
        return "replaces weights of the model, and replacements do not add"
    return None


class Mix:
    """A Mix is a recipe. It only refers to its adapters, and takes memory of its own once it is packed."""

    def __init__(self, weighted: Sequence[tuple[PackedAdapter, float]], base: LoRATargets) -> None:
        self._weighted = sorted(weighted, key=lambda pair: (pair[0].key, pair[1]))
        self._base = base
        # Equal mixes have equal keys, whatever their adapters' names and order.
        recipe = [(adapter.key, weight) for adapter, weight in self._weighted]
        self.key = hashlib.sha256(repr(recipe).encode()).digest()
        self.rank = sum(adapter.rank for adapter, _ in weighted)

    def tower(self) -> TowerChanges:
        return mixed_tower([(adapter.tower, weight) for adapter, weight in self._weighted])

    @torch.no_grad()
    def pack(self) -> PackedAdapter:
        """Returns the language model's weights."""
        base = self._base
        parts = list(chain(*base.parts.values(), *base.expert_parts.values()))
        shards = []
        for rank in range(base.ranks):
            terms = [_Term.of(adapter.shards[rank], weight) for adapter, weight in self._weighted]
            shards.append(lay_out(_mixed_deltas(terms, parts), base.num_parts))
        return PackedAdapter(key=self.key, shards=tuple(shards), rank=largest_rank(shards))


class _Term(NamedTuple):
    """A _Term is one adapter's shard, with its weight in the mix."""

    shard: LoRAShard
    weight: float
    entries: list[Entry]

    @classmethod
    def of(cls, shard: LoRAShard, weight: float) -> "_Term":
        return cls(shard, weight, [Entry(*row) for row in shard.entries.tolist()])

    def down(self, part: Part) -> Tensor:
        return self._view(self.entries[part.row].down, self.shard.down_shapes[part.row])

    def weighted_up(self, part: Part) -> Tensor:
        entry = self.entries[part.row]
        up = self._view(entry.up, (entry.rank, entry.width)).float()
        return self.weight * bits_float(entry.scaling) * up

    def weighted_bias(self, part: Part) -> Tensor:
        entry = self.entries[part.row]
        return self.weight * self._view(entry.bias, (entry.width,))

    def _view(self, offset: int, shape: Sequence[int]) -> Tensor:
        """Returns the tensor at an offset, which counts through all of the shard's flat tensors."""
        for flat in self.shard.matrices:
            if offset < len(flat):
                break
            offset -= len(flat)
        return flat[offset : offset + math.prod(shape)].view(*shape)


def _mixed_deltas(terms: Sequence[_Term], parts: Sequence[Part]) -> list[tuple[Part, LoRADelta]]:
    # Parts that share a `down` in every adapter share it in the mix too.
    downs_by_offsets: dict[tuple[int, ...], Tensor] = {}
    deltas = []
    for part in parts:
        active = [term for term in terms if term.entries[part.row].rank]
        if not active:
            continue
        offsets = tuple(term.entries[part.row].down for term in terms)
        if offsets not in downs_by_offsets:
            rank_dim = 1 if part.kind == "embedding" else 0
            downs_by_offsets[offsets] = torch.cat([term.down(part) for term in active], rank_dim)
        up = torch.cat([term.weighted_up(part) for term in active])
        biases = [term.weighted_bias(part) for term in active if term.entries[part.row].bias]
        bias = torch.stack(biases).sum(0) if biases else None
        deltas.append((part, LoRADelta(down=downs_by_offsets[offsets], up=up, bias=bias)))
    return deltas
