"""These records say how a program was made.

Dumps and reports are built from them, and they hold no weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.ops.cpu.glue import op_name
from compile_engine.ops.registry import KERNEL_OPS, NAMESPACE

UNCOMPILED = "torch, op by op"  # in the place of a compiler's name


@dataclass(frozen=True)
class GeneratedCode:
    """The generated code is what Inductor made of one subgraph."""

    code: Mapping[str, str] = field(default_factory=dict)  # by the ending of a file's name
    kernels: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the subgraph's values that each computes


class CompileInfo(NamedTuple):
    spec: ModelSpec
    history: bytes  # see passes/graph/history.py
    traces: int  # 1 if this start traced the model, and 0 if the cache had the trace
    # The warm-up fills in the rest.
    compiler: str = ""
    generated: Sequence[GeneratedCode] = ()  # for each subgraph
    debug_files: Mapping[str, Path] = {}  # by the subgraph's title

    @property
    def is_compiled(self) -> bool:
        return self.compiler != UNCOMPILED

    @property
    def kernel_ops(self) -> list[str]:
        """Lists the ops that have a kernel of ours, as the history names them."""
        return [f"{NAMESPACE}.{op_name(op)}" for op in KERNEL_OPS]
