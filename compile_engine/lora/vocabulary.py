"""An adapter that was trained after `resize_token_embeddings` adds tokens, or drops rows that only pad."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from compile_engine.errors import AdapterError
from compile_engine.lora.deltas import LoRADelta
from compile_engine.lora.files.checkpoint import LoRACheckpoint
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import ParameterChange
from compile_engine.lora.targets import LoRATargets

# The dimension that counts the tokens, by a tensor's role.
_TOKEN_DIMS = {"copy": 0, "in_place": 0, "up": 0, "embedding_down": 1}


def with_resized_embeddings(checkpoint: LoRACheckpoint, base: LoRATargets) -> LoRACheckpoint:
    """Makes an adapter in memory include its model's embeddings, if those have been resized."""
    if not checkpoint.with_embeddings or not base.input_embedding:
        return checkpoint
    if base.names.shapes[base.input_embedding][0] == checkpoint.embedding_rows:
        return checkpoint
    return replace(checkpoint, files=(checkpoint.with_embeddings,))


def vocabulary_size(
    checkpoint: LoRACheckpoint,
    changes: Mapping[str, ParameterChange],
    config: PeftConfig,
    base: LoRATargets,
    generates: bool,
) -> int:
    """Returns the adapter's number of tokens, or 0 if that is the model's.

    The LM head decides, or the embedding for an adapter that does not generate.
    """
    name = base.head if generates else base.input_embedding
    if name is None or name not in base.names.shapes:
        return 0
    base_size = base.names.shapes[name][0]
    # PEFT can save the rows of new tokens alone, and then only their ids tell the size.
    size = max(_saved_sizes(name, changes, base), default=max(base_size, _size_for_trained_tokens(config)))
    if size == base_size:
        return 0

    mismatch = f"{checkpoint.config_label} has {size} tokens where the model has {base_size}"
    if base.is_tensor_parallel:
        raise AdapterError(f"{mismatch}, which is not supported with tensor parallelism. Resize the model instead.")
    if not _is_resizable(base, base_size, generates):
        problem = "which needs one plain token embedding and a plain LM head of the same size"
        raise AdapterError(f"{mismatch}, {problem}. Resize the model instead.")
    if not 0 < size <= 2 * base_size:
        raise AdapterError(f"{mismatch}. An adapter may at most double the vocabulary.")
    return size


def _saved_sizes(name: str, changes: Mapping[str, ParameterChange], base: LoRATargets) -> list[int]:
    """Returns the number of tokens in each saved matrix that applies to this weight."""
    hidden_size = base.names.shapes[name][1]
    sizes = []
    for tied in base.names.tied[name]:
        if tied not in changes:
            continue
        for role, saved in changes[tied].tensors.items():
            if role not in _TOKEN_DIMS or saved.tensor.dim() != 2:
                continue
            if tied != name and role != "in_place":  # only that reaches a tied weight
                continue
            if role in ("copy", "in_place") and saved.tensor.shape[1] != hidden_size:
                continue
            sizes.append(saved.tensor.shape[_TOKEN_DIMS[role]])
    return sizes


def _size_for_trained_tokens(config: PeftConfig) -> int:
    """Returns the smallest vocabulary that has all of `trainable_token_indices`."""
    id_lists = [config.token_indices]
    if isinstance(config.token_indices, Mapping):
        id_lists = list(config.token_indices.values())
    sizes = [0]
    for token_ids in id_lists:
        if isinstance(token_ids, list | tuple):
            sizes += [token + 1 for token in token_ids if type(token) is int]
    return max(sizes)


def _is_resizable(base: LoRATargets, base_size: int, generates: bool) -> bool:
    if len(base.token_embeddings) != 1:
        return False
    for name in base.vocabulary_weights:
        if base.names.shapes[name][0] != base_size or name in base.fixed:
            return False
    return not generates or (base.head is not None and base.kind_of(base.head) == "linear")


def split_added_tokens(
    size: int,
    deltas: dict[str, LoRADelta],
    vectors: dict[str, Tensor],
    base: LoRATargets,
    generates: bool,
    label: str,
) -> LoRADelta | None:
    """Returns the LM head's rows for the tokens that the model lacks, or None if there are none.

    It changes `deltas` and `vectors`, so that the head and its bias keep the model's number of rows.
    """
    embedding, *head_weights = base.vocabulary_weights
    base_size = base.names.shapes[embedding][0]
    if not generates:
        # The head never runs, but may have followed the embedding that it is tied to.
        for name in head_weights:
            deltas.pop(name, None)
            vectors.pop(name, None)
        head_weights = []

    if size > base_size:
        for name in (embedding, *head_weights):
            rows = vectors.get(name, deltas.get(name, LoRADelta()).whole)
            if rows is None or rows[base_size:].isnan().any():
                mismatch = f"{label} has {size} tokens where the model has {base_size}"
                advice = "Save it with save_embedding_layers=True"
                raise AdapterError(f"{mismatch}, and lacks the new ones' rows of {name}. {advice}.")
    if not head_weights:
        return None

    head = head_weights[0]
    head_bias = head_weights[-1]  # without a bias this is the matrix again, which is not in `vectors`
    delta = deltas.pop(head, LoRADelta())
    bias = vectors.get(head_bias)
    added_tokens = None
    if size > base_size:
        added_tokens = _added_tokens(delta, bias, base_size, size)

    if bias is not None:
        vectors[head_bias] = _rows(bias, 0, base_size)
    if delta.whole is not None and base.has_values(head, delta.whole[:base_size].float()):
        delta = delta._replace(whole=None)
    delta = delta.map_outputs(partial(_rows, start=0, stop=base_size))
    if delta.tensors:
        deltas[head] = delta
    return added_tokens


def _added_tokens(head_delta: LoRADelta, head_bias: Tensor | None, base_size: int, size: int) -> LoRADelta:
    added = head_delta.map_outputs(partial(_rows, start=base_size, stop=size))
    if head_bias is None:
        return added
    # These rows run in the place of the head's first rows, whose bias the program adds.
    bias = head_bias[base_size:].float() - head_bias[: size - base_size].float()
    if added.bias is not None:
        bias = added.bias + bias
    return added._replace(bias=bias)


def _rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Returns these rows of the tensor, with zeros for those that it lacks."""
    if stop <= len(tensor):
        return tensor[start:stop]
    missing = tensor.new_zeros(stop - len(tensor), *tensor.shape[1:])
    return torch.cat((tensor[start:], missing))
