"""A worker is all that lives on one device. An executor is the engine's way to its workers, one for each rank."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import AOTInductorCompiler, NoCompiler
from compile_engine.compiler.compile_info import GeneratedCode
from compile_engine.compiler.loader import WorkerConfig, load_model, switch_to_compiled
from compile_engine.console import progress
from compile_engine.executor.assistant import Assistant
from compile_engine.executor.dummy_steps import fixed_step, largest_step, plain_step, small_steps
from compile_engine.executor.self_drafter import SelfDrafter
from compile_engine.executor.worker_drafter import WorkerDrafter
from compile_engine.executor.worker_memory import WorkerMemory, measure_memory
from compile_engine.metadata.graph_inputs import Weight
from compile_engine.metadata.padding import FixedShapes, GraphShape
from compile_engine.metadata.plan import ChunkResult, RopeSlice, SampleSpec, StepPlan
from compile_engine.ops.cpu import native
from compile_engine.ops.timing import OpTimer
from compile_engine.runner.cuda_graphs import GraphConfig
from compile_engine.runner.kernel_times import KernelTimer
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.memory import FreeMemory, free_device_memory, free_host_bytes
from compile_engine.runner.model_runner import ModelRunner
from compile_engine.runner.rope_cache import RopeCache, RopeTable
from compile_engine.runner.threads import thread_count

if TYPE_CHECKING:
    from compile_engine.hf.source import ModelSource

P = ParamSpec("P")
T = TypeVar("T")
WorkerCall = Callable[Concatenate["Worker", P], T]


class StepCost(NamedTuple):
    program_s: float
    ops: dict[str, tuple[float, int]]  # seconds and calls


class StepResult(NamedTuple):
    chunks: list[ChunkResult]
    cost: StepCost | None  # the first rank's, if the step was timed


class WarmedUp(NamedTuple):
    """These are the fields of CompileInfo that only a worker's compiler knows."""

    compiler: str
    generated: list[GeneratedCode]
    debug_files: dict[str, Path]


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU the thread's current device, on which Triton launches."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Worker:
    """One thread uses a worker at a time. RoPE tables and adapters are inputs, so changing them compiles nothing."""

    def __init__(self, config: WorkerConfig, cache: Cache) -> None:
        self.model, self.compiler = load_model(config, cache)
        self.device = self.model.device
        # Until `warm_up`, the KV cache is only large enough for steps that write nowhere.
        self.runner = ModelRunner(self.model, self.model.bind_new_caches(num_blocks=2))
        self.rope_cache = RopeCache(self.device)
        self._kernel_timer: KernelTimer | None = None
        self.drafter: WorkerDrafter | None = None
        with on_device(self.device):
            self.lora_pool = LoRAPool(self.model, config.max_loras, in_place=not config.target.triton)

    # A step is these three calls. See ModelRunner.

    def forward(self, plan: StepPlan) -> None:
        with on_device(self.device):
            if plan.adapters:
                self.lora_pool.hold(plan.adapters)
            self.runner.forward(plan)

    def sample(self, specs: Sequence[SampleSpec | None]) -> None:
        with on_device(self.device):
            self.runner.sample(specs)

    def results(self) -> list[ChunkResult]:
        """Waits for the results. Under tensor parallelism all ranks have the same, and the first returns them."""
        results = self.runner.results()
        if self.model.spec.is_tensor_parallel and self.model.communicator.rank:
            return []
        return results

    # Adapters and RoPE tables.

    def add_rope_tables(self, tables: Sequence[RopeTable]) -> tuple[RopeSlice, ...]:
        try:
            return tuple(map(self.rope_cache.add, tables))
        finally:
            self.model.bind_rope_tables(self.rope_cache.tables)

    def keep_only(self, keys: Collection[bytes]) -> None:
        """Frees every adapter and RoPE table that has none of these keys."""
        self.lora_pool.keep_only(keys)
        self.rope_cache.keep_only(keys)
        self.model.bind_rope_tables(self.rope_cache.tables)

    # Start-up.

    def load_drafter(self, config: WorkerConfig) -> int:
        """Loads the model's assistant or its 4-bit copy, and returns its size in bytes."""
        kind = Assistant if config.borrowed else SelfDrafter
        self.drafter = kind(config, self.model, Cache())
        return self.drafter.nbytes

    def free_memory(self, table: RopeTable | None, tokens: int, sequences: int) -> FreeMemory:
        """Returns what is free for the caches. A GPU runs the largest step, under `table`, to see what that takes."""
        if table is None:  # the ranks may well share the host
            return FreeMemory(free_host_bytes() // self.model.communicator.world_size)
        return free_device_memory(self.device, lambda: self.profile_run(table, tokens, sequences))

    def reserve_lora_memory(self, nbytes: int, step_bytes: int) -> None:
        self.lora_pool.reserve(nbytes, step_bytes)

    def profile_run(self, table: RopeTable, tokens: int, sequences: int) -> None:
        self.add_rope_tables([table])
        plan = largest_step(tokens, sequences, table.length)
        run_step(self, dataclasses.replace(plan, adapters={1: self.lora_pool.idle_adapter()}))
        self.keep_only(())

    def warm_up(
        self, num_blocks: int, num_slots: int, sequences: int, graphs: GraphConfig | None, shapes: FixedShapes | None
    ) -> WarmedUp:
        """Allocates the caches, and runs every kind of step once."""
        spec = self.model.spec
        compiler = self.compiler
        idle_adapter = self.lora_pool.idle_adapter()
        compiles_no_more = isinstance(compiler, AOTInductorCompiler | NoCompiler) and self.device.type == "cpu"
        if not shapes:
            plans = [plain_step(spec.task)] if compiles_no_more else small_steps(idle_adapter, spec.task)
            for plan in plans:
                run_step(self, plan)
        self.lora_pool.keep_only(())
        with on_device(self.device):
            caches = self.model.bind_new_caches(num_blocks, num_slots, num_steering_slots=min(sequences, num_blocks))
            self.runner = ModelRunner(self.model, caches, graphs=graphs, shapes=shapes)
        if self.drafter:
            with on_device(self.device):
                self.drafter.warm_up(self.runner, self.lora_pool, graphs)
        if shapes:
            for size in progress(shapes.sizes, "Compiling shapes"):
                run_step(self, fixed_step(size, shapes.max_length, idle_adapter, spec.task))
            self.lora_pool.keep_only(())
        compiler.warming = False
        generated = [compiler.generated.get(subgraph.identity, GeneratedCode()) for subgraph in spec.subgraphs]
        return WarmedUp(compiler=compiler.description, generated=generated, debug_files=compiler.files)

    def graph_shapes(self, ranks: Collection[int], adapters: int) -> list[GraphShape]:
        return self.runner.graphs.shapes(ranks, adapters) if self.runner.graphs else []

    def capture_graph(self, shape: GraphShape) -> None:
        assert self.runner.graphs
        with on_device(self.device), torch.no_grad():
            self.runner.graphs.graph(shape)
            if self.drafter:
                self.drafter.capture_graph(shape)

    def use_compiled(self) -> tuple[str, dict[str, GeneratedCode]]:
        """Switches to AOTInductor's libraries, which are in the cache by now.

        Returns the compiler's description, and the code of each subgraph by its identity.
        """
        self.compiler = switch_to_compiled(self.model, Cache())
        return self.compiler.description, self.compiler.generated

    def use_compiled_drafter(self) -> None:
        assert self.drafter
        self.drafter.use_compiled()

    # Inspection.

    def time_kernels(self, on: bool) -> dict[str, tuple[float, int]]:
        """Switches the timing of a GPU's kernels on or off. Switching it off returns each op's seconds and calls."""
        timer = self._kernel_timer
        self._kernel_timer = None
        if on and self.device.type == "cuda" and not self.model.communicator.rank:
            self._kernel_timer = KernelTimer()
        return timer.stop() if timer else {}

    def kernels(self) -> str:
        """Describes the loaded kernels, for the start-up log."""
        if self.device.type == "cuda":
            return f"Triton kernels on {torch.cuda.get_device_name(self.device)}"
        instruction_set = native.instruction_set() if native.is_loaded() else "no"
        return f"{instruction_set} kernels, {thread_count()} threads"

    def num_compiles(self) -> int:
        return self.compiler.compiles + (self.drafter.compiler.compiles if self.drafter else 0)

    def weight(self, source: Weight) -> torch.Tensor:
        return self.model.weights[source]

    def rope_tensors(self) -> list[torch.Tensor]:
        return self.rope_cache.tables

    def memory(self) -> WorkerMemory:
        return measure_memory(self.model, self.rope_cache, self.lora_pool)


def run_step(worker: Worker, plan: StepPlan, timed: bool = False) -> StepResult:
    """Runs all three parts of a step, with none other in flight. A rank in another process so gets one message."""
    if timed:
        seconds_before = worker.model.seconds
        with OpTimer() as timer:
            result = run_step(worker, plan)
        return result._replace(cost=StepCost(worker.model.seconds - seconds_before, timer.totals()))
    worker.runner.abandon_step()
    worker.forward(plan)
    worker.sample(plan.columns.sample)
    return StepResult(worker.results(), cost=None)


def run_draft_pass(worker: Worker, plan: StepPlan) -> list[ChunkResult]:
    """Runs a step of the model's assistant or its 4-bit copy."""
    assert worker.drafter
    with on_device(worker.device):
        if plan.adapters:
            worker.lora_pool.hold(plan.adapters)
        return worker.drafter.run(plan)


class Executor(ABC):
    """One thread uses an executor at a time, but for the methods that say otherwise."""

    def execute(self, plan: StepPlan, timed: bool = False) -> StepResult:
        """Runs a whole step on every worker."""
        results = self.with_plan(run_step, plan, timed)
        if not plan.by_rank:
            return results[0]
        chunks = []
        for rank_plan, result in zip(plan.by_rank, results, strict=True):
            is_dummy = not rank_plan.chunks[0].block_ids
            if not is_dummy:
                chunks += result.chunks
        return StepResult(chunks, results[0].cost)

    @abstractmethod
    def with_plan(self, function: Callable[..., T], plan: StepPlan, *args: Any) -> list[T]:
        """Calls the function on every worker, with the plan as that rank needs it."""

    @abstractmethod
    def collective_rpc(self, function: WorkerCall[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Calls the function on every worker at once. It may be pickled, and so may its arguments and its result."""

    @abstractmethod
    def load_drafter(self, configs: Sequence[WorkerConfig], source: "ModelSource | None") -> int:
        """Has each worker load its shard of the model's assistant or 4-bit copy, and returns the first one's bytes."""

    @abstractmethod
    def keep_only(self, keys: Collection[bytes]) -> None:
        """Frees every adapter and RoPE table that has none of these keys."""

    @abstractmethod
    def watch(self, on_death: Callable[[str], None]) -> None:
        """Has some thread call `on_death` with the reason if a worker dies, even between two calls."""

    def activity(self) -> object:
        """Returns a value that changes while a worker computes, or None for a worker in this process.

        Any thread may call it.
        """
        return None

    def interrupt(self) -> None:
        """Kills the workers that have a process of their own, which ends a call that hangs. Any thread may call it."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Frees the workers. It may be called again."""


class UniProcExecutor(Executor):
    """This executor has one worker, which runs in the engine's own thread."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._device = worker.device

    def with_plan(self, function: Callable[..., T], plan: StepPlan, *args: Any) -> list[T]:
        return [function(self.worker, plan, *args)]

    def collective_rpc(self, function: WorkerCall[P, T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return [function(self.worker, *args, **kwargs)]

    def load_drafter(self, configs: Sequence[WorkerConfig], source: "ModelSource | None") -> int:
        return self.worker.load_drafter(configs[0])

    def keep_only(self, keys: Collection[bytes]) -> None:
        self.worker.keep_only(keys)

    def watch(self, on_death: Callable[[str], None]) -> None:
        """The worker lives as long as the process, so there is nothing to watch."""

    def close(self) -> None:
        if hasattr(self, "worker"):
            del self.worker
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
