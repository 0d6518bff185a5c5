"""This module builds the layers that sentence-transformers runs after pooling.

A layer that cannot be built raises ValueError with the end of a sentence.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from compile_engine.errors import first_line
from compile_engine.quant.weight import holds_plain_values

Layer = Callable[[Tensor], Tensor]
# It takes the parts of a path within the model's folder, and returns the file if there is one.
FileFinder = Callable[..., Path | None]

_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")


def activation_layer(class_path: str) -> Layer:
    """Builds an activation by its name alone. Nothing that a file names is imported."""
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in _ACTIVATIONS:
        raise ValueError(f"the activation {class_path!r} is not supported")
    return getattr(nn, name)()


def dense_layer(find: FileFinder, folder: str, settings: Mapping[str, Any]) -> Layer:
    """Builds the Dense module that is saved in `folder`."""
    state = _read_weights(find, folder)
    activation = activation_layer(settings.get("activation_function") or "torch.nn.Tanh")
    weight = state["linear.weight"]
    has_residual = bool(settings.get("use_residual"))

    expected_names = {"linear.weight"}
    if settings.get("bias", True):
        expected_names.add("linear.bias")
    if has_residual and weight.shape[0] != weight.shape[1]:
        expected_names.add("residual.weight")
    if unread := sorted(state.keys() - expected_names):
        raise ValueError(f"a Dense module has {unread[0]}, which its config.json has no place for")
    if missing := sorted(expected_names - state.keys()):
        raise ValueError(f"a Dense module lacks {missing[0]}")

    def layer(x: Tensor) -> Tensor:
        out = activation(functional.linear(x, weight, state.get("linear.bias")))
        if not has_residual:
            return out
        if "residual.weight" in state:
            return out + functional.linear(x, state["residual.weight"])
        return out + x

    return layer


def _read_weights(find: FileFinder, folder: str) -> dict[str, Tensor]:
    if file := find(folder, "model.safetensors"):
        state = load_file(file)
    elif file := find(folder, "pytorch_model.bin"):
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"{folder}/pytorch_model.bin cannot be read: {first_line(error)}") from None
    else:
        raise ValueError(f"{folder} has no weights")
    for name, tensor in state.items():
        if not holds_plain_values(tensor):
            raise ValueError(f"{name} in {folder} is {tensor.dtype}, and quantized modules are not supported")
    return {name: tensor.to(torch.float32, copy=True) for name, tensor in state.items()}
