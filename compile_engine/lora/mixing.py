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
from compile_engine.metadata.lora_weights import LoRAShard, PackedAdapter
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


def mix_key(weighted: Weighted) -> bytes:
    """Equal for equal mixes, whatever their names and order."""
    return hashlib.sha256(repr(sorted((adapter.key, weight) for adapter, weight in weighted)).encode()).digest()


@torch.no_grad()
def mix_adapters(weighted: Weighted, base: LoRATargets) -> PackedAdapter:
    weighted = sorted(weighted, key=lambda pair: (pair[0].key, pair[1]))
    parts = [part for own in (*base.parts.values(), *base.expert_parts.values()) for part in own]
    shards = tuple(
        lay_out(_mixed([(adapter.shards[rank], weight) for adapter, weight in weighted], parts), base.num_parts)
        for rank in range(base.ranks)
    )
    tower = mixed_tower([(adapter.tower, weight) for adapter, weight in weighted])
    return PackedAdapter(mix_key(weighted), shards, largest_rank(shards), tower=tower)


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
