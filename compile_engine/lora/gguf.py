"""A LoRA adapter that llama.cpp has converted, back in PEFT's terms."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compile_engine.errors import AdapterError, CompileEngineError
from compile_engine.hf.gguf_config import Architecture, architecture_of
from compile_engine.hf.gguf_weights import file_order, gguf_names
from compile_engine.hf.hub import is_gguf
from compile_engine.lora.checkpoint import LoRACheckpoint, TensorFile, open_adapter
from compile_engine.quant.gguf_file import read_gguf

_ARCHITECTURE = "gguf_architecture"  # in the config, until the tensors have the model's names


def open_any_adapter(source: Any, name: str) -> LoRACheckpoint:
    location = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    if not is_gguf(location):
        return open_adapter(source, name)
    try:
        file = read_gguf(Path(location))
        architecture = architecture_of(file)
    except CompileEngineError as error:
        raise AdapterError(str(error)) from None
    if (file.metadata.get("general.type"), file.metadata.get("adapter.type")) != ("adapter", "lora"):
        raise AdapterError(f"{location} is no LoRA adapter.")
    if file.metadata.get("adapter.alora.invocation_tokens"):
        raise AdapterError(f"{location} is an activated LoRA, which applies to only a part of each prompt.")
    tensors = {name: tensor.floats().clone() for name, tensor in file.tensors.items()}
    config = {_ARCHITECTURE: architecture, "lora_alpha": file.metadata.get("adapter.lora.alpha")}
    return LoRACheckpoint(location, location, config, (TensorFile(location, tensors.copy),), location, {})


def for_model(saved: LoRACheckpoint, meta_model: Any) -> LoRACheckpoint:
    """Any other adapter is left as it is."""
    architecture = saved.config.get(_ARCHITECTURE)
    if not isinstance(architecture, Architecture):
        return saved
    left, tensors, ranks = dict(saved.files[0].read()), dict[str, Tensor](), dict[str, int]()
    for name in meta_model.state_dict():
        (theirs, *fused), module = gguf_names(name, ()) or [""], name.removesuffix(".weight")
        if fused or not all(left.get(f"{theirs}.lora_{half}", torch.empty(0)).dim() == 2 for half in "ab"):
            continue
        down, up = left.pop(f"{theirs}.lora_a"), left.pop(f"{theirs}.lora_b")
        if (len(up), down.shape[1]) == meta_model.get_parameter(name).shape:
            dim, order = file_order(theirs, len(up), architecture, meta_model.config) or (0, slice(None))
            down, up = (down[:, order], up) if dim else (down, up[order])
        if theirs == "token_embd.weight":
            tensors |= {f"{module}.lora_embedding_A": down.T, f"{module}.lora_embedding_B": up}
        else:
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        ranks[module] = up.shape[1]
    if left or not ranks:
        problem = "only pairs of LoRA matrices on the model's linear layers and embedding are supported"
        raise AdapterError(f"{saved.location} has {min(left, default='no tensor')}: {problem}.")
    alpha, rank = saved.config["lora_alpha"], max(ranks.values())
    odd = {module: own for module, own in ranks.items() if own != rank}
    # Without an alpha, llama.cpp does not scale.
    config = {"peft_type": "LORA", "r": rank, "rank_pattern": odd, "target_modules": list(ranks)}
    config |= {"lora_alpha": alpha or rank, "alpha_pattern": {} if alpha else odd}
    return replace(saved, config=config, files=(TensorFile(saved.location, tensors.copy),))
