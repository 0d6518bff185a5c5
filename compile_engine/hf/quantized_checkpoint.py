"""This module reads a quantized safetensors checkpoint by the meta model's names.

transformers' own loader would dequantize it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from compile_engine.errors import CompileEngineError, UnsupportedModelError
from compile_engine.hf.files.malformed import reason_for
from compile_engine.hf.files.mlx_layout import as_transformers_saves
from compile_engine.hf.private import FusionPlace, fusion_places
from compile_engine.hf.unread_tensors import CheckpointKeys, is_harmless
from compile_engine.hf.weight_state import AnyWeight, as_quantized, stacked_experts, state_shapes
from compile_engine.quant.schemes import Tensors, scheme_for, unstacked
from compile_engine.quant.weight import Matrix, QuantizedWeight, State, holds_plain_values

# A quantized weight is several tensors, each with a role, such as `qweight` or `scales`.
_BITSANDBYTES_KEY = re.compile(r"(.*)\.(weight\.(?:quant_state\.)?\w+)")  # Its roles have dots.
# A stack of experts is a parameter and no module, so its roles follow an underscore.
_STACK_KEY = re.compile(r"(.*_proj)_(blocks|scales|scale_inv|scale|weight_scale(?:_2|_inv)?)")
_SINGLE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_STACK_ROLES = {"scale_inv": "weight_scale_inv", "scale": "weight_scale"}
_ACTIVATION_SCALES = re.compile(r"(.*)\.(?:act|act_fn|activation_fn|gelu_impl)\.scales")
_MODULE_KEY = re.compile(r"(.*)\.(\w+)")
_MATRIX_ROLE = re.compile(r"weight.*|qweight|qzeros|g_idx|scales|biases|blocks")


class QuantizedCheckpoint:
    def __init__(self, location: str, files: Sequence[Path], settings: Mapping[str, Any], meta_model: Any) -> None:
        """Takes the `settings` that `quantization_settings` has checked."""
        self._location = location
        self._files = files
        self._model = meta_model
        self._settings = settings
        self._scheme = scheme_for(settings)
        self._fusion_place = fusion_places(meta_model)
        self._shapes = state_shapes(meta_model)
        buffers = meta_model.named_buffers()
        self._integer_buffers = {name for name, buffer in buffers if not buffer.is_floating_point()}

    def read(self) -> State:
        """Returns the state with its tensors mapped. Nothing is decoded yet."""
        parts: dict[str, dict[FusionPlace, AnyWeight]] = defaultdict(dict)
        unplaced: dict[str, Tensor] = {}
        weights = self._tensors_by_weight()
        if self._settings.get("quant_method") == "mlx":
            config = self._model.config
            text_config = config.get_text_config(decoder=True)
            weights = as_transformers_saves(weights, text_config.model_type, is_multimodal=text_config is not config)
        exchanged = self._exchanged_experts(weights)
        for name, tensors in weights.items():
            place = self._place_of(name)
            if place.parameter not in self._shapes:
                unplaced |= {_join_key(name, role): tensor for role, tensor in tensors.items()}
                continue
            is_exchanged = place.parameter.rpartition(".")[0] in exchanged
            try:
                parts[place.parameter][place] = self._weight(name, place.parameter, tensors, is_exchanged)
            except (LookupError, ValueError, TypeError, RuntimeError, ArithmeticError) as error:
                raise CompileEngineError(f"{name} in {self._location} is inconsistent: {reason_for(error)}.") from None
        if self._settings.get("quant_method") == "awq":
            self._fold_activation_scales(parts, unplaced)
        if unread := CheckpointKeys(self._model).first_unread(unplaced, self._shapes, unplaced.__getitem__):
            raise UnsupportedModelError(
                f"{self._location} has {unread}, which is no part of its model or scheme as we know them."
            )
        return {parameter: self._fused(parameter, weights) for parameter, weights in parts.items()}

    def _fold_activation_scales(self, parts: dict[str, dict[FusionPlace, AnyWeight]], unplaced: Tensors) -> None:
        """Takes out the scales by which AWQ divides an MLP's activation, and divides the next matrix by them."""
        for key in list(unplaced):
            match = _ACTIVATION_SCALES.fullmatch(key)
            if not match:
                continue
            scales = unplaced[key].float().flatten()
            siblings = [name for name in parts if name.removesuffix(".weight").rpartition(".")[0] == match[1]]
            readers = [name for name in siblings if self._shapes[name][1:] == scales.shape]
            if len(readers) != 1:
                continue
            del unplaced[key]
            if (scales != 1).any():
                place = FusionPlace(readers[0])
                weight = as_quantized(readers[0], parts[readers[0]][place])
                parts[readers[0]][place] = weight.map(partial(Matrix.divided, divisors=scales))

    def _tensors_by_weight(self) -> dict[str, Tensors]:
        weights: dict[str, Tensors] = defaultdict(dict)
        for file in self._files:
            try:
                with safe_open(file, "pt") as tensors:
                    for key in tensors.keys():  # noqa: SIM118 (not a dict)
                        if not is_harmless(key):
                            name, role = _split_key(key)
                            weights[name][role] = tensors.get_tensor(key)
            except (SafetensorError, OSError) as error:
                raise CompileEngineError(f"{file} is not a whole safetensors file: {error}") from None
        return weights

    def _place_of(self, name: str) -> FusionPlace:
        """Finds a weight's parameter. The file may have or lack the prefix of the model's body."""
        if name in self._shapes:
            return FusionPlace(name)
        place = self._fusion_place(name)
        if single := _SINGLE_EXPERT.fullmatch(place.parameter):
            place = self._place_of_expert(*single.groups()) or place
        prefix = f"{self._model.base_model_prefix}."
        for parameter in (place.parameter, prefix + place.parameter, place.parameter.removeprefix(prefix)):
            if parameter in self._shapes:
                return place._replace(parameter=parameter)
        return place

    def _place_of_expert(self, path: str, number: str, projection: str) -> FusionPlace | None:
        """Places an expert that a quantizer has saved by itself, though the model's own files have them stacked."""
        with suppress(AttributeError):
            experts = self._model.get_submodule(path)
            if experts.is_concatenated and not experts.is_transposed:
                parameter = "down_proj" if projection == "down" else "gate_up_proj"
                return FusionPlace(f"{path}.{parameter}", part=int(projection == "up"), expert=int(number))
        return None

    def _exchanged_experts(self, weights: dict[str, Tensors]) -> set[str]:
        """Returns the modules whose stacks the files hold with the last two dimensions exchanged.

        One of a module's stacks may be square, and then only the other shows it.
        """
        modules = set()
        for name, tensors in weights.items():
            if "weight" in tensors and tensors["weight"].dim() == 3:
                parameter = self._place_of(name).parameter
                shape = tuple(self._shapes.get(parameter, ()))
                if tensors["weight"].shape != shape and tensors["weight"].mT.shape == shape:
                    modules.add(parameter.rpartition(".")[0])
        return modules

    def _weight(self, name: str, parameter: str, tensors: Tensors, is_exchanged: bool) -> AnyWeight:
        """Makes one weight of its tensors.

        The scheme takes those that it uses out of the dict that it is given.
        """
        label = f"{name} in {self._location}"
        shape = self._shapes[parameter]
        sources = list(tensors.values())
        module = self._model.get_submodule(parameter.rpartition(".")[0])
        is_packed_stack = "blocks" in tensors  # gpt-oss saves all experts in one tensor.
        is_scaled_stack = len(shape) == 3 and len(tensors) > 1 and "weight" in tensors and tensors["weight"].dim() == 3
        is_stack = is_packed_stack or is_scaled_stack
        transposed = is_packed_stack or isinstance(module, Conv1D)
        tensors_by_expert = [tensors]
        if is_stack:
            tensors_by_expert = _by_expert(tensors, shape[0])
        if is_scaled_stack:
            transposed = getattr(module, "is_transposed", False)
            if transposed != is_exchanged:
                tensors_by_expert = list(map(_transposed, tensors_by_expert))

        in_features = 0
        if len(shape) > 1:
            in_features = shape[-2] if transposed else shape[-1]
        decoders = []
        if in_features:
            decoders = [self._scheme(expert, in_features, self._settings) for expert in tensors_by_expert]
        unused_roles = tensors_by_expert[0].keys()
        if unknown_roles := sorted(unused_roles - {"weight"}):
            raise UnsupportedModelError(f"{label} has a {unknown_roles[0]!r}, which is not supported.")

        if not decoders or decoders[0] is None:
            plain = tensors["weight"].mT if is_exchanged and len(shape) == 3 else tensors["weight"]
            if not holds_plain_values(plain) and parameter not in self._integer_buffers:
                raise ValueError(f"it is {plain.dtype}, and has no scales")
            return plain
        if "weight" in unused_roles:
            raise UnsupportedModelError(f"{label} is there both quantized and plain. Remove the one that is stale.")
        experts = []
        for rows, decode in filter(None, decoders):
            matrix = Matrix(
                label=label,
                out_features=rows,
                in_features=in_features,
                decode=decode,
                sources=sources,
            )
            experts.append([matrix])
        return QuantizedWeight(experts, is_stack, transposed)

    def _fused(self, parameter: str, parts: dict[FusionPlace, AnyWeight]) -> AnyWeight:
        """Joins the weights that the files hold apart and the model holds in one parameter."""
        if any(place.expert is not None for place in parts):
            return stacked_experts(self._location, parameter, parts)
        if parts.keys() == {FusionPlace(parameter)}:
            return parts[FusionPlace(parameter)]
        # These are concatenated, like the three convolutions of Kimi delta attention.
        weights = [parts[place] for place in sorted(parts, key=lambda place: place.part)]
        plain = [weight for weight in weights if isinstance(weight, Tensor)]
        if len(plain) == len(weights):
            return torch.cat(plain)
        return QuantizedWeight.concat([as_quantized(parameter, weight) for weight in weights])


def _by_expert(tensors: Tensors, num_experts: int) -> list[Tensors]:
    """Splits a stack's tensors. One number serves all experts."""
    shared = {role: tensor.reshape(()).expand(num_experts) for role, tensor in tensors.items() if tensor.numel() == 1}
    return unstacked(tensors | shared)


def _transposed(tensors: Tensors) -> Tensors:
    """Turns the tensors of an `[in, out]` matrix into those of `[out, in]`."""
    if tensors["weight"].dtype not in (torch.int8, torch.float8_e4m3fn):
        raise ValueError("its codes are packed along the output features")
    return {role: tensor.mT if tensor.dim() == 2 else tensor for role, tensor in tensors.items()}


def _split_key(key: str) -> tuple[str, str]:
    """Returns the name of the weight that a file's tensor belongs to, and the tensor's role in it."""
    if match := _BITSANDBYTES_KEY.fullmatch(key):
        return f"{match[1]}.weight", match[2]
    if match := _STACK_KEY.fullmatch(key):
        return match[1], _STACK_ROLES.get(match[2], match[2])
    match = _MODULE_KEY.fullmatch(key)
    if match and _MATRIX_ROLE.fullmatch(match[2]):
        return f"{match[1]}.weight", match[2]
    return key, "weight"


def _join_key(name: str, role: str) -> str:
    """Undoes `_split_key`."""
    if name.endswith(".weight"):
        return name.removesuffix("weight") + role
    if role == "weight":
        return name
    return f"{name}_{role}"
