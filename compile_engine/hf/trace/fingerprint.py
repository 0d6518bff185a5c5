"""This module collects everything about a model that shapes its trace, for the compile cache's key."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from compile_engine.ops.torch_private import forward_hooks

# transformers' modelling files, as shipped, have functions from these packages only.
_STOCK_PACKAGES = {"torch", "transformers", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_PLAIN_TYPES = (bool, int, float, str, type(None))
_LOCATION_KEYS = ("name_or_path", "_name_or_path")


def fingerprint(meta_model: Any) -> list[Any] | None:
    """Returns None if the model runs code from outside torch and transformers: a hook, a patch, or a user's class.

    Nothing short of a trace tells what such code does, so that model is traced at each start.
    Its compiled subgraphs are still cached, by their graphs.
    """
    modules = dict(meta_model.named_modules())
    classes = {type(module) for module in modules.values()}
    if not all(map(_is_stock_class, classes)) or any(map(_is_altered, modules.values())):
        return None
    source_files = {inspect.getfile(cls) for cls in classes if cls.__module__.startswith("transformers.")}
    config = meta_model.config.to_dict()
    config_items = [(key, repr(value)) for key, value in config.items() if key not in _LOCATION_KEYS]
    tensors = [*meta_model.named_parameters(), *meta_model.named_buffers()]
    return [
        transformers.__version__,
        sorted(Path(file).read_text(encoding="utf-8") for file in source_files),
        repr(sorted(config_items)),
        [(path, type(module).__qualname__, module_settings(module)) for path, module in modules.items()],
        [(name, list(tensor.shape)) for name, tensor in tensors],
    ]


def module_settings(module: nn.Module) -> str:
    """Returns the module's plain attributes as text that is the same in every process."""
    attributes = sorted(vars(module).items())
    return repr({key: _stable_form(value) for key, value in attributes if key not in _LOCATION_KEYS})


def _stable_form(value: Any) -> Any:
    if isinstance(value, _PLAIN_TYPES):
        return value
    if isinstance(value, torch.Tensor):
        return value.shape if value.is_meta else value.tolist()
    if isinstance(value, list | tuple):
        return [_stable_form(item) for item in value]
    return getattr(value, "__qualname__", None)


def _is_foreign(function: Any) -> bool:
    # A wrapper copies the name and the module of what it wraps, so only its globals tell where
    # it is from.
    unbound = getattr(function, "__func__", function)
    scope = getattr(unbound, "__globals__", None)
    if scope is None:
        return False
    package = scope.get("__name__", "").partition(".")[0]
    return package not in _STOCK_PACKAGES


def _is_stock_class(cls: type) -> bool:
    """Tells whether a module class is torch's or transformers', and neither it nor its modelling file is patched."""
    if cls.__module__.startswith("compile_engine.hf.draft_heads."):  # the key has the digest of our source
        return True
    if not cls.__module__.startswith(("torch.", "transformers.")):
        return False
    if _is_foreign(getattr(cls, "forward", None)):
        return False
    if not cls.__module__.startswith("transformers.models."):
        return True
    members = [*vars(cls).values(), *vars(sys.modules[cls.__module__]).values()]
    return not any(_is_foreign(member) for member in members if inspect.isfunction(member))


def _is_altered(module: nn.Module) -> bool:
    """Tells whether this one module has been given a `forward`, or a hook or function from elsewhere."""
    if "forward" in vars(module):
        return True
    if any(not inspect.isroutine(hook) or _is_foreign(hook) for hook in forward_hooks(module)):
        return True
    return any(_is_foreign(value) for value in vars(module).values() if inspect.isroutine(value))
