"""This module times the CPU kernels. Compiled code calls them directly, where torch's profiler does not see them."""

import ctypes
from typing import Self

from compile_engine.ops.cpu import native
from compile_engine.ops.cpu.glue import op_name
from compile_engine.ops.registry import KERNEL_OPS

_NAMES = [op_name(op) for op in KERNEL_OPS]


class OpTimer:
    """An OpTimer counts the kernel calls of the thread that has entered it."""

    def __init__(self) -> None:
        self._totals = (ctypes.c_double * (2 * len(KERNEL_OPS)))()  # seconds and calls, for each op

    def __enter__(self) -> Self:
        native.time_into(self._totals)
        return self

    def __exit__(self, *_: object) -> None:
        native.time_into(None)

    def totals(self) -> dict[str, tuple[float, int]]:
        """Returns the seconds and the calls of each op that was called."""
        rows = zip(_NAMES, self._totals[::2], self._totals[1::2], strict=True)
        return {name: (seconds, int(calls)) for name, seconds, calls in rows if calls}
