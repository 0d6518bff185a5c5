"""A self-drafter is a 4-bit copy of a worker's model, which reads the model's caches, RoPE tables and adapters."""

from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.errors import UnsupportedModelError
from compile_engine.executor.dummy_steps import small_steps
from compile_engine.executor.worker_drafter import WorkerDrafter
from compile_engine.metadata.graph_inputs import Constant, Input, MetadataInput, Task, Weight
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.model import Caches, CompiledModel
from compile_engine.runner.model_runner import ModelRunner


class SelfDrafter(WorkerDrafter):
    def __init__(self, config: WorkerConfig, served: CompiledModel, cache: Cache) -> None:
        super().__init__(config, cache)
        shared = {source: tensor for source, tensor in self.model.spec.inputs if _is_shared(source)}
        if not shared.items() <= set(served.spec.inputs) or self.model.spec.kv_groups != served.spec.kv_groups:
            raise UnsupportedModelError(
                "speculative='self' is not supported for this model: in 4 bits it has other caches or adapter sites."
            )
        served.weights.share_with(self.model.weights, {source: source for source in shared})
        self.model.added_tokens_index = served.added_tokens_index

    def _caches(self, served: ModelRunner) -> Caches:
        return served.caches

    def _run_small_steps(self, lora_pool: LoRAPool) -> None:
        for plan in small_steps(lora_pool.idle_adapter(), Task.GENERATE):
            lora_pool.hold(plan.adapters)
            self.run(plan)
        lora_pool.keep_only(())


def _is_shared(source: Input) -> bool:
    if isinstance(source, Weight):
        return source.stacked  # it has the adapters' versions too
    return not isinstance(source, Constant | MetadataInput)
