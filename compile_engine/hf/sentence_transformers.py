"""This module reads a model's sentence-transformers files: pooling, dense layers, normalization, prompts and length.

Each setting is followed, known to be harmless, or refused by name.
The private functions refuse with a ValueError that has the end of a sentence.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from tokenizers import normalizers
from torch import Tensor
from torch.nn import functional

from compile_engine.errors import RequestError, UnsupportedModelError, first_line
from compile_engine.files import read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.hf.files.listing import is_inside
from compile_engine.hf.pooler_layers import FileFinder, Layer, activation_layer, dense_layer
from compile_engine.metadata.graph_inputs import Task
from compile_engine.validation import is_newer


def _position_weighted_mean(rows: Tensor, start: int) -> Tensor:
    weights = torch.arange(1.0, len(rows) + 1) + start
    return functional.normalize(weights, p=1, dim=0) @ rows


# Each pools the rows `[tokens, width]`, the first of which is at position `start`.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda rows, start: rows[0],
    "max": lambda rows, start: rows.amax(0),
    "mean": lambda rows, start: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, start: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _position_weighted_mean,
    "lasttoken": lambda rows, start: rows[-1],
}
# Older files have a flag for each pooling. Those that are set are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Each compares a query's embedding with a document's.
SIMILARITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda a, b: functional.normalize(a, dim=0) @ functional.normalize(b, dim=0),
    "dot": torch.dot,
    "euclidean": lambda a, b: -torch.dist(a, b),
    "manhattan": lambda a, b: -torch.dist(a, b, 1),
}
_NO_PROMPTS = {"query": "", "document": ""}

_MODEL_FILE = "config_sentence_transformers.json"
# The Transformer module's file is sentence_FAMILY_config.json. The first that is there counts.
_TRANSFORMER_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# That file may hold arguments for transformers, in groups.
# This maps a group's older name, which wins, to its newer.
_ARGUMENT_GROUPS = {"model_args": "model_kwargs", "config_args": "config_kwargs", "tokenizer_args": "processor_kwargs"}
_KNOWN_ARGUMENTS = {
    "model_max_length",  # This one is followed.
    # These leave the output as it is, beyond rounding.
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "add_pooling_layer",
    "padding_side",
    "use_fast",
    "use_cache",
    # sentence-transformers overwrites these.
    "trust_remote_code",
    "subfolder",
    "token",
    "cache_dir",
    "revision",
    "local_files_only",
}

# _SETTINGS has, for each kind of file, the settings that are followed or that leave the result as
# it is. With _REFUSED, they are all that this release of sentence-transformers knows.
_KNOWN_RELEASE = (6, 3)
_SETTINGS = {
    _MODEL_FILE: {
        "model_type",
        "prompts",
        "default_prompt_name",
        "similarity_fn_name",
        "truncate_dim",
        "activation_fn",
        "__version__",
        "requirements",
        "keep_in_fp32_modules",
    },
    "modules.json": {"idx", "name", "path", "type", "kwargs"},
    "Transformer": {
        "transformer_task",
        "modality_config",
        "module_output_name",
        "max_seq_length",
        "do_lower_case",
        "unpad_inputs",
        "backend",
        "cache_dir",
        *_ARGUMENT_GROUPS.keys(),
        *_ARGUMENT_GROUPS.values(),
    },
    "Pooling": {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *_POOLING_FLAGS},
    "Dense": {
        "in_features",
        "out_features",
        "bias",
        "activation_function",
        "use_residual",
        "init_weight",
        "init_bias",
        "module_input_name",
        "module_output_name",
    },
    "Normalize": {"module_input_name", "module_output_name"},
    "Dropout": {"dropout"},
}
_REFUSED = {"processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"}
# In these kinds of file, sentence-transformers ignores a key that it does not know.
_LENIENT_FILES = (_MODEL_FILE, "modules.json", "Dense", "Normalize")


@dataclass(frozen=True)
class PoolerConfig:
    modes: Sequence[str]
    # These run after the pooling. A cross-encoder has its activation here.
    layers: Sequence[Layer] = ()
    normalizes: bool = False
    pools_prompt: bool = True
    is_stated: bool = False  # The files or the user have named the pooling.
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    dimensions: int | None = None
    similarity: str = "cosine"


class _Module(NamedTuple):
    """A _Module is one entry of modules.json."""

    kind: str  # This is its class name, such as "Pooling".
    folder: str
    settings: Mapping[str, Any] = {}


def read_pooler_config(
    location: str,
    revision: str | None,
    config: Any,
    task: Task,
    causal: bool,
    pooling: str | None = None,
    has_chat_template: bool = False,
    name: str = "",
) -> PoolerConfig:
    """Returns how the model pools.

    As in sentence-transformers, no file counts without modules.json. `pooling` is the option of
    `load`. Messages call the location `name`, if that is given.
    """
    name = name or location
    find = partial(_find, location, revision)
    if pooling and task == Task.SCORE:
        raise RequestError("pooling does not apply to a cross-encoder. Leave it out.")
    if pooling and find("modules.json"):
        raise RequestError(f"pooling cannot be set: the modules.json of {name} states the pooling. Leave it out.")
    try:
        if stated := _read_files(find, config, task):
            return stated
        layers = [_score_activation({}, config)] if task == Task.SCORE else []
    except (ValueError, LookupError, TypeError, AttributeError, OSError, SafetensorError) as error:
        message = f"The sentence-transformers files of {name} cannot be followed: {first_line(error)}"
        raise UnsupportedModelError(message) from None

    default = PoolerConfig(modes=["mean"], layers=layers, prompts=dict(_NO_PROMPTS))
    if pooling:
        mode = "lasttoken" if pooling == "last" else pooling
        return replace(default, modes=[mode], is_stated=True)
    if mode := getattr(config, "gguf_pooling", ""):  # llama.cpp's server normalizes whatever it pools
        return replace(default, modes=[mode], layers=[functional.normalize], normalizes=True, is_stated=True)
    saved_as = (config.architectures or [""])[0]
    library_pools_last = saved_as.endswith("ForCausalLM") and getattr(config, "is_causal", True)
    if name or task == Task.EMBED:
        pooling_differs = causal and not library_pools_last and task != Task.SCORE
        _warn_of_defaults(name, task, pooling_differs, has_chat_template)
    if causal or library_pools_last:
        return replace(default, modes=["lasttoken"])
    return default


def _warn_of_defaults(name: str, task: Task, pooling_differs: bool, has_chat_template: bool) -> None:
    differences = []
    if pooling_differs:
        differences.append("takes the mean of all tokens, where we pool the last")
    if has_chat_template:
        differences.append("puts texts through the chat template, where we take them as they are")
    if not differences:
        return
    message = (
        f"{name or 'The model'} has no modules.json, and its results differ from sentence-transformers': "
        f"that library {', and '.join(differences)}."
    )
    if task != Task.SCORE:
        message += " Set pooling to 'mean', 'cls' or 'last' to choose for yourself."
    warnings.warn(message, stacklevel=2)


def lowercase(tokenizer: Any) -> None:
    """Applies `do_lower_case` inside a transformers tokenizer, where it spares the special tokens."""
    if not tokenizer.is_fast:
        try:
            tokenizer.do_lower_case = True
        except AttributeError:
            tokenizer.basic_tokenizer.do_lower_case = True
        return
    normalizer: Any = tokenizer.backend_tokenizer.normalizer
    if normalizer is None:
        steps = []
    elif type(normalizer).__name__ == "Sequence":
        steps = list(normalizer)
    else:
        steps = [normalizer]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _find(location: str, revision: str | None, *path_parts: str) -> Path | None:
    if not location:
        return None
    try:
        return find_file(location, "/".join(filter(None, path_parts)), revision)
    except OSError:  # The model is in memory, and its origin is gone.
        return None


def _read_settings(find: FileFinder, *path_parts: str) -> dict[str, Any]:
    file = find(*path_parts)
    return read_json(file) if file else {}


def _read_files(find: FileFinder, config: Any, task: Task) -> PoolerConfig | None:
    """Returns None if sentence-transformers would not go by the model's files either."""
    listing = find("modules.json")
    if listing is None:
        return None
    model_settings = _read_settings(find, _MODEL_FILE)
    entries = read_json(listing, list)
    modules = _listed_modules(entries)
    _check_module_order(modules, task)

    saved_as = model_settings.get("model_type", "SentenceTransformer")
    if task == Task.SCORE and saved_as == "SentenceTransformer":
        return None  # CrossEncoder ignores such files.
    if saved_as != ("CrossEncoder" if task == Task.SCORE else "SentenceTransformer"):
        raise ValueError(f"its model_type {saved_as} is not supported with the model in its config.json")

    transformer = modules[0]._replace(settings=_transformer_settings(find))
    later_modules = [
        module._replace(settings=_read_settings(find, module.folder, "config.json")) for module in modules[1:]
    ]
    _check_all_setting_names(model_settings, entries, transformer, later_modules)
    _check_transformer_output(transformer.settings, task)
    tokenizer_arguments = _checked_argument_groups(transformer.settings)["processor_kwargs"]
    if task == Task.SCORE:
        layers = [_score_activation(model_settings, config)]
    else:
        layers = _embedding_layers(find, later_modules)
    if PurePath(transformer.folder).parts:
        raise ValueError(
            f"its Transformer lies in {transformer.folder!r}, and only one in the folder itself is supported"
        )

    pooling_settings = next((module.settings for module in later_modules if module.kind == "Pooling"), {})
    prompts = {name: text or "" for name, text in (model_settings.get("prompts") or {}).items()}
    similarity = model_settings.get("similarity_fn_name")
    return PoolerConfig(
        modes=_pooling_modes(pooling_settings),
        layers=layers,
        pools_prompt=pooling_settings.get("include_prompt", True),
        is_stated=True,
        normalizes=layers[-1:] == [functional.normalize],
        max_tokens=tokenizer_arguments.get("model_max_length") or transformer.settings.get("max_seq_length"),
        lower_case=bool(transformer.settings.get("do_lower_case")),
        prompts=_NO_PROMPTS | prompts,
        default_prompt=model_settings.get("default_prompt_name"),
        dimensions=model_settings.get("truncate_dim"),
        similarity=similarity if similarity in SIMILARITIES else "cosine",
    )


def _transformer_settings(find: FileFinder) -> dict[str, Any]:
    for family in _TRANSFORMER_FAMILIES:
        if settings := _read_settings(find, f"sentence_{family}_config.json"):
            return settings
    return {}


def _listed_modules(entries: Sequence[Any]) -> list[_Module]:
    """Returns the modules of modules.json, still without their settings."""
    # An entry replaces an earlier one of its name.
    entries_by_name = {entry.get("name", index): entry for index, entry in enumerate(entries)}
    modules = []
    for entry in entries_by_name.values():
        package, _, kind = entry["type"].rpartition(".")
        folder = entry.get("path", "")
        if not is_inside(folder):
            raise ValueError(f"the module at {folder!r} lies outside its folder")
        # A class from elsewhere may have a stock module's name, and do anything.
        if kind not in _SETTINGS or package.partition(".")[0] not in ("", "sentence_transformers"):
            raise ValueError(f"its module {entry['type']} is not supported")
        modules.append(_Module(kind, folder))
    return modules


def _check_module_order(modules: Sequence[_Module], task: Task) -> None:
    kinds = [module.kind for module in modules if module.kind != "Dropout"]
    if task == Task.SCORE:
        is_supported = kinds == ["Transformer"]
        rule = "config.json names a classifier, so nothing may follow the Transformer"
    else:
        is_supported = kinds[:2] == ["Transformer", "Pooling"] and set(kinds[2:]) <= {"Dense", "Normalize"}
        rule = "one Pooling must follow the Transformer"
    if not is_supported:
        raise ValueError(f"{rule}, and its modules are {', '.join(kinds) or 'none'}")


def _check_all_setting_names(
    model_settings: Mapping[str, Any],
    entries: Sequence[Any],
    transformer: _Module,
    later_modules: Sequence[_Module],
) -> None:
    written_by = (model_settings.get("__version__") or {}).get("sentence_transformers")
    check = partial(_check_setting_names, is_from_newer_release=is_newer(written_by, _KNOWN_RELEASE))
    check(_MODEL_FILE, model_settings)
    check("Transformer", transformer.settings)
    for entry in entries:
        check("modules.json", entry)
    for module in later_modules:
        check(module.kind, module.settings)


def _check_setting_names(kind: str, settings: Mapping[str, Any], is_from_newer_release: bool) -> None:
    # A key that our release of sentence-transformers ignores may be a setting to the later one
    # that wrote it.
    if kind in _LENIENT_FILES and not is_from_newer_release:
        return
    for name in sorted(settings.keys() - _SETTINGS[kind]):
        value = settings[name]
        is_unset = value is None or (name in _REFUSED and not value)
        if not is_unset:
            raise ValueError(f"the setting {name} of {kind} is not supported")


def _check_transformer_output(settings: Mapping[str, Any], task: Task) -> None:
    """Refuses a Transformer module that hands on another output than the one which we compute."""
    if task == Task.SCORE:
        expected = {"transformer_task": "sequence-classification", "module_output_name": "scores"}
        model_output = "logits"
    else:
        expected = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
        model_output = "last_hidden_state"
    for name, value in expected.items():
        if settings.get(name) and settings[name] != value:
            raise ValueError(f"the setting {name}={settings[name]!r} of Transformer is not supported")

    modalities = settings.get("modality_config")
    if modalities is None:
        return
    if "message" in modalities:
        raise ValueError("it puts texts through a chat template (modality_config), which is not supported")
    text = modalities.get("text") or {}
    output_name = text.get("method_output_name")
    if text.get("method") != "forward" or output_name not in (model_output, [model_output]):
        raise ValueError(f"modality_config gives texts {text}, and only the {model_output} of forward is supported")


def _checked_argument_groups(settings: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the Transformer module's arguments for transformers, by each group's newer name."""
    groups = {}
    for older_name, group in _ARGUMENT_GROUPS.items():
        arguments = settings.get(older_name, settings.get(group)) or {}
        if unknown := sorted(arguments.keys() - _KNOWN_ARGUMENTS):
            raise ValueError(f"the setting {unknown[0]} in the {group} of Transformer is not supported")
        groups[group] = arguments
    return groups


def _embedding_layers(find: FileFinder, modules: Sequence[_Module]) -> list[Layer]:
    layers = []
    for module in modules:
        input_name = module.settings.get("module_input_name", "sentence_embedding")
        if input_name != "sentence_embedding":
            raise ValueError(f"the setting module_input_name={input_name!r} of {module.kind} is not supported")
        if module.settings.get("module_output_name") not in (None, input_name):
            continue  # An output under another name leaves the embedding as it was.
        if module.kind == "Dense":
            layers.append(dense_layer(find, module.folder, module.settings))
        elif module.kind == "Normalize":
            layers.append(functional.normalize)
    return layers


def _pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    stated = settings.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else list(stated)
    for mode in modes:
        if mode not in POOLINGS:
            raise ValueError(f"the pooling {mode!r} is not supported")
    return modes


def _score_activation(model_settings: Mapping[str, Any], config: Any) -> Layer:
    """Returns a cross-encoder's activation, which each generation of sentence-transformers saved in another place."""
    class_path = (
        model_settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    return activation_layer(class_path)
