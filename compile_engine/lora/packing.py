"""Shards an adapter's deltas for the ranks, and packs each shard into one flat tensor for each dtype."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.lora.activated import check_activated
from compile_engine.lora.deltas import LoRADelta, delta_of, of_head, replacements
from compile_engine.lora.experts import ExpertDeltas, split_experts
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import read_changes
from compile_engine.lora.targets import LoRATargets, Part
from compile_engine.lora.tower import lora_tower
from compile_engine.lora.vocabulary import Vocabulary, split_vocabulary, vocabulary_size
from compile_engine.metadata.graph_inputs import Shard
from compile_engine.metadata.lora_weights import ALIGNMENT, NO_TOWER_CHANGES, LoRAShard, PackedAdapter, TowerChanges
from compile_engine.ops.lora import STORED_DTYPES, Entry, float_bits
from compile_engine.runner.memory import untouched


@torch.no_grad()
def pack_adapter(saved: LoRACheckpoint, config: PeftConfig, base: LoRATargets, generates: bool) -> PackedAdapter:
    saved, experts = split_experts(saved, config, base)
    changes = read_changes(saved, config, base.names)
    if not changes and not experts:
        raise AdapterError(f"{saved.files[0].label} holds no tensors.")
    tower = lora_tower(saved, changes, config, base)
    if tower.problem and not any(map(base.is_used, changes)):
        raise AdapterError(f"{tower.problem}.")
    if (
        not experts
        and not tower.deltas
        and not any(base.is_used(tied) for name in changes for tied in base.names.tied[name])
    ):
        raise AdapterError(f"{saved.files[0].label} changes only weights that text never meets, like {min(changes)}.")
    size = vocabulary_size(saved, changes, config, base, generates)
    resized = base.resized(size)
    new = replacements(changes, config, resized)
    deltas = {}
    for name in sorted({*changes, *new}):
        scaling = saved.scalings.get(name.rpartition(".")[0])
        if delta := delta_of(name, changes.get(name), new.get(name), scaling, config, resized):
            deltas[name] = delta
    if config.invocation:
        check_activated(changes, deltas, experts, config, base)
    vectors = {name: new[name] for name in sorted(new) if name in base.vectors}
    vocabulary = split_vocabulary(size, deltas, vectors, base, generates, saved.config_label) if size else None
    return pack_deltas(deltas, vectors, experts, base, vocabulary, tower)


@torch.no_grad()
def pack_deltas(
    deltas: Mapping[str, LoRADelta],
    vectors: Mapping[str, Tensor],
    experts: ExpertDeltas,
    base: LoRATargets,
    vocabulary: Vocabulary | None = None,
    tower: TowerChanges = NO_TOWER_CHANGES,
) -> PackedAdapter:
    size, added = vocabulary or (0, None)
    shards = tuple(_shard(deltas, vectors, experts, added, base, rank) for rank in range(base.ranks))
    digest = hashlib.sha256(repr((list(vectors), size, tower.problem)).encode() + tower.key)
    for shard in shards:
        for tensor in (*shard.matrices, shard.entries, *shard.vectors.values()):
            digest.update(str(tensor.dtype).encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
    return PackedAdapter(digest.digest(), shards, largest_rank(shards), size, tower)


def largest_rank(shards: Sequence[LoRAShard]) -> int:
    return max(int(shard.entries[:, Entry._fields.index("rank")].max()) for shard in shards)


def _shard(
    deltas: Mapping[str, LoRADelta],
    vectors: Mapping[str, Tensor],
    experts: ExpertDeltas,
    added: LoRADelta | None,
    base: LoRATargets,
    rank: int,
) -> LoRAShard:
    own = {name: _split(delta, base.shards.get(name), base.parts[name][0].kind, rank) for name, delta in deltas.items()}
    taken = {name: base.shards[name].take(v, rank) if name in base.shards else v for name, v in vectors.items()}
    parts = [(part, name) for name in own for part in base.parts[name]]
    by_part = [(part, of_head(own[name], *part.head) if part.head else own[name]) for part, name in parts]
    for name, by_expert in experts.items():
        stack = base.expert_parts[name]
        shard = base.shards.get(name)
        if shard and shard.dim == 0:  # the experts are split between the ranks
            first = shard.runs[rank][0][0]
            shard = None
            by_expert = {
                expert - first: delta for expert, delta in by_expert.items() if 0 <= expert - first < len(stack)
            }
        shard = shard and replace(shard, dim=shard.dim - 1)  # of one expert's matrix
        kind = "linear" if stack[0].kind == "experts" else "transposed"
        by_part += [(stack[expert], _split(delta, shard, kind, rank)) for expert, delta in by_expert.items()]
    if added and added.whole is not None:
        by_part.append((Part(base.num_parts, 0, len(added.whole), "linear"), added))
    return lay_out(by_part, base.num_parts)._replace(vectors={name: vector.clone() for name, vector in taken.items()})


def _split(delta: LoRADelta, shard: Shard | None, kind: str, rank: int) -> LoRADelta:
    """Sharded like its matrix. Before an all-reduce, all steps but the bias are linear in the input."""
    if shard is None:
        return delta
    if shard.dim == (0 if kind == "linear" else 1):
        dims = {"whole": 0, "up": 1, "scale": 0, "bias": 0}
    else:
        dims = dict.fromkeys(("whole", "down"), 0 if kind == "embedding" else 1)
        delta = delta._replace(bias=None) if rank else delta
    given: dict[str, Any] = {field: tensor for field in dims if (tensor := getattr(delta, field)) is not None}
    given |= {field: shard.take(tensor, rank, dims[field]) for field, tensor in given.items()}
    return delta._replace(**given)


def lay_out(deltas: Sequence[tuple[Part, LoRADelta]], num_parts: int) -> LoRAShard:
    """In the order of use, with each `up` just after its `down`."""
    deltas = sorted(deltas, key=lambda pair: pair[0].row)
    ends = dict.fromkeys(STORED_DTYPES, ALIGNMENT)
    placed: list[tuple[Tensor, int]] = []
    places: dict[int, tuple[torch.dtype, int]] = {}  # by a tensor's id: the parts of one matrix share theirs
    wholes: list[Tensor] = []
    for part, delta in deltas:
        for field, tensor in delta.tensors.items():
            # An LM head and the embedding that is tied to it, which also has the rows of added tokens.
            may_be_tied = field == "whole" and not part.head and id(tensor) not in places
            twins = (whole for whole in wholes if may_be_tied and torch.equal(whole[: len(tensor)], tensor))
            if (twin := next(twins, None)) is not None:
                places[id(tensor)] = places[id(twin)]
            elif id(tensor) not in places:
                dtype = torch.float32 if tensor.dim() == 1 else tensor.dtype
                places[id(tensor)] = dtype, ends[dtype]
                placed.append((tensor, ends[dtype]))
                wholes += [tensor] * may_be_tied
                ends[dtype] += -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
    flats = {dtype: untouched([end], dtype, huge_pages=True) for dtype, end in ends.items() if end > ALIGNMENT}
    bits = {dtype: _bits(flat) for dtype, flat in flats.items()}
    for tensor, offset in placed:
        dtype, _ = places[id(tensor)]  # numpy transposes several times as fast as torch
        bits[dtype][offset : offset + tensor.numel()].reshape(tensor.shape)[...] = _bits(tensor.to(dtype))
    starts = dict(zip(flats, accumulate(map(len, flats.values()), initial=0), strict=False))
    entries = [Entry()] * (num_parts + 1)
    for part, delta in deltas:
        own = {field: places[id(tensor)] for field, tensor in delta.tensors.items()}
        offsets = {field: starts[dtype] + offset for field, (dtype, offset) in own.items()}
        rank = 0 if delta.up is None else len(delta.up)
        entries[part.row] = Entry(part.start, part.width, rank, **offsets, scaling=float_bits(delta.scaling))
    shapes = {part.row: tuple(delta.down.shape) for part, delta in deltas if delta.down is not None}
    return LoRAShard(tuple(flats.values()), torch.tensor(entries, dtype=torch.int64), {}, shapes)


def _bits(tensor: Tensor) -> Any:
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy()
