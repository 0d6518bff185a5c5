"""This module reads a model's generation config from generation_config.json, config.json or a model in memory."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.files import read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.generation_config import HONORED, PLACEHOLDER_MAX_LENGTH

# Older versions of transformers wrote these into every config, whether or not anyone
# had chosen them.
_PLACEHOLDERS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "max_length": PLACEHOLDER_MAX_LENGTH,
}
# In a model's config, these describe the model or its training.
_MODEL_SETTINGS = {"eos_token_id", "seed", "max_tokens", "min_tokens"}


def fields_of_model(model: Any) -> dict[str, Any]:
    """Returns the generation config of a model in memory, over the sampling defaults in its config."""
    generation_config = getattr(model, "generation_config", None) or GenerationConfig()
    model_config = model.config.to_dict()
    # transformers copies all of a model's config into a generation config that it makes from that.
    copied = {name for name in HONORED if getattr(generation_config, name, None) == model_config.get(name)}
    names = vars(GenerationConfig()).keys() | (HONORED - copied)
    stated = _without_none({name: getattr(generation_config, name, None) for name in names})
    return sampling_defaults_in(model_config, model.config) | stated


def fields_of_checkpoint(location: str, revision: str | None, meta_model: Any) -> dict[str, Any]:
    """Returns the fields of generation_config.json, over the sampling defaults in config.json."""
    model_config = _read_optional_json(location, "config.json", revision) or {}
    stated = _read_optional_json(location, "generation_config.json", revision)
    if stated is None:
        # transformers then takes all of its fields from config.json.
        names = model_config.keys() & vars(GenerationConfig())
        stated = fields_of_model(meta_model) | {name: model_config[name] for name in names}
    return sampling_defaults_in(model_config, meta_model.config) | _without_none(stated)


def sampling_defaults_in(saved: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Returns the sampling defaults that someone chose in `saved`, the content of a config.json.

    `config` is the model's config.
    A key that its class declares, such as a router's `top_k`, is no sampling default.
    """
    declared = set(_MODEL_SETTINGS)
    for part in (config, config.get_text_config(decoder=True)):
        declared.update(inspect.signature(type(part).__init__).parameters)
        declared.update(part.attribute_map)
    chosen = {}
    # The top level comes last, and so wins.
    for settings in (saved.get("text_config"), saved):
        if not isinstance(settings, Mapping):
            continue
        for name in (settings.keys() & HONORED) - declared:
            if settings[name] not in (None, _PLACEHOLDERS.get(name)):
                chosen[name] = settings[name]
    return chosen


def _without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _read_optional_json(location: str, name: str, revision: str | None) -> dict[str, Any] | None:
    file = find_file(location, name, revision)
    if file is None:
        return None
    try:
        return read_json(file)
    except ValueError as error:
        raise CompileEngineError(f"{file} is not valid: {first_line(error)}") from None
