"""The third stage starts the workers, each of which compiles the subgraphs and loads its shard of the weights."""

from contextlib import ExitStack
from dataclasses import dataclass

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import is_compiled
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.config import EngineConfig
from compile_engine.executor.worker import Executor, UniProcExecutor, Worker
from compile_engine.executor.worker_memory import WorkerMemory
from compile_engine.runner.communicator import Communicator
from compile_engine.startup.describe import DescribedModel


@dataclass(frozen=True)
class LoadedWorkers:
    """Loaded workers have the program and its weights, and no KV cache yet."""

    executor: Executor
    memory: WorkerMemory  # the first rank's


def load(model: DescribedModel, config: EngineConfig, cache: Cache, undo: ExitStack) -> LoadedWorkers:
    """Starts the workers. `undo` closes them if the start fails from here on."""
    executor = _start_executor(model, config, cache)
    undo.callback(executor.close)
    return LoadedWorkers(executor, memory=executor.collective_rpc(Worker.memory)[0])


def _start_executor(model: DescribedModel, config: EngineConfig, cache: Cache) -> Executor:
    configs = worker_configs(model, config, cache)
    if config.parallel.executor is None:
        return UniProcExecutor(Worker(configs[0], cache))

    assert model.source_bundle  # there is no warm start with ranks in other processes
    source = model.source_bundle.source
    num_ranks = len(configs)
    if config.parallel.executor == "mp":
        from compile_engine.executor.multiproc import MultiprocExecutor

        return MultiprocExecutor(num_ranks).start(configs, source)
    from compile_engine.executor.ray_executor import RayExecutor

    return RayExecutor(num_ranks, config.parallel.ray_address).start(configs, source)


def worker_configs(model: DescribedModel, config: EngineConfig, cache: Cache) -> list[WorkerConfig]:
    """Returns a config for each rank."""
    spec = model.manifest.spec
    if model.packed_weights:
        configs = [_config_with_packed_weights(model, config)]
    else:
        from compile_engine.startup.cold_start import worker_config

        assert model.source_bundle
        configs = [worker_config(model.source_bundle, spec, config, rank) for rank in range(spec.ranks)]
    # A job may have only the manifest left to store. Then the subgraphs are in the cache, and the
    # workers use them.
    defers_compile = model.compile_job is not None and not is_compiled(spec, cache)
    return [rank_config._replace(defers_compile=defers_compile) for rank_config in configs]


def _config_with_packed_weights(model: DescribedModel, config: EngineConfig) -> WorkerConfig:
    return WorkerConfig(
        spec=model.manifest.spec,
        target=model.manifest.target,
        compile=config.compile,
        max_loras=config.lora.max_loras,
        micro_batches=config.parallel.micro_batches,
        communicator=Communicator(),
        read_state=dict,  # it is never called
        owns_weights=True,
        weights=model.packed_weights,
    )
