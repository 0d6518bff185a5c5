"""The fifth stage has the workers allocate the caches and run every kind of step once."""

from dataclasses import dataclass

from compile_engine.compiler.compile_info import CompileInfo
from compile_engine.config import EngineConfig
from compile_engine.executor.worker import Worker
from compile_engine.metadata.padding import FixedShapes
from compile_engine.runner.cuda_graphs import GraphConfig
from compile_engine.scheduler.sequence import ModelVariant
from compile_engine.startup.describe import DescribedModel
from compile_engine.startup.device_policy import graph_capture
from compile_engine.startup.load import LoadedWorkers
from compile_engine.startup.resolve import ResolvedOptions
from compile_engine.startup.rope_tables import rope_tables
from compile_engine.startup.size import SizedCaches


@dataclass(frozen=True, kw_only=True)
class WarmProgram:
    """A warm program can run any step without compiling."""

    base_variant: ModelVariant  # the model without an adapter, with the places of its RoPE tables
    compile_info: CompileInfo  # the manifest's, with what the compiler has generated


def warm_up(
    model: DescribedModel, workers: LoadedWorkers, caches: SizedCaches, config: EngineConfig, resolved: ResolvedOptions
) -> WarmProgram:
    manifest = model.manifest
    executor = workers.executor
    limits = resolved.step_limits

    tables = rope_tables(model, config, max_rows=caches.kv_tokens)
    rope_slices = executor.collective_rpc(Worker.add_rope_tables, tables)[0]

    graphs = None
    if new_capture := graph_capture(manifest.target, manifest.spec.task, config.compile):
        graphs = GraphConfig(
            new_capture=new_capture,
            sequences=limits.sequences,
            tokens=limits.tokens,
            draft_tokens=limits.draft_tokens,
            length=tables[-1].length,
        )
    shapes = None
    if config.compile.warmup_shapes:
        shapes = FixedShapes(
            sizes=config.compile.warmup_shapes,
            max_sequences=limits.sequences,
            max_length=caches.coordinator.longest(manifest.rope_lengths[0]),
        )

    warmed_up = executor.collective_rpc(
        Worker.warm_up,
        num_blocks=caches.num_blocks,
        num_slots=caches.num_state_slots,
        sequences=config.scheduler.max_num_seqs,
        graphs=graphs,
        shapes=shapes,
    )[0]
    compile_info = manifest.compile_info._replace(
        compiler=warmed_up.compiler,
        generated=warmed_up.generated,
        debug_files=warmed_up.debug_files,
    )
    return WarmProgram(base_variant=ModelVariant(rope_slices), compile_info=compile_info)
