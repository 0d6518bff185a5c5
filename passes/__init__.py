"""A pass rewrites a traced FX graph in place, and pipeline.py lists the passes in order.

The names that this module exports are public, for users who write their own passes.
"""

from compile_engine.passes.user.custom_ops import tokenwise
from compile_engine.passes.user.rewriting import append, find, find_outputs, replace

__all__ = ["append", "find", "find_outputs", "replace", "tokenwise"]
