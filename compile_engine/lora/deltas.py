"""This module does PEFT's arithmetic: it turns the saved tensors of a matrix into what the ops apply."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compile_engine.hf.meta_model import takes_lora
from compile_engine.lora.files.config import PeftConfig
from compile_engine.lora.key_mapping import ParameterChange, SavedTensor, module_path
from compile_engine.lora.targets import FIXED_WEIGHT, Head, LoRATargets

_LORA_ROLES = {"down", "up", "up_bias", "embedding_down", "embedding_up", "magnitude"}
_ROLE_TERMS = {"magnitude": "lora_magnitude_vector", "up_bias": "bias of lora_B"}
NOT_TARGETED = "is for a module that the config does not target, so PEFT would ignore it"


class LoRADelta(NamedTuple):
    """A LoRADelta is what one adapter does to one matrix.

    Its fields have the names and the layouts of `ops.lora.Entry`. Matrices keep the dtype that they
    were saved in.
    """

    whole: Tensor | None = None  # a matrix that replaces the base model's
    down: Tensor | None = None
    up: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    scaling: float = 1

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {field: item for field, item in self._asdict().items() if isinstance(item, Tensor)}

    def map_outputs(self, select: Callable[[Tensor], Tensor]) -> "LoRADelta":
        """Returns a linear layer's delta for other outputs.

        `select` gets each tensor that depends on the outputs, with a row for each output.
        """
        selected: dict[str, Any] = {}
        for field, tensor in self.tensors.items():
            if field == "up":
                selected[field] = select(tensor.t()).t()
            elif field != "down":
                selected[field] = select(tensor)
        return self._replace(**selected)


def matrix_delta(
    name: str,
    change: ParameterChange | None,
    *,
    replacement: Tensor | None,
    scaling: float | None,
    config: PeftConfig,
    base: LoRATargets,
) -> LoRADelta | None:
    """Returns the delta of one parameter, or None if it is no matrix that the adapter changes.

    A `scaling` overrides the config's.
    """
    if not base.is_used(name):
        return None
    kind = base.kind_of(name)
    if replacement is not None and kind == "transposed":
        replacement = replacement.t()
    if change and not _LORA_ROLES.isdisjoint(change.tensors):
        return _lora_delta(name, change, replacement, scaling, config, base)
    if replacement is not None and kind is not None:
        return LoRADelta(whole=replacement)
    return None


def _lora_delta(
    name: str,
    change: ParameterChange,
    replacement: Tensor | None,
    scaling: float | None,
    config: PeftConfig,
    base: LoRATargets,
) -> LoRADelta:
    tensors = {role: saved for role, saved in change.tensors.items() if role in _LORA_ROLES}
    is_embedding = base.kind_of(name) == "embedding"
    _check_target(name, change, next(iter(tensors.values())), config, base)
    roles = lora_roles(is_embedding, has_magnitude=config.use_dora, has_bias=config.lora_bias)
    _check_roles(tensors, roles)

    pattern_names: Sequence[str] = change.module
    if adapts_bare_weight(name, change, config, base):
        pattern_names = [f"{module}.weight" for module in change.module]
    rank = config.rank(pattern_names)
    if scaling is None:
        scaling = config.scaling(pattern_names)

    out_features, in_features = base.features(name)
    down_role, up_role = roles[:2]
    down = tensors[down_role].values((rank, in_features))
    up = tensors[up_role].values((out_features, rank), scaling)
    head = base.parts[name][0].head

    bias = None
    if saved_bias := tensors.get("up_bias"):
        bias = saved_bias.values((out_features,)).float() * scaling
        if head and not head.side.takes_bias:
            raise saved_bias.error("needs expanded keys and values: load with disable_passes=['latent_attention']")

    scale = None
    if magnitude := tensors.get("magnitude"):
        weight = _dora_weight(name, replacement, base)
        norms = torch.addmm(weight, up.float(), down.float(), alpha=scaling).norm(dim=1)
        scale = magnitude.values((out_features,)) / norms
        magnitude.check_finite(scale)
        if head:
            replacement = weight  # `delta_for_head` folds the scale into it

    if is_embedding:
        down = down.t()
    return LoRADelta(whole=replacement, down=down, up=up.t(), scale=scale, bias=bias, scaling=scaling)


def _dora_weight(name: str, replacement: Tensor | None, base: LoRATargets) -> Tensor:
    """Returns the matrix whose rows DoRA normalizes, as [out, in] in float32."""
    kind = base.kind_of(name)
    if replacement is None:
        weight = base.read(name)
        is_transposed = kind != "linear"
    else:
        weight = replacement
        is_transposed = kind == "embedding"  # that of a transposed layer is [out, in] already
    if is_transposed:
        weight = weight.t()
    return weight.float()


def delta_for_head(delta: LoRADelta, head: Head) -> LoRADelta:
    """Returns what a delta of MLA's expanding matrix does to one head, once that matrix is absorbed."""
    delta = delta.map_outputs(lambda tensor: tensor[head.rows])
    if not head.side.of_keys:
        return delta
    # The key rows multiply the query transposed. DoRA's scale then comes first, and so is folded
    # in. A bias shifts all scores alike, which changes nothing.
    factor = 1 if delta.scale is None else delta.scale
    transposed = LoRADelta(up=delta.down, scaling=delta.scaling)
    if delta.whole is not None:
        transposed = transposed._replace(whole=delta.whole.t() * factor)
    if delta.up is not None:
        transposed = transposed._replace(down=delta.up * factor)
    return transposed


def adapts_bare_weight(name: str, change: ParameterChange, config: PeftConfig, base: LoRATargets) -> bool:
    """Returns whether PEFT adds the delta to the weight itself, and not to the layer's output.

    It does so for `target_parameters`, and for MoE routers, which were once linear layers.
    """
    if base.kind_of(name) != "linear":
        return False
    is_layer = isinstance(base.modules[module_path(name)], nn.Linear | nn.Embedding)
    return config.targets_weight(change.module) or not is_layer


def lora_roles(is_embedding: bool, has_magnitude: bool, has_bias: bool) -> list[str]:
    """Returns the roles of the tensors that a LoRA layer saves, with A and B first."""
    roles = ["down", "up"]
    if is_embedding:
        roles = ["embedding_down", "embedding_up"]
    if has_magnitude:
        roles.append("magnitude")
    if has_bias:
        roles.append("up_bias")
    return roles


def _check_target(
    name: str, change: ParameterChange, saved: SavedTensor, config: PeftConfig, base: LoRATargets
) -> None:
    """Refuses LoRA on a parameter where PEFT would not apply it, or where the graph cannot."""
    module = change.module
    if adapts_bare_weight(name, change, config, base):
        if config.use_dora or config.lora_bias:
            raise saved.error(f"adapts the bare weight of {module.in_model}, where PEFT has no use_dora or lora_bias")
    elif config.targets_weight(module):
        raise saved.error("is for one of target_parameters that the model does not use as a linear layer's weight")
    elif not takes_lora(base.modules[module_path(name)]):
        raise saved.error(f"adapts {module.in_model}, which is not a plain linear layer or embedding")
    if base.kind_of(name) is None:
        raise saved.error(FIXED_WEIGHT)
    is_targeted = config.targets(module) or config.targets_weight(module)
    follows_tied_weight = config.ties_weights and len(base.names.tied[name]) > 1
    if not is_targeted and not follows_tied_weight:
        raise saved.error(NOT_TARGETED)


def _check_roles(tensors: Mapping[str, SavedTensor], roles: Sequence[str]) -> None:
    """Refuses a layer whose tensors are not exactly those that the config calls for."""
    for role, saved in tensors.items():
        if role not in roles:
            raise saved.error("does not fit the kind of module, or the config's use_dora and lora_bias")
    for role in roles:
        if role not in tensors:
            present = next(iter(tensors.values()))
            raise present.error(f"lacks its {_ROLE_TERMS.get(role, 'other matrix')}")
