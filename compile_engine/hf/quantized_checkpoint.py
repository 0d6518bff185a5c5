"""A quantized safetensors checkpoint, by the meta model's names. transformers' own loader would dequantize it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.hf.private import fusion_places
from compile_engine.hf.unread_tensors import CheckpointKeys, is_harmless
from compile_engine.quant.schemes import Tensors, scheme_for
from compile_engine.quant.weight import Matrix, QuantizedWeight, State, holds_plain_values

# The weight that a tensor belongs to, and its role there. bitsandbytes' roles have dots, and gpt-oss's no module.
_ROLE = re.compile(r"(.*)\.(weight\.(?:quant_state\.)?\w+)|(.*_proj)_(blocks|scales)|(.*)\.(\w+)")
_OF_A_MATRIX = re.compile(r"weight.*|qweight|qzeros|g_idx|scales|biases|blocks")


class QuantizedCheckpoint:
    def __init__(self, location: str, files: Sequence[Path], config: Mapping[str, Any], meta_model: Any) -> None:
        self._location = location
        self._files = files
        self._model = meta_model
        self._config = config
        self._scheme = scheme_for(config)
        self._place = fusion_places(meta_model)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in meta_model.state_dict().items()}
        self._tables = {name for name, buffer in meta_model.named_buffers() if not buffer.is_floating_point()}

    def read(self) -> State:
        """Nothing is decoded yet."""
        parts: dict[str, dict[tuple[int, int], Any]] = defaultdict(dict)  # by the part of the fusion, and the expert
        unplaced: dict[str, Tensor] = {}
        for name, tensors in self._by_weight().items():
            target, part, expert = self._target(name)
            if target not in self._shapes:
                unplaced |= {_key_of(name, role): tensor for role, tensor in tensors.items()}
                continue
            try:
                parts[target][part, expert] = self._weight(name, target, tensors)
            except (LookupError, ValueError, TypeError, RuntimeError, ArithmeticError) as error:
                reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
                raise CompileEngineError(f"{name} in {self._location} is inconsistent: {reason}.") from None
        if unread := CheckpointKeys(self._model).first_unread(unplaced, self._shapes, unplaced.__getitem__):
            raise UnsupportedModelError(
                f"{self._location} has {unread}, which is no part of its model or scheme as we know them."
            )
        return {target: self._fused(target, found) for target, found in parts.items()}

    def _by_weight(self) -> dict[str, Tensors]:
        weights: dict[str, Tensors] = defaultdict(dict)
        for file in self._files:
            try:
                with safe_open(file, "pt") as tensors:
                    for name in (name for name in tensors.keys() if not is_harmless(name)):  # noqa: SIM118
                        found = _ROLE.fullmatch(name)
                        owner, role = filter(None, found.groups()) if found else ("", "")
                        if not _OF_A_MATRIX.fullmatch(role):
                            owner = name
                            role = "weight"
                        elif found and not found[3]:
                            owner += ".weight"
                        weights[owner][role] = tensors.get_tensor(name)
            except (SafetensorError, OSError) as error:
                raise CompileEngineError(f"{file} is not a whole safetensors file: {error}") from None
        return weights

    def _target(self, name: str) -> tuple[str, int, int]:
        prefix = f"{self._model.base_model_prefix}."
        target, part, expert = (name, 0, -1) if name in self._shapes else self._place(name)
        known = (other for other in (target, prefix + target, target.removeprefix(prefix)) if other in self._shapes)
        return next(known, target), part, expert

    def _weight(self, name: str, target: str, tensors: Tensors) -> Tensor | QuantizedWeight:
        shape = self._shapes[target]
        sources = list(tensors.values())
        is_stack = "blocks" in tensors
        transposed = is_stack or isinstance(self._model.get_submodule(target.rpartition(".")[0]), Conv1D)
        experts = [tensors]
        if is_stack:
            experts = [dict(zip(tensors, own, strict=True)) for own in zip(*sources, strict=True)]
        depth = shape[-1 - transposed] if len(shape) > 1 else 0
        decoders = [self._scheme(own, depth, self._config) if depth else None for own in experts]
        if left := sorted(experts[0].keys() - {"weight"}):
            raise UnsupportedModelError(f"{name} in {self._location} has a {left[0]!r}, which is not supported.")
        if decoders[0] is None:
            if not holds_plain_values(tensors["weight"]) and target not in self._tables:
                raise ValueError(f"it is {tensors['weight'].dtype}, and has no scales")
            return tensors["weight"]
        label = f"{name} in {self._location}"
        if "weight" in experts[0]:
            raise UnsupportedModelError(f"{label} is there both quantized and plain. Remove the one that is stale.")
        matrices = [[Matrix(label, rows, depth, decode, sources)] for rows, decode in filter(None, decoders)]
        return QuantizedWeight(matrices, is_stack, transposed)

    def _fused(self, target: str, found: dict[tuple[int, int], Any]) -> Tensor | QuantizedWeight:
        """Experts are saved one by one, with gate and up apart. The model has one tensor for all."""
        if found.keys() == {(0, -1)}:
            return found[0, -1]
        if all(expert < 0 for _, expert in found):  # such as KDA's three convolutions
            pieces = [found[key] for key in sorted(found)]
            if all(isinstance(piece, Tensor) for piece in pieces):
                return torch.cat(pieces)
            return QuantizedWeight.concat(
                [QuantizedWeight.of_floats(target, p) if isinstance(p, Tensor) else p for p in pieces]
            )
        return stacked_experts(self._location, target, found)


def _key_of(weight: str, role: str) -> str:
    """Returns the file's name for one of a weight's tensors."""
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + role
    return weight if role == "weight" else f"{weight}_{role}"


def stacked_experts(location: str, target: str, found: dict[tuple[int, int], Any]) -> QuantizedWeight:
    """From matrices by their part of the fusion and their expert. Nothing is read."""
    counts = [max(numbers) + 1 for numbers in zip(*found, strict=True)]
    if len(found) != counts[0] * counts[1] or any(len(weight.shape) != 2 for weight in found.values()):
        raise CompileEngineError(f"{location} lacks some of the experts of {target}.")
    for key, weight in found.items():
        found[key] = QuantizedWeight.of_floats(target, weight) if isinstance(weight, Tensor) else weight
    experts = [[found[part, expert].matrices[0] for part in range(counts[0])] for expert in range(counts[1])]
    return QuantizedWeight(experts, is_stack=True)


def completed(state: State, meta_model: Any, needed: set[str], location: str) -> State:
    """With the tied weights that the file leaves out. Refuses one whose weights do not fit the model."""
    parameters = dict(meta_model.named_parameters(remove_duplicate=False))
    present = {id(parameter): state[name] for name, parameter in parameters.items() if name in state}
    state = {name: present[id(own)] for name, own in parameters.items() if id(own) in present} | state
    shapes = {name: tuple(tensor.shape) for name, tensor in meta_model.state_dict().items()}
    for name in sorted(needed & shapes.keys()):
        if name not in state or tuple(state[name].shape) != shapes[name]:
            found = (
                f"has the shape {list(state[name].shape)}, not {list(shapes[name])}" if name in state else "is missing"
            )
            raise CompileEngineError(f"{location} does not fit its config: {name} {found}.")
    return state


def uses_integers(state: State) -> bool:
    """Whether most of the quantized weights can take int8 activations."""
    samples = [weight.matrices[0].read(slice(1)) for weight in state.values() if isinstance(weight, QuantizedWeight)]
    votes = [codes.format.is_integer for codes in samples if codes.scale]
    return 2 * sum(votes) > len(votes)
