"""What lives on the device: the program with its weights, the KV pool, the rotary tables and the adapters' slots."""

import contextlib
from collections.abc import Callable, Collection, Sequence

import torch

from compile_engine.adapters.store import AdapterStore
from compile_engine.compiling.program import CompiledProgram
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import ChunkResult, RotarySpan, StepPlan
from compile_engine.models.rotary_tables import RotaryTables, Stretch
from compile_engine.passes.inputs import RotaryTable
from compile_engine.runner.graphs import Capture
from compile_engine.runner.runner import Runner


class Worker:
    """Used by one thread at a time. Tables and adapters are the program's inputs, so changing them compiles nothing."""

    def __init__(self, program: CompiledProgram, max_loras: int) -> None:
        """Until `allocate`, its pool is only large enough for steps that write nowhere."""
        self.program = program
        self.runner = Runner(program, num_blocks=2)
        self.rotary = RotaryTables(program.device)
        with self._on_device():
            self.adapters = AdapterStore(program, max_loras)

    def allocate(
        self, num_blocks: int, max_sequences: int, capture: Callable[[], Capture] | None, shapes: FixedShapes | None
    ) -> None:
        with self._on_device():
            self.runner = Runner(self.program, num_blocks, max_sequences, capture, shapes)

    def run(self, plan: StepPlan) -> list[ChunkResult]:
        with self._on_device():
            self.adapters.hold(plan.adapters)
            return self.runner.run(plan)

    def add_stretches(self, stretches: Sequence[Stretch]) -> tuple[RotarySpan, ...]:
        try:
            return tuple(self.rotary.add(each) for each in stretches)
        finally:
            self._bind_tables()

    def keep_only(self, keys: Collection[bytes]) -> None:
        """Frees every adapter and rotary stretch that has none of these keys."""
        self.adapters.keep_only(keys)
        self.rotary.keep_only(keys)
        self._bind_tables()

    def _bind_tables(self) -> None:
        self.program.bind({RotaryTable(index): table for index, table in enumerate(self.rotary.tables)})

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the thread's current device."""
        device = self.program.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
