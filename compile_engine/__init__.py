"""An LLM inference engine on torch.compile and FX graphs: `compile_engine.load(model).serve()`."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from compile_engine.errors import AdapterError, CompileEngineError, RequestError, UnsupportedModelError
from compile_engine.outputs import Completion

if TYPE_CHECKING:
    from compile_engine.entrypoints.api import Engine, load
    from compile_engine.entrypoints.check import check

__version__ = "0.3.0"
__all__ = [
    "AdapterError",
    "CompileEngineError",
    "Completion",
    "Engine",
    "RequestError",
    "UnsupportedModelError",
    "check",
    "load",
]

# These import torch and transformers, which takes seconds that `--help` and the scheduler should not pay.
_LAZY = {"Engine": "api", "load": "api", "check": "check"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'compile_engine' has no attribute {name!r}")
    # The cycle collector would spend a fifth of that time on objects that stay.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return globals().setdefault(name, getattr(import_module(f"compile_engine.entrypoints.{_LAZY[name]}"), name))
    finally:
        if not gc.get_freeze_count():  # these two make them old, which spares them two scans
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return __all__
