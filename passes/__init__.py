"""Graph in, graph out. `pipeline.py` has their order. The names here are public, for passes of your own."""

from compile_engine.passes.user.custom_ops import tokenwise
from compile_engine.passes.user.rewriting import append, find, find_outputs, replace

__all__ = ["append", "find", "find_outputs", "replace", "tokenwise"]
