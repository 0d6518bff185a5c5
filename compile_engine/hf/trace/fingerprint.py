"""Everything about a model that shapes its trace, for the cache key."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from compile_engine.ops.torch_private import forward_hooks

# Packages whose functions appear in transformers' modelling files as shipped.
_LIBRARIES = {"torch", "transformers", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_PLAIN = (bool, int, float, str, type(None))
_PLACE = ("name_or_path", "_name_or_path")


def fingerprint(meta_model: Any) -> list[Any] | None:
    """None if the model runs code from outside torch and transformers: a hook, a patch, a class of the user's.

    Nothing short of a trace tells what such code does, so the model is traced at each start. Its compiled subgraphs
    are still cached, by their graphs.
    """
    classes = {type(module) for module in meta_model.modules()}
    files = {inspect.getfile(kind) for kind in classes if kind.__module__.startswith("transformers.")}
    if not all(map(_is_stock, classes)) or any(map(_is_altered, meta_model.modules())):
        return None
    tensors = (*meta_model.named_parameters(), *meta_model.named_buffers())
    return [
        transformers.__version__,
        sorted(Path(file).read_text(encoding="utf-8") for file in files),
        repr(sorted((key, repr(value)) for key, value in meta_model.config.to_dict().items() if key not in _PLACE)),
        [(path, type(module).__qualname__, module_settings(module)) for path, module in meta_model.named_modules()],
        [(name, list(tensor.shape)) for name, tensor in tensors],
    ]


def module_settings(module: nn.Module) -> str:
    def show(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape if value.is_meta else value.tolist()
        if isinstance(value, list | tuple):
            return [show(item) for item in value]
        return value if isinstance(value, _PLAIN) else getattr(value, "__qualname__", None)

    return repr({key: show(value) for key, value in sorted(vars(module).items()) if key not in _PLACE})


def _is_foreign(function: Any) -> bool:
    # By its globals, since a wrapper copies the name and the module of what it wraps.
    scope = getattr(getattr(function, "__func__", function), "__globals__", None)
    return scope is not None and scope.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _is_stock(kind: type) -> bool:
    if not kind.__module__.startswith(("torch.", "transformers.")) or _is_foreign(getattr(kind, "forward", None)):
        return False
    if not kind.__module__.startswith("transformers.models."):
        return True
    scope = vars(sys.modules[kind.__module__])
    functions = [value for value in (*vars(kind).values(), *scope.values()) if inspect.isfunction(value)]
    return not any(map(_is_foreign, functions))


def _is_altered(module: nn.Module) -> bool:
    hooks = forward_hooks(module)
    attributes = [value for value in vars(module).values() if inspect.isroutine(value)]
    opaque = any(not inspect.isroutine(hook) for hook in hooks)
    return "forward" in vars(module) or opaque or any(map(_is_foreign, (*hooks, *attributes)))
