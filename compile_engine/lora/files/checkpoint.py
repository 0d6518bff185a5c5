"""An adapter as it comes: from a folder, from the Hub or from memory. Nothing in it is run."""

import os
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class TensorFile:
    label: str
    read: Callable[[], Mapping[str, Tensor]]
    are_copies: bool = False  # as with modules_to_save: a tied weight keeps the model's values


@dataclass(frozen=True)
class LoRACheckpoint:
    location: str  # empty for an adapter in memory
    config_label: str
    config: Mapping[str, Any]
    files: tuple[TensorFile, ...]
    model_config_label: str
    model_config: Mapping[str, Any]  # of the model that it was trained on, if that is known
    scalings: Mapping[str, float] = field(default_factory=dict)  # by module, where they need not follow the config
    # Of a model in memory, whose embeddings may have been resized without being trained.
    embedding_rows: int = 0
    with_embeddings: TensorFile | None = None
    generation_fields: Mapping[str, Any] = field(default_factory=dict)  # where its own file holds them, as GGUF does


def open_adapter(source: Any, name: str) -> LoRACheckpoint:
    if isinstance(source, LoRACheckpoint):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_files(os.path.expanduser(source))
    if not getattr(source, "peft_config", None):
        hint = " A state dict needs its LoraConfig: pass config=." if isinstance(source, Mapping) else ""
        raise AdapterError(f"An adapter is a folder, a Hub id or a PEFT model, not a {type(source).__name__}.{hint}")
    return _from_memory(source, name)


def from_state_dict(state: Any, config: Any) -> LoRACheckpoint:
    """`config` is a LoraConfig or its dict."""
    if not isinstance(state, Mapping) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()
    ):
        raise AdapterError("With config, the adapter must be a state dict: tensors by name.")
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise AdapterError(f"config must be a LoraConfig or its dict, not a {type(config).__name__}.")
    file = TensorFile("the state dict", lambda: {key: tensor.detach().cpu() for key, tensor in state.items()})
    return LoRACheckpoint("", "config", {"peft_type": "LORA", **settings}, (file,), "", {})


def json_in(file: Path) -> dict[str, Any]:
    try:
        return read_json(file)
    except ValueError as error:
        raise AdapterError(f"{file} is not valid JSON: {first_line(error)}.") from None


def _from_files(location: str) -> LoRACheckpoint:
    if not os.path.isdir(location) and (location.count("/") != 1 or location[0] in "./" or os.path.exists(location)):
        raise AdapterError(f"{location!r} is not a folder. Give the folder that holds {CONFIG}, or a Hub id.")
    try:
        config = find_file(location, CONFIG)
        weights = (
            next(filter(None, (find_file(location, name) for name in (*_WEIGHTS, _MLX_WEIGHTS))), None)
            if config
            else None
        )
        extra, model_config = (config and find_file(location, name) for name in (_EXTRA_WEIGHTS, "config.json"))
    except (OSError, ValueError) as error:
        raise AdapterError(f"{location} is no folder, and cannot be read from the Hub: {first_line(error)}") from None
    if not config or not weights:
        inner = sorted(Path(location).glob(f"*/{CONFIG}")) if not config else []
        hint = f" Did you mean {inner[-1].parent}?" if inner else ""
        raise AdapterError(f"{location} has no {' or '.join(_WEIGHTS) if config else CONFIG}.{hint}")
    if weights.name == _MLX_WEIGHTS:
        return _from_mlx(location, config, weights)
    files = [TensorFile(str(weights), lambda: _read(weights))]
    if extra:
        files.append(TensorFile(str(extra), lambda: _read(extra), are_copies=True))
    beside = json_in(model_config) if model_config else {}
    return LoRACheckpoint(location, str(config), json_in(config), tuple(files), str(model_config), beside)


def _from_mlx(location: str, config_file: Path, weights: Path) -> LoRACheckpoint:
    """In PEFT's terms. mlx-lm's config is all of a run's arguments, and its matrices are transposed."""
    config = json_in(config_file)
    tensors = dict[str, Tensor]()
    ranks = dict[str, int]()
    kind = config.get("fine_tune_type", "lora")
    parameters = config.get("lora_parameters")
    scale = parameters.get("scale") if isinstance(parameters, dict) else None
    if kind not in ("lora", "dora") or type(scale) not in (int, float):
        raise AdapterError(f"{config_file}: an MLX adapter needs the fine_tune_type lora or dora, and a scale.")
    endings = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
    for key, tensor in _read(weights).items():
        module, _, leaf = key.rpartition(".")
        if leaf not in endings or tensor.dim() != 1 + (leaf != "m"):
            raise AdapterError(f"{weights}: {key} is not supported. Of MLX, only LoRA and DoRA on linear layers are.")
        tensors[f"{module}.{endings[leaf]}"] = tensor.t()
        ranks |= {module: len(tensor)} if leaf == "lora_b" else {}
    rank = max(ranks.values(), default=1)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": float(scale or 0) * rank, "use_dora": kind == "dora"}
    return LoRACheckpoint(location, str(config_file), settings, (TensorFile(str(weights), tensors.copy),), "", {})


def _read(file: Path) -> dict[str, Tensor]:
    try:
        # Read, not mapped: a trainer may overwrite the file meanwhile.
        if file.suffix == ".safetensors":
            return load(file.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        problem = "is damaged, or holds pickled objects other than tensors, which are never run"
        raise AdapterError(f"{file} {problem}.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, LookupError, AssertionError) as error:
        raise AdapterError(f"{file} is truncated or damaged: {first_line(error)}") from None
    named = isinstance(content, Mapping) and all(isinstance(key, str) for key in content)
    if not named or not all(isinstance(value, Tensor) for value in content.values()):
        raise AdapterError(f"{file} must hold tensors by name, and nothing else.")
    return dict(content)


def _from_memory(model: Any, name: str) -> LoRACheckpoint:
    """Takes the model's adapter of this name, or else its active one."""
    import peft

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if name not in model.peft_config and len(active) != 1:
        raise AdapterError(f"The PEFT model has {len(active)} active adapters, and none that is named {name!r}.")
    own = name if name in model.peft_config else active[0]
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model

    def read(embeddings: bool = False) -> dict[str, Tensor]:
        state = peft.get_peft_model_state_dict(model, adapter_name=own, save_embedding_layers=embeddings)
        # PEFT would not save the weights of the model itself that are being trained.
        for key, tensor in inner.named_parameters(remove_duplicate=False):
            ours = any(part in key for part in ("lora_", ".ia3_l.", ".modules_to_save.", "trainable_tokens"))
            if not ours and tensor.requires_grad and not _is_merged(inner, key):
                state.setdefault(f"base_model.model.{key}", tensor)
        return {key: tensor.detach().cpu() for key, tensor in state.items()}

    by_path = {path: getattr(module, "scaling", None) for path, module in inner.named_modules()}
    scalings = {path: scaling[own] for path, scaling in by_path.items() if isinstance(scaling, dict) and own in scaling}
    label = f"the PEFT model's adapter {own!r}"
    settings = model.peft_config[own].to_dict()
    files = (TensorFile(label, read),)
    whole = TensorFile(label, lambda: read(embeddings=True))
    config = inner.config.to_dict()
    rows = len(getattr(inner.get_input_embeddings(), "weight", ()))
    return LoRACheckpoint("", label, settings, files, "the PEFT model's config", config, scalings, rows, whole)


def _is_merged(model: Any, key: str) -> bool:
    return ".base_layer." in key and bool(model.get_submodule(key.partition(".base_layer.")[0]).merged)
