"""compile_engine is an LLM inference engine on torch.compile and FX graphs.

    import compile_engine

    engine = compile_engine.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(engine.generate("The capital of France is", max_tokens=8)[0].text)
    engine.serve()  # OpenAI's API, on 127.0.0.1:8000

`load` returns an `Engine`, and `check` compares an engine with transformers. Every error that the
package raises on purpose is a `CompileEngineError`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from compile_engine.errors import AdapterError, CompileEngineError, RequestError, UnsupportedModelError
from compile_engine.outputs import Completion
from compile_engine.process_tuning import without_collections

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

# These import torch and transformers, which takes seconds that `--help` and the scheduler should
# not pay. Each name maps to its module in entrypoints/.
_LAZY = {"Engine": "api", "load": "api", "check": "check"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'compile_engine' has no attribute {name!r}")
    with without_collections():
        module = import_module(f"compile_engine.entrypoints.{_LAZY[name]}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return __all__
