"""This module finds an adapter's RoPE scaling, and so its context length."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compile_engine.errors import AdapterError
from compile_engine.hf.rope import RopeModule, trained_length
from compile_engine.hf.rope_scaling import RopeScaling, linear_for, parameters_in, rescale, scaling_type
from compile_engine.lora.files.checkpoint import LoRACheckpoint


class LoRARope(NamedTuple):
    scaling: RopeScaling
    limit: int  # the adapter's context length, which is at most the scaling's last length


def rope_of(
    checkpoint: LoRACheckpoint, rope_parameters: Any, meta_model: Any, rope_modules: Sequence[RopeModule]
) -> LoRARope | None:
    """Returns the adapter's RoPE scaling, or None if it has the model's.

    The first of these that states one decides: the argument `rope_parameters`, the adapter's
    config, a config.json beside it, and the adapter's `context_length`.
    """
    config = checkpoint.config
    label = "rope_parameters"  # where the parameters that are being read come from
    try:
        if rope_parameters is not None:
            return _at_full_length(rescale(meta_model, rope_modules, rope_parameters))

        label = checkpoint.config_label
        if parameters := _adapter_parameters(config, rope_modules):
            length = config.get("max_position_embeddings")
            return _at_full_length(rescale(meta_model, rope_modules, parameters, length))

        label = checkpoint.model_config_label
        if scaling := _scaling_in_model_config(checkpoint.model_config, meta_model, rope_modules):
            return _at_full_length(scaling)

        label = checkpoint.config_label
        return _for_context_length(config.get("context_length"), meta_model, rope_modules)
    except ValueError as error:
        reason = str(error).rstrip(".")
        raise AdapterError(f"{label}: the RoPE parameters cannot be used: {reason}.") from None


def _at_full_length(scaling: RopeScaling) -> LoRARope:
    return LoRARope(scaling, limit=scaling.lengths[-1])


def _adapter_parameters(config: Mapping[str, Any], rope_modules: Sequence[RopeModule]) -> Any:
    """Returns the RoPE parameters in the adapter's config.

    A lone `rope_theta` must not hide `context_length`.
    """
    parameters = parameters_in(config)
    if config.get("context_length") is None or config.get("rope_scaling") or config.get("rope_parameters"):
        return parameters
    if parameters and rope_modules and parameters["rope_theta"] != _model_theta(rope_modules):
        raise ValueError("rope_theta and context_length are two ways to a longer context; state rope_parameters")
    return None


def _for_context_length(length: Any, meta_model: Any, rope_modules: Sequence[RopeModule]) -> LoRARope | None:
    if length is None:
        return None
    parameters = linear_for(meta_model, rope_modules, length)
    if not parameters or not length:
        return None
    return LoRARope(rescale(meta_model, rope_modules, parameters), limit=length)


def _scaling_in_model_config(
    model_config: Mapping[str, Any], meta_model: Any, rope_modules: Sequence[RopeModule]
) -> RopeScaling | None:
    """Returns the scaling in a config.json beside the adapter.

    Trainers also save a plain copy of the model's config there, which gives None.
    """
    config = model_config.get("text_config") or model_config
    if not isinstance(config, dict) or not rope_modules:
        return None
    parameters = _model_config_parameters(config, rope_modules)
    length = config.get("max_position_embeddings")
    model_length = trained_length(meta_model.config.get_text_config(decoder=True))
    if not parameters:
        if length in (None, model_length):
            return None
        parameters = {"rope_theta": _model_theta(rope_modules)}

    scaling = rescale(meta_model, rope_modules, parameters, length)
    is_unchanged = list(map(_comparable, scaling.rope_modules)) == list(map(_comparable, rope_modules))
    if is_unchanged and (length or model_length) <= model_length:
        return None
    return scaling


def _model_config_parameters(config: dict[str, Any], rope_modules: Sequence[RopeModule]) -> Any:
    parameters = parameters_in(config)
    # `"rope_scaling": null` is the older way to say that there is no scaling.
    says_unscaled = "rope_scaling" in config and config["rope_scaling"] is None
    if says_unscaled and not config.get("rope_parameters") and scaling_type(rope_modules):
        parameters = {"rope_type": "default", **(parameters or {})}
    original_length = config.get("original_max_position_embeddings")
    if original_length and isinstance(parameters, dict) and "long_factor" in parameters:
        parameters = parameters | {"original_max_position_embeddings": original_length}
    return parameters


def _model_theta(rope_modules: Sequence[RopeModule]) -> Any:
    """Returns the `rope_theta` of the model's full-attention layers, or else of its first RoPE module."""
    for rope in rope_modules:
        if rope.layer_type == "full_attention":
            return rope.parameters["rope_theta"]
    return rope_modules[0].parameters["rope_theta"]


def _comparable(rope: RopeModule) -> dict[str, Any]:
    """Returns the parameters that are set, without `type`, which is an old spelling of `rope_type`."""
    return {name: value for name, value in rope.parameters.items() if name != "type" and value is not None}
