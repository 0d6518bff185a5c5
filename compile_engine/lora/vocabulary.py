"""Adapters that were trained after `resize_token_embeddings`: they add tokens, or drop the rows that only pad."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.lora.deltas import LoRADelta
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import Change
from compile_engine.lora.targets import LoRATargets

# By a tensor's role, the dimension that counts the tokens.
_TOKEN_DIMS = {"copy": 0, "in_place": 0, "up": 0, "embedding_down": 1}


class Vocabulary(NamedTuple):
    size: int
    added: LoRADelta | None  # the LM head's rows for the tokens that the model lacks


def with_resized_embeddings(saved: LoRACheckpoint, base: LoRATargets) -> LoRACheckpoint:
    is_resized = base.input_embedding and base.names.shapes[base.input_embedding][0] != saved.embedding_rows
    return replace(saved, files=(saved.with_embeddings,)) if saved.with_embeddings and is_resized else saved


def vocabulary_size(
    saved: LoRACheckpoint, changes: Mapping[str, Change], config: PeftConfig, base: LoRATargets, generates: bool
) -> int:
    """0 if it is the model's. The LM head decides, or for an adapter that does not generate, the embedding."""
    name = base.head if generates else base.input_embedding
    if name is None or name not in base.names.shapes:
        return 0
    own, width = base.names.shapes[name]
    sizes = set()
    for member in (member for member in base.names.tied[name] if member in changes):
        for role, entry in changes[member].tensors.items():
            is_whole = role == "in_place" or (role == "copy" and member == name)
            if entry.tensor.dim() == 2 and (entry.tensor.shape[1] == width if is_whole else member == name):
                sizes |= {entry.tensor.shape[_TOKEN_DIMS[role]]} if role in _TOKEN_DIMS else set()
    # PEFT can save the rows of new tokens alone.
    lists = config.token_indices.values() if isinstance(config.token_indices, Mapping) else [config.token_indices]
    trained = [row + 1 for rows in lists if isinstance(rows, list | tuple) for row in rows if type(row) is int]
    size = max(sizes, default=max([own, *trained]))
    if size == own:
        return 0
    names = base.vocabulary_weights
    found = f"{saved.config_label} has {size} tokens where the model has {own}"
    if base.is_tensor_parallel:
        raise AdapterError(f"{found}, which is not supported with tensor parallelism. Resize the model instead.")
    is_plain = all(base.names.shapes[other][0] == own and other not in base.fixed for other in names)
    if len(base.token_embeddings) != 1 or not is_plain or (generates and base.parts[name][0].kind != "linear"):
        problem = "which needs one plain token embedding and a plain LM head of the same size"
        raise AdapterError(f"{found}, {problem}. Resize the model instead.")
    if not 0 < size <= 2 * own:
        raise AdapterError(f"{found}. An adapter may at most double the vocabulary.")
    return size


def split_vocabulary(
    size: int, deltas: dict[str, LoRADelta], vectors: dict[str, Tensor], base: LoRATargets, generates: bool, label: str
) -> Vocabulary:
    """Leaves the LM head's delta and bias with the model's own number of tokens."""
    embedding, *head = base.vocabulary_weights
    own = base.names.shapes[embedding][0]
    while head and not generates:  # it may have followed the embedding that it is tied to
        deltas.pop(name := head.pop(), None)
        vectors.pop(name, None)
    for name in (embedding, *head) if size > own else ():
        values = vectors.get(name, deltas.get(name, LoRADelta()).whole)
        if values is None or values[own:].isnan().any():
            problem = f"has {size} tokens where the model has {own}, and lacks the new ones' rows of {name}"
            raise AdapterError(f"{label} {problem}. Save it with save_embedding_layers=True.")
    if not head:
        return Vocabulary(size, None)
    delta = deltas.pop(head[0], LoRADelta())
    added = None
    bias = vectors.get(head[-1])
    if size > own:
        added = _columns(delta, own, size)
        if bias is not None:  # the program adds the bias of the rows that these stand in for
            shift = bias[own:].float() - bias[: size - own].float()
            added = added._replace(bias=shift if added.bias is None else added.bias + shift)
    if bias is not None:
        vectors[head[-1]] = _rows(bias, 0, own)
    is_the_models = delta.whole is None or base.has(head[0], delta.whole[:own].float())
    if (kept := _columns(delta._replace(whole=None) if is_the_models else delta, 0, own)).tensors:
        deltas[head[0]] = kept
    return Vocabulary(size, added)


def _columns(delta: LoRADelta, start: int, stop: int) -> LoRADelta:
    whole, scale, bias = (None if x is None else _rows(x, start, stop) for x in (delta.whole, delta.scale, delta.bias))
    up = None if delta.up is None else _rows(delta.up.t(), start, stop).t()
    return LoRADelta(whole, delta.down, up, scale, bias, delta.scaling)


def _rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """With zeros for those that it lacks."""
    if stop <= len(tensor):
        return tensor[start:stop]
    return torch.cat((tensor[start:], tensor.new_zeros(stop - len(tensor), *tensor.shape[1:])))
