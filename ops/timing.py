"""Time per op. Compiled code calls the kernels directly, where torch's profiler does not see them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from compile_engine.ops import native
from compile_engine.ops.glue import op_name
from compile_engine.ops.registry import KERNEL_OPS


class OpTimer:
    def __init__(self) -> None:
        self._totals = (ctypes.c_double * (2 * len(KERNEL_OPS)))()  # seconds and calls, for each op

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Counts the calls of this thread."""
        native.time_into(self._totals)
        try:
            yield
        finally:
            native.time_into(None)

    def totals(self) -> dict[str, tuple[float, int]]:
        rows = zip(KERNEL_OPS, self._totals[::2], self._totals[1::2], strict=True)
        return {op_name(op): (seconds, int(calls)) for op, seconds, calls in rows if calls}
