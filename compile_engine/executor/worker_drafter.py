"""A worker's drafter is a second model on its device, which reads the served model's KV cache."""

from abc import ABC, abstractmethod

from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import WorkerConfig, load_model, switch_to_compiled
from compile_engine.metadata.padding import GraphShape
from compile_engine.metadata.plan import ChunkResult, StepPlan
from compile_engine.runner.cuda_graphs import GraphConfig
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.model import Caches
from compile_engine.runner.model_runner import ModelRunner


class WorkerDrafter(ABC):
    def __init__(self, config: WorkerConfig, cache: Cache) -> None:
        self.model, self.compiler = load_model(config, cache)
        self.runner: ModelRunner | None = None
        self._max_tokens = 0
        own_weights = [source for source in self.model.spec.weights if source not in config.borrowed]
        self.nbytes = sum(self.model.weights[source].nbytes for source in own_weights)

    @abstractmethod
    def _caches(self, served: ModelRunner) -> Caches:
        """Returns the caches whose slots a pass fills."""

    @abstractmethod
    def _run_small_steps(self, lora_pool: LoRAPool) -> None: ...

    def warm_up(self, served: ModelRunner, lora_pool: LoRAPool, graphs: GraphConfig | None) -> None:
        """Runs every kind of step once, now that the served model has its caches."""
        caches = self._caches(served)
        self.runner = ModelRunner(self.model, caches)
        self._run_small_steps(lora_pool)
        self.compiler.warming = False
        if graphs:
            self._max_tokens = graphs.draft_tokens
            small_graphs = graphs._replace(sequences=min(graphs.sequences, self._max_tokens), tokens=self._max_tokens)
            self.runner = ModelRunner(self.model, caches, graphs=small_graphs)

    def capture_graph(self, shape: GraphShape) -> None:
        """Captures one of the served model's shapes, if a pass can have it."""
        assert self.runner and self.runner.graphs
        if shape.tokens <= self._max_tokens:
            self.runner.graphs.graph(shape)

    def run(self, plan: StepPlan) -> list[ChunkResult]:
        assert self.runner
        self.runner.abandon_step()
        self.runner.forward(plan)
        self.runner.sample(plan.columns.sample)
        return self.runner.results()

    def use_compiled(self) -> None:
        self.compiler = switch_to_compiled(self.model, Cache())
