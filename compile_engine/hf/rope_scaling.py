"""This module applies a RoPE scaling other than the model's own: an adapter's, or `long_context`.

A bad scaling raises ValueError with the end of a sentence, in which "they" are its parameters.
"""

import copy
import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compile_engine.errors import first_line
from compile_engine.hf.meta_model import meta_model_like
from compile_engine.hf.private import names_in
from compile_engine.hf.rope import RopeModule, table_lengths, trained_length
from compile_engine.hf.trace.fingerprint import module_settings
from compile_engine.runner.rope_cache import MAX_LENGTH
from compile_engine.validation import Range, check_bool

MAX_FACTOR = 1024
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class _ScalingType(NamedTuple):
    """A _ScalingType lists the parameters of one `rope_type`."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_SCALING_TYPES = {
    "default": _ScalingType(),
    "linear": _ScalingType(("factor",), (_ORIGINAL_LENGTH,)),
    "dynamic": _ScalingType(("factor",), (_ORIGINAL_LENGTH,)),
    "yarn": _ScalingType(
        ("factor",),
        (_ORIGINAL_LENGTH, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "llama3": _ScalingType(("factor", "low_freq_factor", "high_freq_factor"), (_ORIGINAL_LENGTH,)),
    "longrope": _ScalingType(("short_factor", "long_factor"), (_ORIGINAL_LENGTH, "factor", "attention_factor")),
}
_SCALING_PARAMETERS = {name for known in _SCALING_TYPES.values() for name in known.required + known.optional}

# These are RoPE parameters by layer type. A model with one kind of layer has the layer type None.
_ParametersByLayerType = Mapping[Any, Mapping[str, Any]]


@dataclass(frozen=True)
class RopeScaling:
    """A RopeScaling holds all that its tables are made from, and so its length limit too."""

    rope_modules: tuple[RopeModule, ...]
    lengths: tuple[int, ...]  # See `table_lengths`.
    config: Any  # This is the model's config, with this scaling.


def parameters_in(config: Mapping[str, Any]) -> Any:
    """Returns the RoPE parameters of a config.json or the like, in whichever spelling it has them, or None."""
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config.get("rope_theta") is not None and isinstance(parameters, Mapping):
        return {"rope_theta": config["rope_theta"], **parameters}
    return parameters or None


def scaling_type(rope_modules: Sequence[RopeModule]) -> str | None:
    """Returns the `rope_type` of a model that is scaled as it comes, and None for any other."""
    for rope in rope_modules:
        rope_type = rope.parameters["rope_type"]
        if rope_type in _SCALING_TYPES and rope_type != "default":
            return rope_type
    return None


def linear_for(meta_model: Any, rope_modules: Sequence[RopeModule], context_length: Any) -> dict[str, Any] | None:
    """Returns the scaling that an adapter's `context_length` stands for, or None if the model is long enough."""
    Range(int, 1, MAX_LENGTH).check("context_length", context_length)
    factor = math.ceil(context_length / trained_length(meta_model.config.get_text_config(decoder=True)))
    if factor <= 1:
        return None
    if rope_type := scaling_type(rope_modules):
        raise ValueError(f"context_length would replace the model's own {rope_type} scaling; state rope_parameters")
    return {"rope_type": "linear", "factor": float(factor)}


def rescale(
    meta_model: Any, rope_modules: Sequence[RopeModule], parameters: Any, stated_length: Any = None
) -> RopeScaling:
    """Checks the RoPE `parameters` that a user or a file gave, and builds the model's RoPE modules with them.

    `stated_length` is the `max_position_embeddings` of the config that they come from,
    if it has one.
    """
    if not rope_modules:
        raise ValueError(f"{type(meta_model).__name__} has no rotary embedding to scale")
    if isinstance(parameters, Mapping) and ("rope_scaling" in parameters or "rope_parameters" in parameters):
        parameters = parameters_in(parameters)
    if not isinstance(parameters, Mapping) or not parameters:
        raise ValueError(f"they must be like {{'rope_type': 'linear', 'factor': 4}}, not {reprlib.repr(parameters)}")
    if stated_length is not None:
        Range(int, 2, MAX_LENGTH).check("max_position_embeddings", stated_length)

    text_config = meta_model.config.get_text_config(decoder=True)
    trained = trained_length(text_config)
    length = stated_length or trained
    original_length = getattr(text_config, _ORIGINAL_LENGTH, None) or length
    current = {rope.layer_type: rope.parameters for rope in rope_modules}
    changes = {
        layer_type: _merge_parameters(current[layer_type], requested, original_length)
        for layer_type, requested in _by_layer_type(parameters, current).items()
    }

    # A config may state the length before linear scaling, or after it.
    unscaled = {_ORIGINAL_LENGTH: min(trained, length)}
    lengths_by_type = [table_lengths(unscaled | change, length) for change in changes.values()]
    limit = max(lengths[-1] for lengths in lengths_by_type)
    if limit > MAX_LENGTH:
        raise ValueError(f"they give a length of {limit} tokens, and the most is {MAX_LENGTH}")
    switch_points = sorted({lengths[0] for lengths in lengths_by_type if len(lengths) > 1})

    scaled_modules = tuple(_scaled_module(rope, changes, length) for rope in rope_modules)
    _check_only_angles_change(meta_model, rope_modules, changes, trained)
    return RopeScaling(
        rope_modules=scaled_modules,
        lengths=(*switch_points, limit),
        config=_changed_config(meta_model.config, changes, length),
    )


def _by_layer_type(parameters: Mapping[str, Any], current: _ParametersByLayerType) -> _ParametersByLayerType:
    """Returns the requested parameters for each layer type that they change."""
    names_layer_types = any(isinstance(value, Mapping) for value in parameters.values())
    if not names_layer_types:
        # As in transformers, they are then for the layers that see the whole context.
        if "full_attention" in current:
            return {"full_attention": parameters}
        return dict.fromkeys(current, parameters)

    requested = {key: value for key, value in parameters.items() if value is not None and key != "rope_theta"}
    for layer_type, value in requested.items():
        if layer_type not in current or not isinstance(value, Mapping):
            raise ValueError(f"the model has no rotary table for a layer type {reprlib.repr(layer_type)}")
    return requested


def _merge_parameters(current: Mapping[str, Any], requested: Mapping[str, Any], original_length: int) -> dict[str, Any]:
    """Lays the requested parameters over the model's.

    Naming a type replaces the model's scaling, and inherits the rest, such as theta.
    """
    change = {name: value for name, value in requested.items() if value is not None and name != "finetuned"}
    older_spelling = change.pop("type", None)
    named_type = change.pop("rope_type", older_spelling)
    inherited = {name: value for name, value in current.items() if name != "type"}
    if named_type:
        inherited = {name: value for name, value in inherited.items() if name not in _SCALING_PARAMETERS}

    rope_type = named_type or current["rope_type"]
    if named_type == "su":  # This is Phi-3's first name for it.
        rope_type = "longrope"
    keeps_type = rope_type == current.get("rope_type")
    if not isinstance(rope_type, str) or (rope_type not in _SCALING_TYPES and not keeps_type):
        raise ValueError(f"rope_type must be one of {', '.join(_SCALING_TYPES)}, not {reprlib.repr(rope_type)}")

    known = _SCALING_TYPES.get(rope_type, _ScalingType())
    allowed = {*known.required, *known.optional, *inherited, "rope_theta", "partial_rotary_factor"}
    for name, value in change.items():
        if value == current.get(name):
            continue
        if name not in allowed:
            raise ValueError(f"{reprlib.repr(name)} is not a parameter of rope_type {rope_type!r}")
        _check_parameter(name, value)

    merged = inherited | change | {"rope_type": rope_type}
    for name in known.required:
        if name not in merged:
            raise ValueError(f"rope_type {rope_type!r} needs {name}")
    if rope_type in ("yarn", "llama3", "longrope"):
        if keeps_type:
            original_length = current.get(_ORIGINAL_LENGTH) or original_length
        merged.setdefault(_ORIGINAL_LENGTH, original_length)
    return merged


def _check_parameter(name: str, value: Any) -> None:
    if name == "factor":
        Range(float, 1, MAX_FACTOR).check(name, value)
    elif name == _ORIGINAL_LENGTH:
        Range(int, 2, MAX_LENGTH).check(name, value)
    elif name == "truncate":
        check_bool(name, value)
    elif name == "rope_theta":
        _check_numbers(name, value, Range(float, 1, 1e15))
    elif name.startswith("mscale"):
        _check_numbers(name, value, Range(float, 0, 1e6))
    else:
        _check_numbers(name, value, Range(float, 1e-6, 1e6))


def _check_numbers(name: str, value: Any, allowed: Range) -> None:
    numbers = value if isinstance(value, list | tuple) else [value]
    for number in numbers:
        allowed.check(name, number)


def _changed_config(config: Any, changes: _ParametersByLayerType, length: int) -> Any:
    config = copy.deepcopy(config)
    text_config = config.get_text_config(decoder=True)
    text_config.max_position_embeddings = length
    if None not in changes:
        text_config.rope_parameters = copy.deepcopy({**text_config.rope_parameters, **changes})
        return config
    parameters = changes[None]
    text_config.rope_parameters = copy.deepcopy(parameters)
    # Where a config has this beside its RoPE parameters, it wins over them.
    if hasattr(text_config, _ORIGINAL_LENGTH) and _ORIGINAL_LENGTH in parameters:
        setattr(text_config, _ORIGINAL_LENGTH, parameters[_ORIGINAL_LENGTH])
    return config


def _scaled_module(rope: RopeModule, changes: _ParametersByLayerType, length: int) -> RopeModule:
    if rope.layer_type not in changes:
        return rope
    try:
        module = type(rope.module)(_changed_config(rope.module.config, changes, length))
        scaled = dataclasses.replace(rope, module=module)
        samples = [scaled.rows(count=2, length=2), scaled.rows(count=2, length=MAX_LENGTH)]
    except Exception as error:  # transformers raises many kinds.
        raise ValueError(f"transformers cannot build them: {first_line(error)}") from None
    expected_shape = rope.rows(count=2, length=2).shape
    if any(rows.shape != expected_shape or not rows.isfinite().all() for rows in samples):
        raise ValueError("they give angles that are not finite, or another number of them than the model rotates")
    return scaled


def _check_only_angles_change(
    meta_model: Any, rope_modules: Sequence[RopeModule], changes: _ParametersByLayerType, trained: int
) -> None:
    """Refuses a scaling from which the model would also derive its attention's scale, since that is compiled in."""
    rope_classes = {type(rope.module) for rope in rope_modules}
    other_classes = {type(module) for module in meta_model.modules()} - rope_classes
    reader_classes = set(filter(_reads_rope_parameters, other_classes))
    if not reader_classes:
        return

    changed_names = set()
    for rope in rope_modules:
        old = rope.parameters
        new = changes.get(rope.layer_type, old)
        changed_names |= {name for name in old.keys() | new.keys() if new.get(name) != old.get(name)}

    plain_model = meta_model_like(meta_model, meta_model.config)
    scaled_model = meta_model_like(meta_model, _changed_config(meta_model.config, changes, trained))
    for path, module in plain_model.named_modules():
        if type(module) not in reader_classes:
            continue
        reads_a_change = bool(changed_names & names_in(type(module).forward))
        if reads_a_change or module_settings(module) != module_settings(scaled_model.get_submodule(path)):
            raise ValueError(f"they would change {type(module).__name__} itself, which all requests share")


def _reads_rope_parameters(module_class: Any) -> bool:
    return "rope_parameters" in names_in(module_class.__init__) | names_in(module_class.forward)
