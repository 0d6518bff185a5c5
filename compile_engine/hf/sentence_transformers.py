"""What a model's sentence-transformers files say: pooling, dense layers, normalization, prompts and length."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import Tensor, nn
from torch.nn import functional

from compile_engine.errors import RequestError, UnsupportedModelError, first_line
from compile_engine.files import read_json
from compile_engine.hf.files.hub import find_file
from compile_engine.metadata.graph_inputs import Task
from compile_engine.quant.weight import holds_plain_values
from compile_engine.validation import is_newer

Layer = Callable[[Tensor], Tensor]

# From the rows `[tokens, width]`, the first of which is at position `start`. In the order of the older files' flags.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda rows, start: rows[0],
    "max": lambda rows, start: rows.amax(0),
    "mean": lambda rows, start: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, start: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, start: functional.normalize(torch.arange(1.0, len(rows) + 1) + start, 1, 0) @ rows,
    "lasttoken": lambda rows, start: rows[-1],
}
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
# From a query's embedding and a document's.
SIMILARITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda a, b: functional.normalize(a, dim=0) @ functional.normalize(b, dim=0),
    "dot": torch.dot,
    "euclidean": lambda a, b: -torch.dist(a, b),
    "manhattan": lambda a, b: -torch.dist(a, b, 1),
}
# The first module's file, by the age and kind of the model. The first that is there counts.
_FIRST_FILES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# It may hold arguments for transformers, in groups. A group's older name wins.
_GROUPS = {"model_args": "model_kwargs", "config_args": "config_kwargs", "tokenizer_args": "processor_kwargs"}
# Beyond rounding, these arguments leave the output as it is, or are followed.
_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "padding_side", "use_fast"}
_ARGUMENTS |= {"use_cache", "model_max_length"}
_ARGUMENTS |= {"trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only"}  # overwritten

# The settings of each file that are followed, or that leave the result as it is. With _REFUSED, they are all that
# this release of sentence-transformers knows.
_RELEASE = (6, 3)
_OWN = "config_sentence_transformers.json"
_ROUTING = ("module_input_name", "module_output_name")
_SETTINGS = {
    _OWN: {"model_type", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim", "activation_fn"}
    | {"__version__", "requirements", "keep_in_fp32_modules"},
    "modules.json": {"idx", "name", "path", "type", "kwargs"},
    "Transformer": {"transformer_task", "modality_config", "module_output_name", "max_seq_length", "do_lower_case"}
    | {*_GROUPS, *_GROUPS.values(), "unpad_inputs", "backend", "cache_dir"},
    "Pooling": {"pooling_mode", *(f"pooling_mode_{flag}" for flag in _FLAGS), "include_prompt"}
    | {"embedding_dimension", "word_embedding_dimension"},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual", *_ROUTING}
    | {"init_weight", "init_bias"},
    "Normalize": {*_ROUTING},
    "Dropout": {"dropout"},
}
_REFUSED = {"processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"}
# In these, sentence-transformers ignores a key that it does not know.
_LENIENT = (_OWN, "modules.json", "Dense", "Normalize")


@dataclass(frozen=True)
class PoolerConfig:
    modes: Sequence[str]
    layers: Sequence[Layer] = ()  # after the pooling; for a cross-encoder, its activation
    normalizes: bool = False
    pools_prompt: bool = True
    is_stated: bool = False  # whether the files name a pooling
    max_tokens: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    dimensions: int | None = None
    similarity: str = "cosine"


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
    """`pooling` is the option of `load`. As in sentence-transformers, no file counts without modules.json.

    Messages call the location `name`, if that is given.
    """
    name = name or location
    find = partial(_find, location, revision)
    if pooling and task == Task.SCORE:
        raise RequestError("pooling does not apply to a cross-encoder. Leave it out.")
    if pooling and find("modules.json"):
        raise RequestError(f"pooling cannot be set: the modules.json of {name} states the pooling. Leave it out.")
    try:
        if stated := _read(find, config, task):
            return stated
        layers = [_score_activation({}, config)] if task == Task.SCORE else []
    except (ValueError, LookupError, TypeError, AttributeError, OSError, SafetensorError) as error:
        message = f"The sentence-transformers files of {name} cannot be followed: {first_line(error)}"
        raise UnsupportedModelError(message) from None
    plain = PoolerConfig(["mean"], layers, prompts={"query": "", "document": ""})
    if pooling:
        return replace(plain, modes=["lasttoken" if pooling == "last" else pooling], is_stated=True)
    theirs_is_last = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
    if name or task == Task.EMBED:
        _warn_of_defaults(name, task, causal and not theirs_is_last, has_chat_template)
    return replace(plain, modes=["lasttoken"]) if causal or theirs_is_last else plain


def _warn_of_defaults(location: str, task: Task, other_pooling: bool, has_chat_template: bool) -> None:
    differences = ["takes the mean of all tokens, where we pool the last"] * (other_pooling and task != Task.SCORE)
    differences += ["puts texts through the chat template, where we take them as they are"] * has_chat_template
    if differences:
        advice = "" if task == Task.SCORE else " Set pooling to 'mean', 'cls' or 'last' to choose for yourself."
        problem = f"{location or 'The model'} has no modules.json, and its results differ from sentence-transformers'"
        warnings.warn(f"{problem}: that library {', and '.join(differences)}.{advice}", stacklevel=2)


def lowercase(tokenizer: Any) -> None:
    """Applies `do_lower_case` in the tokenizer, which spares special tokens."""
    if not tokenizer.is_fast:
        try:
            tokenizer.do_lower_case = True
        except AttributeError:
            tokenizer.basic_tokenizer.do_lower_case = True
        return
    own: Any = tokenizer.backend_tokenizer.normalizer
    steps = [] if own is None else list(own) if type(own).__name__ == "Sequence" else [own]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _find(location: str, revision: str | None, *parts: str) -> Any:
    try:
        return find_file(location, "/".join(filter(None, parts)), revision) if location else None
    except OSError:  # a model in memory, whose origin is gone
        return None


def _read(find: Callable[..., Any], config: Any, task: Task) -> PoolerConfig | None:
    def settings(*parts: str) -> dict[str, Any]:
        return read_json(file) if (file := find(*parts)) else {}

    if not (listing := find("modules.json")):
        return None
    own = settings(_OWN)
    entries = read_json(listing, list)
    (_, folder), *later = _modules(entries, task)
    saved_as = own.get("model_type", "SentenceTransformer")
    if task == Task.SCORE and saved_as == "SentenceTransformer":
        return None  # CrossEncoder ignores such files
    if saved_as != ("CrossEncoder" if task == Task.SCORE else "SentenceTransformer"):
        raise ValueError(f"its model_type {saved_as} is not supported with the model in its config.json")
    first = next(filter(None, (settings(f"sentence_{family}_config.json") for family in _FIRST_FILES)), {})
    modules = [(kind, path, settings(path, "config.json")) for kind, path in later]
    files = [(_OWN, own), ("Transformer", first), *(("modules.json", entry) for entry in entries)]
    _check_names([*files, *((kind, options) for kind, _, options in modules)], own)
    _check_output(first, task)
    max_tokens = _tokenizer_arguments(first).get("model_max_length") or first.get("max_seq_length")
    layers = [_score_activation(own, config)] if task == Task.SCORE else _layers(find, modules)
    if PurePath(folder).parts:
        raise ValueError(f"its Transformer lies in {folder!r}, and only one in the folder itself is supported")
    pooling = next((options for kind, _, options in modules if kind == "Pooling"), {})
    prompts = {name: text or "" for name, text in (own.get("prompts") or {}).items()}
    return PoolerConfig(
        modes=_poolings(pooling),
        layers=layers,
        pools_prompt=pooling.get("include_prompt", True),
        is_stated=True,
        normalizes=layers[-1:] == [functional.normalize],
        max_tokens=max_tokens,
        lower_case=bool(first.get("do_lower_case")),
        prompts={"query": "", "document": ""} | prompts,
        default_prompt=own.get("default_prompt_name"),
        dimensions=own.get("truncate_dim"),
        similarity=own["similarity_fn_name"] if own.get("similarity_fn_name") in SIMILARITIES else "cosine",
    )


def _modules(entries: Sequence[Any], task: Task) -> list[tuple[str, str]]:
    """The kind and the folder of each module. One replaces an earlier one of its name."""
    modules = []
    for entry in {entry.get("name", place): entry for place, entry in enumerate(entries)}.values():
        (package, _, kind) = entry["type"].rpartition(".")
        path = entry.get("path", "")
        if PurePath(path).is_absolute() or ".." in PurePath(path).parts:
            raise ValueError(f"the module at {path!r} lies outside its folder")
        # A class from elsewhere may have a stock module's name, and do anything.
        if kind not in _SETTINGS or package.partition(".")[0] not in ("", "sentence_transformers"):
            raise ValueError(f"its module {entry['type']} is not supported")
        modules.append((kind, path))
    kinds = [kind for kind, _ in modules if kind != "Dropout"]
    start, rest = (
        (["Transformer"], set()) if task == Task.SCORE else (["Transformer", "Pooling"], {"Dense", "Normalize"})
    )
    if kinds[: len(start)] != start or not rest.issuperset(kinds[len(start) :]):
        rule = "config.json names a classifier, so nothing may" if task == Task.SCORE else "one Pooling must"
        raise ValueError(f"{rule} follow the Transformer, and its modules are {', '.join(kinds) or 'none'}")
    return modules


def _check_names(files: Sequence[tuple[str, Mapping[str, Any]]], own: Mapping[str, Any]) -> None:
    """A key that our release of sentence-transformers ignores may be a setting to the later one that wrote it."""
    newer = is_newer((own.get("__version__") or {}).get("sentence_transformers"), _RELEASE)
    for kind, options in files:
        for name in sorted(options.keys() - _SETTINGS[kind]):
            is_set = options[name] if name in _REFUSED else options[name] is not None
            if is_set and (newer or kind not in _LENIENT):
                raise ValueError(f"the setting {name} of {kind} is not supported")


def _check_output(first: Mapping[str, Any], task: Task) -> None:
    """That the Transformer hands on the output which we compute."""
    embeds = ("feature-extraction", "last_hidden_state", "token_embeddings")
    kind, output, name = ("sequence-classification", "logits", "scores") if task == Task.SCORE else embeds
    for setting, value in {"transformer_task": kind, "module_output_name": name}.items():
        if (first.get(setting) or value) != value:
            raise ValueError(f"the setting {setting}={first[setting]!r} of Transformer is not supported")
    if (modalities := first.get("modality_config")) is None:
        return
    if "message" in modalities:
        raise ValueError("it puts texts through a chat template (modality_config), which is not supported")
    text = modalities.get("text") or {}
    if text.get("method") != "forward" or text.get("method_output_name") not in (output, [output]):
        raise ValueError(f"modality_config gives texts {text}, and only the {output} of forward is supported")


def _tokenizer_arguments(first: Mapping[str, Any]) -> Mapping[str, Any]:
    """Once it is clear that all arguments for transformers can be followed."""
    groups = {new: first.get(old, first.get(new)) or {} for old, new in _GROUPS.items()}
    for group, arguments in groups.items():
        if unknown := sorted(arguments.keys() - _ARGUMENTS):
            raise ValueError(f"the setting {unknown[0]} in the {group} of Transformer is not supported")
    return groups["processor_kwargs"]


def _layers(find: Callable[..., Any], modules: Sequence[tuple[str, str, Mapping[str, Any]]]) -> list[Layer]:
    layers = []
    for kind, path, options in modules:
        if (source := options.get("module_input_name", "sentence_embedding")) != "sentence_embedding":
            raise ValueError(f"the setting module_input_name={source!r} of {kind} is not supported")
        # An output under another name leaves the embedding as it was.
        if kind in ("Dense", "Normalize") and options.get("module_output_name") in (None, source):
            layers.append(_dense(options, _weights(find, path)) if kind == "Dense" else functional.normalize)
    return layers


def _poolings(options: Mapping[str, Any]) -> list[str]:
    flagged = [name for name, flag in zip(POOLINGS, _FLAGS, strict=True) if options.get(f"pooling_mode_{flag}")]
    named = options.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise ValueError(f"the pooling {unknown[0]!r} is not supported")
    return modes


def _activation(path: str) -> Layer:
    """By its name alone: nothing that a file names is imported."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise ValueError(f"the activation {path!r} is not supported")
    return getattr(nn, name)()


def _score_activation(own: Mapping[str, Any], config: Any) -> Layer:
    in_config = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    older = getattr(config, "sbert_ce_default_activation_function", None)
    return _activation(own.get("activation_fn") or in_config or older or "torch.nn.Sigmoid")


def _weights(find: Callable[..., Any], folder: str) -> dict[str, Tensor]:
    if file := find(folder, "model.safetensors"):
        state = load_file(file)
    elif file := find(folder, "pytorch_model.bin"):
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise anything
            raise ValueError(f"{folder}/pytorch_model.bin cannot be read: {first_line(error)}") from None
    else:
        raise ValueError(f"{folder} has no weights")
    for name, tensor in state.items():
        if not holds_plain_values(tensor):
            raise ValueError(f"{name} in {folder} is {tensor.dtype}, and quantized modules are not supported")
    return {name: tensor.to(torch.float32, copy=True) for name, tensor in state.items()}


def _dense(options: Mapping[str, Any], state: Mapping[str, Tensor]) -> Layer:
    activation = _activation(options.get("activation_function") or "torch.nn.Tanh")
    weight = state["linear.weight"]
    expected = {"linear.weight"}
    if options.get("bias", True):
        expected.add("linear.bias")
    if options.get("use_residual") and weight.shape[0] != weight.shape[1]:
        expected.add("residual.weight")
    if unread := sorted(state.keys() - expected):
        raise ValueError(f"a Dense module has {unread[0]}, which its config.json has no place for")
    if missing := sorted(expected - state.keys()):
        raise ValueError(f"a Dense module lacks {missing[0]}")

    def layer(x: Tensor) -> Tensor:
        out = activation(functional.linear(x, weight, state.get("linear.bias")))
        if not options.get("use_residual"):
            return out
        return out + (functional.linear(x, state["residual.weight"]) if "residual.weight" in state else x)

    return layer
