"""An assistant is a small model without a KV cache of its own. It reads the worker's, and its program has no write."""

import numpy as np

from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.executor.dummy_steps import sampled_chunk
from compile_engine.executor.worker_drafter import WorkerDrafter
from compile_engine.metadata.padding import GraphShape
from compile_engine.metadata.plan import ImageTokens, StepPlan
from compile_engine.runner.lora_pool import LoRAPool
from compile_engine.runner.model import Caches, CompiledModel
from compile_engine.runner.model_runner import ModelRunner


class Assistant(WorkerDrafter):
    """A pass has one token for each sequence, and no adapters."""

    def __init__(self, config: WorkerConfig, served: CompiledModel, cache: Cache) -> None:
        super().__init__(config, cache)
        self._own_caches = self.model.bind_new_caches(num_blocks=1)._replace(kv=[])
        served.weights.share_with(self.model.weights, config.borrowed)

    def capture_graph(self, shape: GraphShape) -> None:
        if not shape.mixed and not shape.adapters:
            super().capture_graph(shape)

    def _caches(self, served: ModelRunner) -> Caches:
        return self._own_caches

    def _run_small_steps(self, lora_pool: LoRAPool) -> None:
        # The first states make their table grow, which must come before any CUDA graph is captured.
        (table,) = self.model.image_tables(rows=1)
        states = np.zeros((1, 1, table.shape[1]), np.float32)
        as_an_image = ImageTokens(np.arange(1), [states], rope_shifts=(), bidirectional_span=())
        chunk = sampled_chunk(1)._replace(images=as_an_image)
        for num_sequences in (2, 1):  # some back ends compile again for a size of 1
            self.run(StepPlan((chunk,) * num_sequences))
