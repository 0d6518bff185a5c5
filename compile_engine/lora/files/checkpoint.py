"""This module opens an adapter from a folder, from the Hub or from memory. Nothing in it is run."""

import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from compile_engine.errors import AdapterError, first_line
from compile_engine.files import read_json
from compile_engine.hf.files.hub import find_file

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MLX_WEIGHTS = "adapters.safetensors"
# LongLoRA saves its embeddings and norms here.
_EXTRA_WEIGHTS = "trainable_params.bin"
# PEFT's name for each of mlx-lm's tensors.
_MLX_ENDINGS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
# A parameter of a PEFT model belongs to an adapter if its name has one of these.
_ADAPTER_PARTS = ("lora_", ".ia3_l.", ".modules_to_save.", "trainable_tokens")


@dataclass(frozen=True)
class TensorFile:
    label: str  # names the file in messages
    read: Callable[[], Mapping[str, Tensor]]
    are_copies: bool = False  # as with modules_to_save, a tied weight then keeps the model's values


@dataclass(frozen=True, kw_only=True)
class LoRACheckpoint:
    """A LoRACheckpoint is an adapter in PEFT's terms, whose tensors are not yet checked."""

    location: str  # empty for an adapter in memory
    config: Mapping[str, Any]
    config_label: str
    files: tuple[TensorFile, ...]  # the first is the main one
    # The config of the model that the adapter was trained on, if that is known.
    model_config: Mapping[str, Any] = field(default_factory=dict)
    model_config_label: str = ""
    # Each module's scaling, by its path, where that need not follow the config.
    scalings: Mapping[str, float] = field(default_factory=dict)
    # A model in memory may have embeddings that were resized without being trained. These are their
    # number of rows, and the main file with the embeddings in it.
    embedding_rows: int = 0
    with_embeddings: TensorFile | None = None
    # The generation defaults, where the adapter's own file holds them, as a GGUF file does.
    generation_fields: Mapping[str, Any] = field(default_factory=dict)

    def with_tensors(self, tensors: dict[str, Tensor]) -> "LoRACheckpoint":
        """Returns a checkpoint whose main file holds these tensors."""
        main_file, *other_files = self.files
        return replace(self, files=(replace(main_file, read=tensors.copy), *other_files))


def open_adapter(source: Any, name: str) -> LoRACheckpoint:
    if isinstance(source, LoRACheckpoint):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_files(os.path.expanduser(source))
    if getattr(source, "peft_config", None):
        return _from_peft_model(source, name)
    message = f"An adapter is a folder, a Hub id or a PEFT model, not a {type(source).__name__}."
    if isinstance(source, Mapping):
        message += " A state dict needs its LoraConfig: pass config=."
    raise AdapterError(message)


def from_state_dict(state: Any, config: Any) -> LoRACheckpoint:
    """Returns the adapter that has these tensors. `config` is a LoraConfig or its dict."""
    if not _is_state_dict(state):
        raise AdapterError("With config, the adapter must be a state dict: tensors by name.")
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise AdapterError(f"config must be a LoraConfig or its dict, not a {type(config).__name__}.")
    return LoRACheckpoint(
        location="",
        config={"peft_type": "LORA", **settings},
        config_label="config",
        files=(TensorFile("the state dict", partial(_on_host, state)),),
    )


def _is_state_dict(content: Any) -> bool:
    if not isinstance(content, Mapping):
        return False
    return all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items())


def _on_host(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.detach().cpu() for key, tensor in state.items()}


def json_in(file: Path) -> dict[str, Any]:
    """Reads one of an adapter's JSON files."""
    try:
        return read_json(file)
    except ValueError as error:
        raise AdapterError(f"{file} is not valid JSON: {first_line(error)}.") from None


def _from_files(location: str) -> LoRACheckpoint:
    if not os.path.isdir(location) and not _may_be_hub_id(location):
        raise AdapterError(f"{location!r} is not a folder. Give the folder that holds {CONFIG}, or a Hub id.")
    config_file = _find_first(location, CONFIG)
    if not config_file:
        message = f"{location} has no {CONFIG}."
        if nested := sorted(Path(location).glob(f"*/{CONFIG}")):
            message += f" Did you mean {nested[-1].parent}?"
        raise AdapterError(message)
    weights_file = _find_first(location, *_WEIGHTS, _MLX_WEIGHTS)
    if not weights_file:
        raise AdapterError(f"{location} has no {' or '.join(_WEIGHTS)}.")
    if weights_file.name == _MLX_WEIGHTS:
        return _from_mlx(location, config_file, weights_file)

    files = [TensorFile(str(weights_file), partial(_read_tensors, weights_file))]
    if extra_file := _find_first(location, _EXTRA_WEIGHTS):
        files.append(TensorFile(str(extra_file), partial(_read_tensors, extra_file), are_copies=True))
    model_config_file = _find_first(location, "config.json")
    model_config = json_in(model_config_file) if model_config_file else {}
    return LoRACheckpoint(
        location=location,
        config=json_in(config_file),
        config_label=str(config_file),
        files=tuple(files),
        model_config=model_config,
        model_config_label=str(model_config_file),
    )


def _may_be_hub_id(location: str) -> bool:
    return location.count("/") == 1 and not location.startswith((".", "/")) and not os.path.exists(location)


def _find_first(location: str, *names: str) -> Path | None:
    """Returns the first of these files that the folder or the Hub repository has."""
    try:
        for name in names:
            if file := find_file(location, name):
                return file
    except (OSError, ValueError) as error:
        raise AdapterError(f"{location} is no folder, and cannot be read from the Hub: {first_line(error)}") from None
    return None


def _from_mlx(location: str, config_file: Path, weights_file: Path) -> LoRACheckpoint:
    """Converts an adapter of mlx-lm.

    Its config holds all arguments of a training run, and its matrices are transposed.
    """
    run_config = json_in(config_file)
    fine_tune_type = run_config.get("fine_tune_type", "lora")
    parameters = run_config.get("lora_parameters")
    scale: Any = parameters.get("scale") if isinstance(parameters, dict) else None
    if fine_tune_type not in ("lora", "dora") or type(scale) not in (int, float):
        raise AdapterError(f"{config_file}: an MLX adapter needs the fine_tune_type lora or dora, and a scale.")

    tensors = {}
    ranks = []
    for key, tensor in _read_tensors(weights_file).items():
        module, _, leaf = key.rpartition(".")
        expected_dims = 1 if leaf == "m" else 2
        if leaf not in _MLX_ENDINGS or tensor.dim() != expected_dims:
            problem = f"{key} is not supported. Of MLX, only LoRA and DoRA on linear layers are"
            raise AdapterError(f"{weights_file}: {problem}.")
        tensors[f"{module}.{_MLX_ENDINGS[leaf]}"] = tensor.t()
        if leaf == "lora_b":
            ranks.append(len(tensor))
    rank = max(ranks, default=1)
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": float(scale) * rank,
        "use_dora": fine_tune_type == "dora",
    }
    return LoRACheckpoint(
        location=location,
        config=config,
        config_label=str(config_file),
        files=(TensorFile(str(weights_file), tensors.copy),),
    )


def _read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        # The file is read and not mapped, since a trainer may overwrite it meanwhile.
        if file.suffix == ".safetensors":
            return load(file.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        problem = "is damaged, or holds pickled objects other than tensors, which are never run"
        raise AdapterError(f"{file} {problem}.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, LookupError, AssertionError) as error:
        raise AdapterError(f"{file} is truncated or damaged: {first_line(error)}") from None
    if not _is_state_dict(content):
        raise AdapterError(f"{file} must hold tensors by name, and nothing else.")
    return dict(content)


def _from_peft_model(model: Any, name: str) -> LoRACheckpoint:
    adapter_name = _adapter_name(model, name)
    base_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    scalings = {}
    for path, module in base_model.named_modules():
        by_adapter = getattr(module, "scaling", None)
        if isinstance(by_adapter, dict) and adapter_name in by_adapter:
            scalings[path] = by_adapter[adapter_name]

    label = f"the PEFT model's adapter {adapter_name!r}"
    read = partial(_peft_state, model, base_model, adapter_name)
    return LoRACheckpoint(
        location="",
        config=model.peft_config[adapter_name].to_dict(),
        config_label=label,
        files=(TensorFile(label, partial(read, with_embeddings=False)),),
        model_config=base_model.config.to_dict(),
        model_config_label="the PEFT model's config",
        scalings=scalings,
        embedding_rows=len(getattr(base_model.get_input_embeddings(), "weight", ())),
        with_embeddings=TensorFile(label, partial(read, with_embeddings=True)),
    )


def _adapter_name(model: Any, name: str) -> str:
    """Returns `name` if the PEFT model has such an adapter, or else the name of its active one."""
    if name in model.peft_config:
        return name
    active = model.active_adapters
    if callable(active):  # a transformers model has a method, and a PeftModel a property
        active = active()
    if len(active) != 1:
        raise AdapterError(f"The PEFT model has {len(active)} active adapters, and none that is named {name!r}.")
    return active[0]


def _peft_state(model: Any, base_model: Any, adapter_name: str, with_embeddings: bool) -> dict[str, Tensor]:
    import peft

    state = peft.get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=with_embeddings)
    # PEFT would not save the base model's own weights that are being trained.
    for key, tensor in base_model.named_parameters(remove_duplicate=False):
        is_of_adapter = any(part in key for part in _ADAPTER_PARTS)
        if not is_of_adapter and tensor.requires_grad and not _is_merged(base_model, key):
            state.setdefault(f"base_model.model.{key}", tensor)
    return _on_host(state)


def _is_merged(model: Any, key: str) -> bool:
    """Returns whether the parameter is the weight of a LoRA layer that has its adapter merged in."""
    lora_layer, separator, _ = key.partition(".base_layer.")
    return bool(separator and model.get_submodule(lora_layer).merged)
