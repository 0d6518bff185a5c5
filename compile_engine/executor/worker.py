"""A worker is all that lives on one device. An executor is the engine's way to its workers, one for each rank."""

import contextlib
import dataclasses
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import AOTInductorCompiler, NoCompiler
from compile_engine.compiler.compile_info import GeneratedCode
from compile_engine.compiler.loader import WorkerConfig, build_program
from compile_engine.console import progress
from compile_engine.executor.dummy_steps import fixed_step, largest_step, small_steps
from compile_engine.metadata.graph_inputs import KVCache, RopeCacheInput, StateCache, Weight
from compile_engine.metadata.padding import FixedShapes, GraphShape
from compile_engine.metadata.plan import ChunkResult, RopeSlice, SampleSpec, StepPlan
from compile_engine.ops.cpu import native
from compile_engine.ops.quantization.layout import DTYPES, read_header
from compile_engine.ops.timing import OpTimer
from compile_engine.ops.twelve_bit import is_encoded
from compile_engine.runner.cuda_graphs import GraphConfig
from compile_engine.runner.kernel_times import KernelTimer
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.memory import FreeMemory, free_device_memory, free_host_bytes
from compile_engine.runner.model_runner import ModelRunner
from compile_engine.runner.rope_cache import RopeCache, RopeTable
from compile_engine.runner.threads import thread_count

P = ParamSpec("P")
T = TypeVar("T")
WorkerCall = Callable[Concatenate["Worker", P], T]


class StepCost(NamedTuple):
    program_s: float
    ops: dict[str, tuple[float, int]]  # seconds and calls


class StepResult(NamedTuple):
    chunks: list[ChunkResult]
    cost: StepCost | None  # the first rank's, if the step was timed


class Executor(ABC):
    """Used by one thread at a time."""

    def execute(self, plan: StepPlan, timed: bool = False) -> StepResult:
        first, *others = self.with_plan(Worker.execute, plan, timed)
        if not plan.by_rank:
            return first
        owns = zip(plan.by_rank, (first, *others), strict=True)
        return first._replace(chunks=[x for own, result in owns if own.chunks[0].block_ids for x in result.chunks])

    @abstractmethod
    def with_plan(self, function: Callable[..., T], plan: StepPlan, *args: Any) -> list[T]:
        """Calls it on every worker, with the plan as that rank needs it. Equal results may be None but the first."""

    @abstractmethod
    def collective_rpc(self, function: WorkerCall[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Calls it on every worker at once. It may have to be pickled, and so may its arguments and its result."""

    @abstractmethod
    def keep_only(self, keys: Collection[bytes]) -> None:
        """Frees every adapter and RoPE table that has none of these keys."""

    @abstractmethod
    def watch(self, on_death: Callable[[str], None]) -> None:
        """If a worker dies, even between two calls, some thread calls this with the reason."""

    @property
    def takes_several_steps(self) -> bool:
        """See `StepPlan.steps`."""
        return False

    def return_soon(self) -> None:
        """For any thread. A plan of several steps ends after the current one."""
        return None

    def activity(self) -> object:
        """For any thread. It changes while a worker computes, and is None for one in the caller's own process."""
        return None

    def interrupt(self) -> None:
        """For any thread. It kills the workers that have a process of their own, which ends a call that hangs."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Frees the workers. It may be called again."""


class WorkerMemory(NamedTuple):
    """Sizes are in bytes."""

    weights: int
    weight_dtype: str
    kv_block: int
    state_slot: int
    rope_cache: int
    rope_rows: dict[bytes, range]  # of each table, by its key
    lora_pool: int
    resident_adapters: int


def _weight_dtype(weights: dict[Weight, torch.Tensor]) -> str:
    """That of the largest, or else each quantized format's share of the bytes."""
    sizes: Counter[str] = Counter()
    for packed in {tensor.data_ptr(): tensor for source, tensor in weights.items() if source.quantized}.values():
        for segment in read_header(packed)[1]:
            kind = f"{segment.bits} bits" if segment.bits else str(DTYPES[segment.dtype]).removeprefix("torch.")
            sizes[kind] += segment.end - segment.panels
    shares = ", ".join(f"{kind} ({size / sizes.total():.0%})" for kind, size in sizes.most_common())
    largest = max(weights.values(), key=lambda weight: weight.nbytes)
    return shares or ("bfloat16 (12 bits each)" if is_encoded(largest) else str(largest.dtype).removeprefix("torch."))


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the thread's current device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Worker:
    """Used by one thread at a time. RoPE tables and adapters are program inputs: changing them compiles nothing."""

    def __init__(self, config: WorkerConfig, cache: Cache) -> None:
        """Until `warm_up`, its KV cache is only large enough for steps that write nowhere."""
        self.program, self.compiler = build_program(config, cache)
        self.runner = ModelRunner(self.program, num_blocks=2)
        self.rope_cache = RopeCache(self.program.device)
        self._kernel_timer: KernelTimer | None = None
        with on_device(self.program.device):
            self.lora_pool = LoRAPool(self.program, config.max_loras, in_place=not config.target.triton)

    def execute(self, plan: StepPlan, timed: bool = False) -> StepResult:
        if timed:
            before = self.program.seconds
            with OpTimer() as timer:
                result = self.execute(plan)
            return result._replace(cost=StepCost(self.program.seconds - before, timer.totals()))
        with on_device(self.program.device):
            if plan.adapters:
                self.lora_pool.hold(plan.adapters)
            return StepResult(self.runner.run(plan), None)

    def forward(self, plan: StepPlan) -> None:
        """This and the next two are `execute` in parts. See `ModelRunner`."""
        with on_device(self.program.device):
            self.lora_pool.hold(plan.adapters)
            self.runner.forward(plan)

    def sample(self, specs: Sequence[SampleSpec | None]) -> None:
        with on_device(self.program.device):
            self.runner.sample(specs)

    def results(self) -> list[ChunkResult]:
        """All ranks have the same, and the first returns them."""
        results = self.runner.results()
        return [] if self.program.communicator.rank else results

    def time_kernels(self, on: bool) -> dict[str, tuple[float, int]]:
        """On a GPU. Switching it off returns each op's seconds and calls."""
        timer = self._kernel_timer
        self._kernel_timer = None
        if on and self.program.device.type == "cuda" and not self.program.communicator.rank:
            self._kernel_timer = KernelTimer()
        return timer.stop() if timer else {}

    def add_rope_tables(self, tables: Sequence[RopeTable]) -> tuple[RopeSlice, ...]:
        try:
            return tuple(map(self.rope_cache.add, tables))
        finally:
            self._bind_rope_cache()

    def keep_only(self, keys: Collection[bytes]) -> None:
        self.lora_pool.keep_only(keys)
        self.rope_cache.keep_only(keys)
        self._bind_rope_cache()

    def free_memory(self, table: RopeTable | None, tokens: int, sequences: int) -> FreeMemory:
        """For the caches. A GPU profiles the largest step, under `table`, to see what must be left."""
        if table is None:  # the ranks may well share the host
            return FreeMemory(free_host_bytes() // self.program.communicator.world_size)
        return free_device_memory(self.program.device, lambda: self.profile_run(table, tokens, sequences))

    def reserve_lora_memory(self, nbytes: int, step_bytes: int) -> None:
        self.lora_pool.reserve(nbytes, step_bytes)

    def profile_run(self, table: RopeTable, tokens: int, sequences: int) -> None:
        self.add_rope_tables([table])
        plan = largest_step(tokens, sequences, table.length)
        self.execute(dataclasses.replace(plan, adapters={1: self.lora_pool.idle_adapter()}))
        self.keep_only(())

    def warm_up(
        self, num_blocks: int, num_slots: int, sequences: int, graphs: GraphConfig | None, shapes: FixedShapes | None
    ) -> tuple[str, list[GeneratedCode], dict[str, Path]]:
        """Allocates the caches, and runs every kind of step once. Returns the compiler's fields of CompileInfo."""
        idle = self.lora_pool.idle_adapter()
        spec = self.program.spec
        compiler = self.compiler
        is_ready = isinstance(compiler, AOTInductorCompiler | NoCompiler) and self.program.device.type == "cpu"
        for plan in () if shapes else islice(small_steps(idle, spec.task), 1 if is_ready else None):
            self.execute(plan)
        self.keep_only(set(self.rope_cache.places))
        with on_device(self.program.device):
            self.runner = ModelRunner(self.program, num_blocks, num_slots, min(sequences, num_blocks), graphs, shapes)
        if shapes:
            for size in progress(shapes.sizes, "Compiling shapes"):
                self.execute(fixed_step(size, shapes.max_length, idle, spec.task))
            self.keep_only(set(self.rope_cache.places))
        compiler.warming = False
        generated = [compiler.generated.get(subgraph.identity, GeneratedCode()) for subgraph in spec.subgraphs]
        return compiler.description, generated, compiler.files

    def graph_shapes(self, ranks: Collection[int], adapters: int) -> list[GraphShape]:
        return self.runner.graphs.shapes(ranks, adapters) if self.runner.graphs else []

    def capture_graph(self, shape: GraphShape) -> None:
        assert self.runner.graphs
        with on_device(self.program.device), torch.no_grad():
            self.runner.graphs.graph(shape)

    def use_compiled(self) -> tuple[str, dict[str, GeneratedCode]]:
        """Switches to AOTInductor's libraries, which are in the cache by now. Returns their code, by identity."""
        compiler = AOTInductorCompiler(str(self.program.device), Cache(), self.program.spec.runs_as_one_chain)
        self.program.use([compiler.compile(subgraph) for subgraph in self.program.spec.subgraphs])
        self.compiler = compiler
        compiler.warming = False
        return compiler.description, compiler.generated

    def kernels(self) -> str:
        """For people."""
        if self.program.device.type == "cuda":
            return f"Triton kernels on {torch.cuda.get_device_name(self.program.device)}"
        kernels = f"{native.instruction_set()} kernels" if native.is_loaded() else "no kernels"
        return f"{kernels}, {thread_count()} threads"

    def num_compiles(self) -> int:
        return self.compiler.compiles

    def weight(self, source: Weight) -> torch.Tensor:
        return self.program.bound(source)

    def rope_tensors(self) -> list[torch.Tensor]:
        return self.rope_cache.tables

    def memory(self) -> WorkerMemory:
        weights = [self.weight(source) for source in self.program.spec.weights]
        return WorkerMemory(
            sum({weight.data_ptr(): weight.nbytes for weight in weights}.values()) - self.lora_pool.stack_nbytes,
            _weight_dtype({source: self.weight(source) for source in self.program.spec.weights}),
            self._entry_bytes(KVCache),
            self._entry_bytes(StateCache),
            sum(table.nbytes for table in self.rope_cache.tables),
            self.rope_cache.places.copy(),
            self.lora_pool.nbytes,
            self.lora_pool.num_residents,
        )

    def _entry_bytes(self, kind: type[KVCache | StateCache]) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.program.entries(kind))

    def _bind_rope_cache(self) -> None:
        self.program.bind({RopeCacheInput(index): table for index, table in enumerate(self.rope_cache.tables)})


class UniProcExecutor(Executor):
    """One worker, in the engine's own thread."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._device = worker.program.device

    @property
    def takes_several_steps(self) -> bool:
        return self.worker.runner.takes_several_steps

    def return_soon(self) -> None:
        if worker := vars(self).get("worker"):  # until it is closed
            worker.runner.interrupt.value = 1

    def with_plan(self, function: Callable[..., T], plan: StepPlan, *args: Any) -> list[T]:
        return [function(self.worker, plan, *args)]

    def collective_rpc(self, function: WorkerCall[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return [function(self.worker, *args, **kwargs)]

    def keep_only(self, keys: Collection[bytes]) -> None:
        self.worker.keep_only(keys)

    def watch(self, on_death: Callable[[str], None]) -> None:
        """Its worker lives as long as the process."""

    def close(self) -> None:
        vars(self).pop("worker", None)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
