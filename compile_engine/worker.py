"""What lives on one device: the program with its weights, the KV pool, the rotary tables and the adapters' slots."""

import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from compile_engine.adapters.store import AdapterStore
from compile_engine.compiling.binding import Assignment, build_program
from compile_engine.compiling.blueprint import Generated
from compile_engine.compiling.cache import Cache
from compile_engine.devices import on_device
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import ChunkResult, RotarySpan, StepPlan
from compile_engine.models.rotary_tables import RotaryTables, Stretch
from compile_engine.ops.timing import OpTimer
from compile_engine.passes.inputs import RotaryTable, Weight
from compile_engine.progress import progress
from compile_engine.runner.graphs import Capture
from compile_engine.runner.memory import free_device_bytes, free_host_bytes
from compile_engine.runner.runner import Runner
from compile_engine.warm_up import decode_step, fixed_step, largest_step, small_steps


class StepCost(NamedTuple):
    program_s: float
    ops: dict[str, tuple[float, int]]  # seconds and calls


class Compilation(NamedTuple):
    """The last fields of a Blueprint."""

    compiler: str
    generated: Sequence[Generated]
    debug_files: dict[str, Path]


class Worker:
    """Used by one thread at a time. Tables and adapters are the program's inputs, so changing them compiles nothing."""

    def __init__(self, assignment: Assignment, cache: Cache) -> None:
        """Until `warm_up`, its pool is only large enough for steps that write nowhere."""
        self.program, self.compiler = build_program(assignment, cache)
        self.runner = Runner(self.program, num_blocks=2)
        self.rotary = RotaryTables(self.program.device)
        with on_device(self.program.device):
            self.adapters = AdapterStore(self.program, assignment.options.max_loras)

    def run(self, plan: StepPlan) -> list[ChunkResult]:
        with on_device(self.program.device):
            self.adapters.hold(plan.adapters)
            return self.runner.run(plan)

    def run_timed(self, plan: StepPlan) -> tuple[list[ChunkResult], StepCost]:
        before = self.program.seconds
        with OpTimer() as timer:
            results = self.run(plan)
        return results, StepCost(self.program.seconds - before, timer.totals())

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

    @property
    def block_bytes(self) -> int:
        """Of one KV block."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.program.kv_blocks)

    def free_blocks(self, stretch: Stretch | None, tokens: int, sequences: int) -> int:
        """How many would fit. A GPU runs the largest step under `stretch`, to see what must be left for it."""
        if stretch is None:  # the ranks may well share the host
            return free_host_bytes() // self.program.ranks.count // self.block_bytes
        return (
            free_device_bytes(self.program.device, lambda: self.trial(stretch, tokens, sequences)) // self.block_bytes
        )

    def trial(self, stretch: Stretch, tokens: int, sequences: int) -> None:
        self.add_stretches([stretch])
        self.run(largest_step(tokens, sequences, stretch.length))
        self.keep_only(())

    def warm_up(
        self, num_blocks: int, sequences: int, capture: Callable[[], Capture] | None, shapes: FixedShapes | None
    ) -> Compilation:
        """Takes its KV pool, and runs every kind of step once."""
        idle, layout = self.adapters.idle_adapter(), self.program.layout
        for plan in () if shapes else small_steps(idle, layout.task):
            self.run(plan)
        self.keep_only(set(self.rotary.places))
        with on_device(self.program.device):
            self.runner = Runner(self.program, num_blocks, sequences, capture, shapes)
        if shapes:
            for size in progress(shapes.sizes, "Compiling shapes"):
                self.run(fixed_step(size, shapes.max_length, idle, layout.task))
            self.keep_only(set(self.rotary.places))
        # The largest first, so that the others fit into its memory.
        for size in progress(self.runner.graphs.sizes[::-1], "Capturing graphs") if self.runner.graphs else ():
            self.run(decode_step(size))
        self.compiler.warming = False
        generated = [self.compiler.generated.get(block.identity, Generated()) for block in layout.blocks]
        return Compilation(self.compiler.description, generated, self.compiler.files)

    def weight(self, source: Weight) -> torch.Tensor:
        return self.program.bound(source)

    def _bind_tables(self) -> None:
        self.program.bind({RotaryTable(index): table for index, table in enumerate(self.rotary.tables)})
