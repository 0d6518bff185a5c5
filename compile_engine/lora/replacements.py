"""This module finds the parameters that an adapter replaces, such as its `modules_to_save`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import ParameterChange, SavedTensor
from compile_engine.lora.targets import FIXED_WEIGHT, LoRATargets


def read_replacements(
    changes: Mapping[str, ParameterChange], config: PeftConfig, base: LoRATargets
) -> dict[str, Tensor]:
    """Returns the parameters that get other values than the model's, in the checkpoint's shapes."""
    replacements: dict[str, Tensor] = {}
    for name, saved in _saved_replacements(changes, base).items():
        if not base.is_used(name):
            continue
        tensor = _fitted(saved, name, base)
        # PEFT often saves the embeddings although they were never trained.
        if not base.has_values(name, tensor.float()):
            _check_replaceable(saved, name, base)
            replacements[name] = tensor
    _apply_trained_tokens(replacements, changes, config, base)
    return replacements


def _saved_replacements(changes: Mapping[str, ParameterChange], base: LoRATargets) -> dict[str, SavedTensor]:
    """Returns each parameter's new tensor: its copy, or its own in-place tensor, or a tied parameter's."""
    by_parameter: dict[str, SavedTensor] = {}
    for name, change in changes.items():
        if in_place := change.tensors.get("in_place"):
            for tied in base.tied(name):
                by_parameter.setdefault(tied, in_place)
            by_parameter[name] = in_place
    for name, change in changes.items():
        if copy := change.tensors.get("copy"):
            by_parameter[name] = copy
    return by_parameter


def _check_replaceable(saved: SavedTensor, name: str, base: LoRATargets) -> None:
    if name not in base.vectors and name not in base.parts:
        raise saved.error(FIXED_WEIGHT)


def _fitted(saved: SavedTensor, name: str, base: LoRATargets) -> Tensor:
    """Returns the checked values, without an embedding's surplus rows.

    Rows that the LM head lacks, such as LongLoRA's for padding, are never looked up: no prompt may
    have such ids.
    """
    shape = base.names.shapes[name]
    kinds = {part.kind for part in base.parts.get(name, ())}
    if kinds == {"embedding"} and saved.tensor.dim() == 2:
        saved = saved._replace(tensor=saved.tensor[: shape[0]])
    return saved.values(shape)


def _apply_trained_tokens(
    replacements: dict[str, Tensor], changes: Mapping[str, ParameterChange], config: PeftConfig, base: LoRATargets
) -> None:
    """Writes the rows of `trainable_token_indices` into the replacements, which it adds where needed."""
    trained = {name: change for name, change in changes.items() if "tokens" in change.tensors}
    for name, change in trained.items():
        affected = [name]
        # PEFT lets the LM head follow the embedding's tokens, and not the reverse.
        if any(part.kind == "embedding" for part in base.parts.get(name, ())):
            affected = [tied for tied in base.tied(name) if tied == name or tied not in trained]
        for parameter in filter(base.is_used, affected):
            matrix = replacements.get(parameter)
            if matrix is None:
                matrix = base.read(parameter)
            replacements[parameter] = _with_tokens(matrix, change, config)
            _check_replaceable(change.tensors["tokens"], parameter, base)


def _with_tokens(matrix: Tensor, change: ParameterChange, config: PeftConfig) -> Tensor:
    token_ids = config.token_indices
    if isinstance(token_ids, Mapping):
        module = change.module.in_adapter
        token_ids = next((ids for suffix, ids in token_ids.items() if module.endswith(suffix)), None)
    vocab_size = len(matrix)
    is_list = isinstance(token_ids, list | tuple)
    if not is_list or not all(type(token) is int and 0 <= token < vocab_size for token in token_ids):
        raise config.error(f"trainable_token_indices must list tokens of the model, from 0 to {vocab_size - 1}")
    rows = change.tensors["tokens"].values((len(token_ids), matrix.shape[1]))
    dtype = torch.promote_types(matrix.dtype, rows.dtype)
    index = torch.tensor(token_ids, dtype=torch.int64)
    return matrix.to(dtype).index_copy(0, index, rows.to(dtype))
