"""A RoPE scaling other than the model's own: an adapter's, or `long_context`. Bad ones raise ValueError."""

import copy
import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from compile_engine.errors import first_line
from compile_engine.hf.meta_model import meta_model_like
from compile_engine.hf.private import names_in
from compile_engine.hf.rope import RopeModule, table_lengths, trained_length
from compile_engine.hf.trace.fingerprint import module_settings
from compile_engine.runner.rope_cache import MAX_LENGTH
from compile_engine.validation import Range, check_bool

MAX_FACTOR = 1024
_ORIGINAL = "original_max_position_embeddings"
_YARN = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# For each type: the parameters that it needs, and those that it may have.
_TYPES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), (_ORIGINAL,)),
    "dynamic": (("factor",), (_ORIGINAL,)),
    "yarn": (("factor",), (_ORIGINAL, *_YARN)),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (_ORIGINAL,)),
    "longrope": (("short_factor", "long_factor"), (_ORIGINAL, "factor", "attention_factor")),
}
_OF_A_TYPE = {name for needed, optional in _TYPES.values() for name in (*needed, *optional)}
_Changes = Mapping[Any, Mapping[str, Any]]  # new RoPE parameters, by layer type


@dataclass(frozen=True)
class RopeScaling:
    """All that its tables are made from, and so its length limit too."""

    rope_modules: tuple[RopeModule, ...]
    lengths: tuple[int, ...]  # see table_lengths
    config: Any  # the model's, with this scaling


def parameters_in(config: Mapping[str, Any]) -> Any:
    """The RoPE parameters of a config.json or the like, in whichever spelling it has them, or None."""
    given = config.get("rope_scaling") or config.get("rope_parameters")
    if config.get("rope_theta") is None or not isinstance(given or {}, Mapping):
        return given or None
    return {"rope_theta": config["rope_theta"], **(given or {})}


def rescale(meta_model: Any, rope_modules: Sequence[RopeModule], given: Any, stated_length: Any = None) -> RopeScaling:
    """`stated_length` is the `max_position_embeddings` of the config that `given` comes from, if it has one."""
    if not rope_modules:
        raise ValueError(f"{type(meta_model).__name__} has no rotary embedding to scale")
    if isinstance(given, Mapping) and {"rope_scaling", "rope_parameters"} & set(given):
        given = parameters_in(given)
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"they must be like {{'rope_type': 'linear', 'factor': 4}}, not {reprlib.repr(given)}")
    trained = trained_length(meta_model.config.get_text_config(decoder=True))
    if stated_length is not None:
        Range(int, 2, MAX_LENGTH).check("max_position_embeddings", stated_length)
    length = stated_length or trained
    original = getattr(meta_model.config.get_text_config(decoder=True), _ORIGINAL, None) or length
    changes = {kind: _merged(own, change, original) for kind, own, change in _by_layer_type(rope_modules, given)}
    # A config may state the length before linear scaling, or after it.
    per_type = [table_lengths({_ORIGINAL: min(trained, length), **change}, length) for change in changes.values()]
    limit = max(own[-1] for own in per_type)
    if limit > MAX_LENGTH:
        raise ValueError(f"they give a length of {limit} tokens, and the most is {MAX_LENGTH}")
    scaled = tuple(_rebuilt(rope, changes, length) for rope in rope_modules)
    _check_only_angles_change(meta_model, rope_modules, changes, trained)
    lengths = (*sorted({own[0] for own in per_type if len(own) > 1}), limit)
    return RopeScaling(scaled, lengths, _changed_config(meta_model.config, changes, length))


def _by_layer_type(rope_modules: Sequence[RopeModule], given: Mapping[str, Any]) -> list[tuple[Any, Any, Any]]:
    """Parameters that name no layer type are for the layers that see the whole context, as in transformers."""
    own = {rope.layer_type: rope.parameters for rope in rope_modules}
    if any(isinstance(value, Mapping) for value in given.values()):
        named = {kind: value for kind, value in given.items() if value is not None and kind != "rope_theta"}
        if unknown := [kind for kind, value in named.items() if kind not in own or not isinstance(value, Mapping)]:
            raise ValueError(f"the model has no rotary table for a layer type {reprlib.repr(unknown[0])}")
        return [(kind, own[kind], value) for kind, value in named.items()]
    return [(kind, own[kind], given) for kind in (["full_attention"] if "full_attention" in own else own)]


def _merged(own: Mapping[str, Any], given: Mapping[str, Any], original: int) -> dict[str, Any]:
    """A change of type replaces the model's scaling, and inherits the rest, such as theta."""
    change = {name: value for name, value in given.items() if value is not None and name != "finetuned"}
    kind = change.pop("rope_type", change.pop("type", None))
    kept = {name: value for name, value in own.items() if name != "type" and not (kind and name in _OF_A_TYPE)}
    kind = "longrope" if kind == "su" else kind or own["rope_type"]
    if not isinstance(kind, str) or (kind not in _TYPES and kind != own["rope_type"]):
        raise ValueError(f"rope_type must be one of {', '.join(_TYPES)}, not {reprlib.repr(kind)}")
    needed, optional = _TYPES.get(kind, ((), ()))
    for name, value in change.items():
        if name not in (*needed, *optional, *kept, "rope_theta", "partial_rotary_factor") or name == "rope_type":
            if value != own.get(name):
                raise ValueError(f"{reprlib.repr(name)} is not a parameter of rope_type {kind!r}")
        elif value != own.get(name):
            _check(name, value)
    merged = kept | change | {"rope_type": kind}
    if missing := [name for name in needed if name not in merged]:
        raise ValueError(f"rope_type {kind!r} needs {missing[0]}")
    if kind in ("yarn", "llama3", "longrope"):
        merged.setdefault(_ORIGINAL, (own.get(_ORIGINAL) if kind == own["rope_type"] else None) or original)
    return merged


def _check(name: str, value: Any) -> None:
    if name == "factor":
        Range(float, 1, MAX_FACTOR).check(name, value)
    elif name == _ORIGINAL:
        Range(int, 2, MAX_LENGTH).check(name, value)
    elif name == "truncate":
        check_bool(name, value)
    else:
        low = 0 if name.startswith("mscale") else 1 if name == "rope_theta" else 1e-6
        for number in value if isinstance(value, list | tuple) else [value]:
            Range(float, low, 1e15 if name == "rope_theta" else 1e6).check(name, number)


def scaling_type(rope_modules: Sequence[RopeModule]) -> str | None:
    """Of a model that is scaled as it comes."""
    kinds = (rope.parameters["rope_type"] for rope in rope_modules)
    return next((kind for kind in kinds if kind in _TYPES and kind != "default"), None)


def linear_for(meta_model: Any, rope_modules: Sequence[RopeModule], context_length: Any) -> dict[str, Any] | None:
    """The scaling that an adapter's `context_length` stands for. None if the model is long enough as it is."""
    Range(int, 1, MAX_LENGTH).check("context_length", context_length)
    factor = math.ceil(context_length / trained_length(meta_model.config.get_text_config(decoder=True)))
    if factor > 1 and (kind := scaling_type(rope_modules)):
        raise ValueError(f"context_length would replace the model's own {kind} scaling; state rope_parameters")
    return {"rope_type": "linear", "factor": float(factor)} if factor > 1 else None


def _changed_config(config: Any, changes: _Changes, length: int) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    text.max_position_embeddings = length
    text.rope_parameters = copy.deepcopy(changes.get(None) or {**text.rope_parameters, **changes})
    # Where a config has this beside its RoPE parameters, it wins over them.
    if hasattr(text, _ORIGINAL) and _ORIGINAL in changes.get(None, ()):
        setattr(text, _ORIGINAL, changes[None][_ORIGINAL])
    return config


def _rebuilt(rope: RopeModule, changes: _Changes, length: int) -> RopeModule:
    if rope.layer_type not in changes:
        return rope
    try:
        module = type(rope.module)(_changed_config(rope.module.config, changes, length))
        scaled = dataclasses.replace(rope, module=module)
        tables = [scaled.rows(2, total) for total in (2, MAX_LENGTH)]
    except Exception as error:  # transformers raises many kinds
        raise ValueError(f"transformers cannot build them: {first_line(error)}") from None
    if any(rows.shape != rope.rows(2, 2).shape or not rows.isfinite().all() for rows in tables):
        raise ValueError("they give angles that are not finite, or another number of them than the model rotates")
    return scaled


def _check_only_angles_change(meta_model: Any, ropes: Sequence[RopeModule], changes: _Changes, trained: int) -> None:
    """Some models also derive their attention's scale from these parameters, and that is compiled in."""
    kinds = {type(module) for module in meta_model.modules()} - {type(rope.module) for rope in ropes}
    readers = {kind for kind in kinds if "rope_parameters" in names_in(kind.__init__) | names_in(kind.forward)}
    if not readers:
        return
    changed = set()
    for rope in ropes:
        old = rope.parameters
        new = changes.get(rope.layer_type, rope.parameters)
        changed |= {name for name in (*old, *new) if new.get(name) != old.get(name)}
    before = meta_model_like(meta_model, meta_model.config)
    after = dict(meta_model_like(meta_model, _changed_config(meta_model.config, changes, trained)).named_modules())
    for path, module in before.named_modules():
        if type(module) not in readers:
            continue
        if changed & names_in(type(module).forward) or module_settings(module) != module_settings(after[path]):
            raise ValueError(f"they would change {type(module).__name__} itself, which all requests share")
