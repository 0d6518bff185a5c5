"""This module reads a LoRA adapter that llama.cpp has converted, and puts it back in PEFT's terms."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.hf.files.hub import is_gguf
from compile_engine.hf.gguf.architectures import Architecture, architecture_of
from compile_engine.hf.gguf.keys import check_namespaces, keys_under, sampling_fields, unsupported_key
from compile_engine.hf.gguf.weights import file_order, gguf_names
from compile_engine.lora.files.checkpoint import LoRACheckpoint, TensorFile, open_adapter
from compile_engine.quant.gguf_file import GGUFFile, read_gguf

# The config has this key until `for_model` has given the tensors the model's names.
_ARCHITECTURE = "gguf_architecture"
# These keys may stand under "adapter.". The task's name is only a label.
_KNOWN_KEYS = {"type", "lora.alpha", "alora.invocation_tokens", "lora.task_name"}


def open_any_adapter(source: Any, name: str) -> LoRACheckpoint:
    """Opens a GGUF adapter, or any source that `open_adapter` takes."""
    location = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    if not is_gguf(location):
        return open_adapter(source, name)
    try:
        file = read_gguf(Path(location))
        config = _config_of(file)
    except CompileEngineError as error:
        raise AdapterError(str(error)) from None
    tensors = {key: tensor.floats().clone() for key, tensor in file.tensors.items()}
    return LoRACheckpoint(
        location=location,
        config=config,
        config_label=location,
        files=(TensorFile(location, tensors.copy),),
        model_config_label=location,
        generation_fields=sampling_fields(file),
    )


def _config_of(file: GGUFFile) -> dict[str, Any]:
    """Returns the part of a PEFT config that the file's keys give, and refuses any key that is not known."""
    architecture = architecture_of(file)
    keys = keys_under(file, "adapter.")
    if file.metadata.get("general.type") != "adapter" or keys.get("type") != "lora":
        raise AdapterError(f"{file.path} is no LoRA adapter.")
    _check_other_keys(file)
    for key, value in keys.items():
        if key not in _KNOWN_KEYS and (key, value) != ("lora.prompt_prefix", ""):
            raise unsupported_key(file, f"adapter.{key}")
    config = {_ARCHITECTURE: architecture, "lora_alpha": keys.get("lora.alpha")}
    if invocation := keys.get("alora.invocation_tokens"):
        config |= {"alora_invocation_tokens": invocation, "task_type": "CAUSAL_LM"}
    return config


def _check_other_keys(file: GGUFFile) -> None:
    """Refuses unknown keys outside `adapter`, but not those that a converter has copied from the base model.

    llama.cpp's converter once copied all the sizes and the tokenizer, and Ollama's copies the head counts. Neither
    program reads them.
    """
    architecture = file.metadata["general.architecture"]
    check_namespaces(file, checked_elsewhere=["adapter", architecture, "tokenizer"])
    if f"{architecture}.block_count" in file.metadata:
        return
    head_counts = (f"{architecture}.attention.head_count", f"{architecture}.attention.head_count_kv")
    for key in file.metadata:
        if key.startswith((f"{architecture}.", "tokenizer.")) and key not in head_counts:
            raise unsupported_key(file, key)


def for_model(checkpoint: LoRACheckpoint, meta_model: Any) -> LoRACheckpoint:
    """Gives a GGUF adapter's tensors the model's names and order. Any other adapter is left as it is."""
    config = dict(checkpoint.config)
    architecture = config.pop(_ARCHITECTURE, None)
    if not isinstance(architecture, Architecture):
        return checkpoint
    model_type = meta_model.config.get_text_config(decoder=True).model_type
    if model_type not in (architecture.model_type, *architecture.other_model_types):
        problem = f"was converted for the architecture {architecture.model_type}, not {model_type}"
        raise AdapterError(f"{checkpoint.location} {problem}.")

    tensors, ranks = _peft_tensors(checkpoint, architecture, meta_model)
    rank = max(ranks.values())
    other_ranks = {module: module_rank for module, module_rank in ranks.items() if module_rank != rank}
    config |= {"peft_type": "LORA", "r": rank, "rank_pattern": other_ranks, "target_modules": list(ranks)}
    if not config["lora_alpha"]:  # llama.cpp then does not scale
        config |= {"lora_alpha": rank, "alpha_pattern": other_ranks}
    return replace(checkpoint.with_tensors(tensors), config=config)


def _peft_tensors(
    checkpoint: LoRACheckpoint, architecture: Architecture, meta_model: Any
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Returns the tensors under PEFT's keys, and the rank of each adapted module."""
    text_config = meta_model.config.get_text_config(decoder=True)
    unplaced = dict(checkpoint.files[0].read())
    tensors = {}
    ranks = {}
    for gguf_name, module in _language_model_matrices(meta_model).items():
        keys = [f"{gguf_name}.lora_a", f"{gguf_name}.lora_b"]
        if not all(key in unplaced and unplaced[key].dim() == 2 for key in keys):
            continue
        down, up = map(unplaced.pop, keys)
        fits = (len(up), down.shape[1]) == meta_model.get_parameter(f"{module}.weight").shape
        if fits and (permutation := file_order(gguf_name, len(up), architecture, text_config)):
            dim, order = permutation
            if dim == 0:
                up = up[order]
            else:
                down = down[:, order]
        if gguf_name == "token_embd.weight":
            tensors[f"{module}.lora_embedding_A"] = down.T
            tensors[f"{module}.lora_embedding_B"] = up
        else:
            tensors[f"{module}.lora_A.weight"] = down
            tensors[f"{module}.lora_B.weight"] = up
        ranks[module] = up.shape[1]
    if unplaced or not ranks:
        problem = "only pairs of LoRA matrices on the model's linear layers and embedding are supported"
        raise AdapterError(f"{checkpoint.location} has {min(unplaced, default='no tensor')}: {problem}.")
    return tensors, ranks


def _language_model_matrices(meta_model: Any) -> dict[str, str]:
    """Returns the modules' paths by the GGUF names of their weights.

    A vision tower has modules with the same names as the language model's, and the converter writes none of them.
    """
    modules = {*meta_model.get_decoder().modules(), meta_model.get_output_embeddings()}
    paths = {}
    for path, module in meta_model.named_modules():
        if module in modules and getattr(module, "weight", None) is not None:
            names = gguf_names(f"{path}.weight", ())
            if len(names) == 1:
                paths[names[0]] = path
    return paths
