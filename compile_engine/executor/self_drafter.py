"""A self-drafter is a 4-bit copy of a worker's model, which reads the model's caches, RoPE tables and adapters."""

from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import WorkerConfig, load_model, switch_to_compiled
from compile_engine.errors import UnsupportedModelError
from compile_engine.executor.dummy_steps import small_steps
from compile_engine.metadata.graph_inputs import Constant, Input, MetadataInput, Task, Weight
from compile_engine.metadata.padding import GraphShape
from compile_engine.metadata.plan import ChunkResult, StepPlan
from compile_engine.runner.cuda_graphs import GraphConfig
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.model import CompiledModel
from compile_engine.runner.model_runner import ModelRunner


class SelfDrafter:
    def __init__(self, config: WorkerConfig, served: CompiledModel, cache: Cache) -> None:
        self.model, self.compiler = load_model(config, cache)
        self.runner: ModelRunner | None = None
        self._max_tokens = 0
        self.nbytes = sum(self.model.weights[source].nbytes for source in self.model.spec.weights)

        shared = {source: tensor for source, tensor in self.model.spec.inputs if _is_shared(source)}
        if not shared.items() <= set(served.spec.inputs) or self.model.spec.kv_groups != served.spec.kv_groups:
            raise UnsupportedModelError(
                "speculative='self' is not supported for this model: in 4 bits it has other caches or adapter sites."
            )
        served.weights.share_with(self.model.weights, shared.keys())
        self.model.added_tokens_index = served.added_tokens_index

    def warm_up(self, served: ModelRunner, lora_pool: LoRAPool, graphs: GraphConfig | None) -> None:
        """Runs every kind of step once, now that the served model has its caches."""
        self.runner = ModelRunner(self.model, served.caches)
        for plan in small_steps(lora_pool.idle_adapter(), Task.GENERATE):
            lora_pool.hold(plan.adapters)
            self.run(plan)
        lora_pool.keep_only(())
        self.compiler.warming = False
        if graphs:
            self._max_tokens = graphs.draft_tokens
            small_graphs = graphs._replace(sequences=min(graphs.sequences, self._max_tokens), tokens=self._max_tokens)
            self.runner = ModelRunner(self.model, served.caches, graphs=small_graphs)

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


def _is_shared(source: Input) -> bool:
    if isinstance(source, Weight):
        return source.stacked  # it has the adapters' versions too
    return not isinstance(source, Constant | MetadataInput)
