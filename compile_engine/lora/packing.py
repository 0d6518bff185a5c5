"""This module turns an adapter's checkpoint into a PackedAdapter, with a shard for each rank."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.lora.activated import check_activated
from compile_engine.lora.deltas import LoRADelta, delta_for_head, matrix_delta
from compile_engine.lora.experts import ExpertDeltas, split_experts
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import ParameterChange, module_path, read_changes
from compile_engine.lora.layout import largest_rank, lay_out
from compile_engine.lora.replacements import read_replacements
from compile_engine.lora.targets import LoRATargets, Part
from compile_engine.lora.tower import lora_tower
from compile_engine.lora.vocabulary import split_added_tokens, vocabulary_size
from compile_engine.metadata.graph_inputs import Shard
from compile_engine.metadata.lora_weights import LoRAShard, PackedAdapter, TowerChanges


@torch.no_grad()
def pack_adapter(checkpoint: LoRACheckpoint, config: PeftConfig, base: LoRATargets, generates: bool) -> PackedAdapter:
    """Checks and packs a LoRA adapter. `generates` says whether its requests run the LM head."""
    checkpoint, experts = split_experts(checkpoint, config, base)
    changes = read_changes(checkpoint, config, base.names)
    if not changes and not experts:
        raise AdapterError(f"{checkpoint.files[0].label} holds no tensors.")
    tower = lora_tower(checkpoint, changes, config, base)
    if tower.problem and not any(map(base.is_used, changes)):
        raise AdapterError(f"{tower.problem}.")
    if not experts and not tower.deltas and not _changes_text(changes, base):
        problem = f"changes only weights that text never meets, like {min(changes)}"
        raise AdapterError(f"{checkpoint.files[0].label} {problem}.")

    vocab_size = vocabulary_size(checkpoint, changes, config, base, generates)
    resized = base.resized(vocab_size)
    replacements = read_replacements(changes, config, resized)
    deltas = {}
    for name in sorted(changes.keys() | replacements.keys()):
        delta = matrix_delta(
            name,
            changes.get(name),
            replacement=replacements.get(name),
            scaling=checkpoint.scalings.get(module_path(name)),
            config=config,
            base=resized,
        )
        if delta:
            deltas[name] = delta
    if config.invocation:
        check_activated(changes, deltas, experts, config, base)

    vectors = {name: replacements[name] for name in sorted(replacements) if name in base.vectors}
    added_tokens = None
    if vocab_size:
        added_tokens = split_added_tokens(vocab_size, deltas, vectors, base, generates, checkpoint.config_label)
    return pack_deltas(
        base,
        deltas=deltas,
        vectors=vectors,
        experts=experts,
        tower=tower,
        vocab_size=vocab_size,
        added_tokens=added_tokens,
    )


def _changes_text(changes: Mapping[str, ParameterChange], base: LoRATargets) -> bool:
    return any(base.is_used(tied) for name in changes for tied in base.names.tied[name])


@torch.no_grad()
def pack_deltas(
    base: LoRATargets,
    *,
    deltas: Mapping[str, LoRADelta],
    vectors: Mapping[str, Tensor],
    experts: ExpertDeltas,
    tower: TowerChanges,
    vocab_size: int = 0,
    added_tokens: LoRADelta | None = None,
) -> PackedAdapter:
    """Shards and packs an adapter's changes, and names them by their hash.

    `added_tokens` has the LM head's rows for the tokens that the model lacks.
    """
    shards = []
    for rank in range(base.ranks):
        by_part = _matrix_parts(deltas, base, rank) + _expert_parts(experts, base, rank)
        if added_tokens and added_tokens.whole is not None:
            part = Part(row=base.num_parts, start=0, width=len(added_tokens.whole), kind="linear")
            by_part.append((part, added_tokens))
        shard = lay_out(by_part, base.num_parts)
        shards.append(shard._replace(vectors=_vectors_of_rank(vectors, base, rank)))

    settings = repr((list(vectors), vocab_size, tower.problem))
    return PackedAdapter(
        key=_hash(settings.encode() + tower.key, shards),
        shards=tuple(shards),
        rank=largest_rank(shards),
        vocab_size=vocab_size,
        tower=tower,
    )


def _hash(prefix: bytes, shards: Sequence[LoRAShard]) -> bytes:
    digest = hashlib.sha256(prefix)
    for shard in shards:
        for tensor in (*shard.matrices, shard.entries, *shard.vectors.values()):
            digest.update(str(tensor.dtype).encode())
            digest.update(tensor.view(torch.uint8).numpy().data)
    return digest.digest()


def _vectors_of_rank(vectors: Mapping[str, Tensor], base: LoRATargets, rank: int) -> dict[str, Tensor]:
    copies = {}
    for name, vector in vectors.items():
        if name in base.shards:
            vector = base.shards[name].take(vector, rank)
        copies[name] = vector.clone()
    return copies


def _matrix_parts(deltas: Mapping[str, LoRADelta], base: LoRATargets, rank: int) -> list[tuple[Part, LoRADelta]]:
    """Returns this rank's delta for each use of a matrix."""
    by_part = []
    for name, delta in deltas.items():
        parts = base.parts[name]
        local_delta = _shard_delta(delta, base.shards.get(name), parts[0].kind, rank)
        for part in parts:
            if part.head:
                by_part.append((part, delta_for_head(local_delta, part.head)))
            else:
                by_part.append((part, local_delta))
    return by_part


def _expert_parts(experts: ExpertDeltas, base: LoRATargets, rank: int) -> list[tuple[Part, LoRADelta]]:
    """Returns this rank's delta for each of its experts."""
    by_part = []
    for name, by_expert in experts.items():
        parts = base.expert_parts[name]
        kind = "linear" if parts[0].kind == "experts" else "transposed"
        stack_shard = base.shards.get(name)
        first_expert = 0
        matrix_shard = None
        if stack_shard and stack_shard.dim == 0:  # the experts are split between the ranks
            first_expert = stack_shard.runs[rank][0][0]
        elif stack_shard:  # each expert's matrix is split
            matrix_shard = replace(stack_shard, dim=stack_shard.dim - 1)
        for expert, part in enumerate(parts, start=first_expert):
            if expert in by_expert:
                by_part.append((part, _shard_delta(by_expert[expert], matrix_shard, kind, rank)))
    return by_part


def _shard_delta(delta: LoRADelta, shard: Shard | None, kind: str, rank: int) -> LoRADelta:
    """Shards a delta like its matrix."""
    if shard is None:
        return delta
    output_dim = 0 if kind == "linear" else 1
    if shard.dim == output_dim:
        sharded_dims = {"whole": 0, "up": 1, "scale": 0, "bias": 0}
    else:
        input_dim = 0 if kind == "embedding" else 1
        sharded_dims = {"whole": input_dim, "down": input_dim}
        # An all-reduce follows. Every step but the bias is linear in the input, so one rank adds that.
        if rank > 0:
            delta = delta._replace(bias=None)
    pieces: dict[str, Any] = {}
    for field, tensor in delta.tensors.items():
        if field in sharded_dims:
            pieces[field] = shard.take(tensor, rank, sharded_dims[field])
    return delta._replace(**pieces)
