"""An adapter's context length: which RoPE scaling it has, and where that is written."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compile_engine.errors import AdapterError
from compile_engine.hf.rope import RopeModule, trained_length
from compile_engine.hf.rope_scaling import RopeScaling, linear_for, parameters_in, rescale, scaling_type
from compile_engine.lora.files.checkpoint import LoRACheckpoint


class LoRARope(NamedTuple):
    scaling: RopeScaling
    limit: int  # at most the scaling's last length


def rope_of(saved: LoRACheckpoint, given: Any, meta_model: Any, rope_modules: Sequence[RopeModule]) -> LoRARope | None:
    """From the argument, the adapter's config, a config.json beside it, or `context_length`. None means the model's."""
    label = "rope_parameters"
    try:
        if given is not None:
            return _whole(rescale(meta_model, rope_modules, given))
        label = saved.config_label
        if own := _own(saved.config, rope_modules):
            return _whole(rescale(meta_model, rope_modules, own, saved.config.get("max_position_embeddings")))
        label = saved.model_config_label
        if beside := _beside(saved, meta_model, rope_modules):
            return _whole(beside)
        label = saved.config_label
        length = saved.config.get("context_length")
        linear = None if length is None else linear_for(meta_model, rope_modules, length)
        return LoRARope(rescale(meta_model, rope_modules, linear), length) if linear and length else None
    except ValueError as error:
        raise AdapterError(f"{label}: the RoPE parameters cannot be used: {str(error).rstrip('.')}.") from None


def _own(config: Mapping[str, Any], rope_modules: Sequence[RopeModule]) -> Any:
    """A lone `rope_theta` must not hide `context_length`."""
    given = parameters_in(config)
    if config.get("context_length") is None or config.get("rope_scaling") or config.get("rope_parameters"):
        return given
    if given and rope_modules and given["rope_theta"] != _theta(rope_modules):
        raise ValueError("rope_theta and context_length are two ways to a longer context; state rope_parameters")
    return None


def _whole(scaling: RopeScaling) -> LoRARope:
    return LoRARope(scaling, scaling.lengths[-1])


def _beside(saved: LoRACheckpoint, meta_model: Any, rope_modules: Sequence[RopeModule]) -> RopeScaling | None:
    """Trainers also save a plain copy of the model's config, which says nothing."""
    config = saved.model_config.get("text_config") or saved.model_config
    if not isinstance(config, dict) or not rope_modules:
        return None
    given = parameters_in(config)
    length = config.get("max_position_embeddings")
    if config.get("rope_scaling", ...) is None and not config.get("rope_parameters") and scaling_type(rope_modules):
        given = {"rope_type": "default", **(given or {})}  # the older way to say that it has none
    if isinstance(given, dict) and (original := config.get("original_max_position_embeddings")):
        given = given | {"original_max_position_embeddings": original} if "long_factor" in given else given
    trained = trained_length(meta_model.config.get_text_config(decoder=True))
    if not given and length in (None, trained):
        return None
    scaling = rescale(meta_model, rope_modules, given or {"rope_theta": _theta(rope_modules)}, length)
    same = all(_without_type(a) == _without_type(b) for a, b in zip(scaling.rope_modules, rope_modules, strict=True))
    return None if same and (length or trained) <= trained else scaling


def _theta(rope_modules: Sequence[RopeModule]) -> Any:
    rope = next((rope for rope in rope_modules if rope.layer_type == "full_attention"), rope_modules[0])
    return rope.parameters["rope_theta"]


def _without_type(rope: RopeModule) -> dict[str, Any]:
    """`type` is an old spelling of `rope_type`."""
    return {name: value for name, value in rope.parameters.items() if name != "type" and value is not None}
