"""Shards an adapter's deltas for the ranks, and packs each shard into one flat tensor."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.lora.checkpoint import LoRACheckpoint
from compile_engine.lora.config import PeftConfig
from compile_engine.lora.deltas import NEW_TOKENS, LoRADelta, delta_of, of_head, replacements
from compile_engine.lora.experts import ExpertDeltas, split_experts
from compile_engine.lora.key_mapping import read_changes
from compile_engine.lora.targets import LoRATargets, Part
from compile_engine.metadata.graph_inputs import Shard
from compile_engine.metadata.lora_weights import ALIGNMENT, LoRAShard, PackedAdapter
from compile_engine.ops.lora import Entry
from compile_engine.runner.memory import untouched


@torch.no_grad()
def pack_adapter(saved: LoRACheckpoint, config: PeftConfig, base: LoRATargets) -> PackedAdapter:
    head = getattr(base.meta_model.get_output_embeddings(), "weight", None)
    if head is not None and saved.head_rows > len(head):
        raise AdapterError(f"{saved.config_label} has {saved.head_rows} tokens, not {len(head)}. {NEW_TOKENS}.")
    saved, experts = split_experts(saved, config, base)
    changes = read_changes(saved, config, base.names)
    if not changes and not experts:
        raise AdapterError(f"{saved.files[0].label} holds no tensors.")
    if not experts and not any(base.is_used(tied) for name in changes for tied in base.names.tied[name]):
        raise AdapterError(f"{saved.files[0].label} changes only weights that text never meets, like {min(changes)}.")
    new = replacements(changes, config, base)
    deltas = {}
    for name in sorted({*changes, *new}):
        scaling = saved.scalings.get(name.rpartition(".")[0])
        if delta := delta_of(name, changes.get(name), new.get(name), scaling, config, base):
            deltas[name] = delta
    vectors = {name: new[name] for name in sorted(new) if name in base.vectors}
    return pack_deltas(deltas, vectors, experts, base)


@torch.no_grad()
def pack_deltas(
    deltas: Mapping[str, LoRADelta], vectors: Mapping[str, Tensor], experts: ExpertDeltas, base: LoRATargets
) -> PackedAdapter:
    shards = tuple(_shard(deltas, vectors, experts, base, rank) for rank in range(base.ranks))
    digest = hashlib.sha256(repr(list(vectors)).encode())
    for shard in shards:
        for tensor in (shard.matrices, shard.entries, *shard.vectors.values()):
            digest.update(tensor.numpy().data)
    return PackedAdapter(digest.digest(), shards, largest_rank(shards[0]))


def largest_rank(shard: LoRAShard) -> int:
    return max(shard.entries[:, Entry._fields.index("rank")].tolist(), default=0)


def _shard(
    deltas: Mapping[str, LoRADelta], vectors: Mapping[str, Tensor], experts: ExpertDeltas, base: LoRATargets, rank: int
) -> LoRAShard:
    own = {name: _split(delta, base.shards.get(name), base.parts[name][0].kind, rank) for name, delta in deltas.items()}
    taken = {name: base.shards[name].take(v, rank) if name in base.shards else v for name, v in vectors.items()}
    parts = [(part, name) for name in own for part in base.parts[name]]
    by_part = [(part, of_head(own[name], *part.head) if part.head else own[name]) for part, name in parts]
    for name, by_expert in experts.items():
        stack, shard = base.expert_parts[name], base.shards.get(name)
        shard = shard and replace(shard, dim=shard.dim - 1)  # of one expert's matrix
        kind = "linear" if stack[0].kind == "experts" else "transposed"
        by_part += [(stack[expert], _split(delta, shard, kind, rank)) for expert, delta in by_expert.items()]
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
    given = {field: tensor for field in dims if (tensor := getattr(delta, field)) is not None}
    return delta._replace(**{field: shard.take(tensor, rank, dims[field]) for field, tensor in given.items()})


def lay_out(deltas: Sequence[tuple[Part, LoRADelta]], num_parts: int) -> LoRAShard:
    """In the order of use, with each `up` just after its `down`."""
    entries = [Entry()] * num_parts
    placed: dict[int, Tensor] = {}
    end = ALIGNMENT
    known: dict[int, int] = {}  # by a tensor's id: the parts of one matrix share theirs
    wholes: list[int] = []
    for part, delta in sorted(deltas, key=lambda pair: pair[0].row):
        offsets = {}
        for field, tensor in delta._asdict().items():
            if tensor is None:
                continue
            # An LM head and the embedding that is tied to it.
            may_be_tied = field == "whole" and not part.head
            twins = (at for at in wholes if may_be_tied and torch.equal(placed[at], tensor))
            offsets[field] = known.get(id(tensor)) or next(twins, end)
            if offsets[field] == end:
                placed[end], known[id(tensor)] = tensor, end
                wholes += [end] * may_be_tied
                end += -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
        entries[part.row] = Entry(part.start, part.width, 0 if delta.up is None else len(delta.up), **offsets)
    matrices = untouched([end], torch.float32)
    for offset, tensor in placed.items():
        matrices[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)
    shapes = {part.row: tuple(delta.down.shape) for part, delta in deltas if delta.down is not None}
    return LoRAShard(matrices, torch.tensor(entries, dtype=torch.int64).view(-1, len(Entry._fields)), {}, shapes)
