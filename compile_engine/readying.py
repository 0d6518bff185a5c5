"""From a program to a worker that has its tables and its KV pool, and has run every kind of step once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from compile_engine.compiling.build import Parts
from compile_engine.compiling.program import CompiledProgram
from compile_engine.devices import kv_pool_blocks, step_tokens
from compile_engine.errors import RequestError
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import RotarySpan
from compile_engine.models.lengths import MAX_LENGTH, own_stage_lengths
from compile_engine.models.rotary import RotarySite
from compile_engine.models.rotary_tables import check_rows_are_fixed, stretch_for
from compile_engine.models.scaling import rescale
from compile_engine.progress import progress
from compile_engine.runner.graphs import Capture, CudaCapture
from compile_engine.scheduling.block_pool import BlockPool, blocks_for
from compile_engine.scheduling.scheduler import Scheduler
from compile_engine.warm_up import decode_step, fixed_step, largest_step, small_steps
from compile_engine.worker import Worker


class Stage(NamedTuple):
    """One of the model's rotary tables. A request uses the first that is long enough."""

    sites: Sequence[RotarySite]
    length: int


def stages_of(parts: Parts) -> list[Stage]:
    source, sites, settings = parts.source, parts.sites, parts.options
    own = tuple(each - parts.numbering.offset for each in own_stage_lengths(source.config, sites))
    # A larger value may be meant for an adapter, if the model can be scaled at all.
    if (settings.max_model_len or 0) > max(own[-1], MAX_LENGTH if sites else 0):
        raise RequestError(
            f"max_model_len={settings.max_model_len} is more than the model's limit of {own[-1]} tokens."
        )
    if settings.warmup_shapes and source.task != "generate":
        if source.task == "score" or parts.calling.padded:
            raise RequestError("warmup_shapes is not supported for a cross-encoder, or an encoder that runs padded.")
        own = (min(own[0], settings.warmup_shapes[-1]),)  # a text must fit one step
    if settings.long_context is None:
        return [Stage(sites, length) for length in settings.capped(own)]
    try:
        long = rescale(source.skeleton, sites, settings.long_context)
    except ValueError as error:
        raise RequestError(f"long_context cannot be used: {error}.") from None
    if long.lengths[-1] <= own[-1]:
        raise RequestError(f"long_context gives {long.lengths[-1]} tokens, no more than the model's own {own[-1]}.")
    return [Stage(sites if each <= own[-1] else long.sites, each) for each in settings.capped((*own, long.lengths[-1]))]


def ready_worker(
    parts: Parts, program: CompiledProgram, stages: Sequence[Stage], capture: Callable[[], Capture] | None
) -> tuple[Worker, Scheduler, tuple[RotarySpan, ...]]:
    settings, layout = parts.options, program.layout
    worker, budget = Worker(program, settings.max_loras), step_tokens(program.device, settings)
    sequences, generates = min(settings.max_num_seqs, budget), layout.task == "generate"
    if generates:
        num_blocks = kv_pool_blocks(program, settings, partial(trial, worker, stages[0], budget, sequences))
        pool = BlockPool(num_blocks, settings.enable_prefix_caching, layout.kv_groups, budget)
    else:  # nothing outlives its step
        tokens = max(budget, stages[-1].length)
        pool = BlockPool((blocks_for(tokens) + sequences) * program.num_groups, False, layout.kv_groups, tokens)
    stretches = [stretch_for(*each, pool.longest(MAX_LENGTH)) for each in stages]
    check_rows_are_fixed(parts.sites, stretches[0])
    spans = worker.add_stretches(stretches)
    if settings.warmup_shapes:
        length = pool.longest(stages[0].length)
        worker.allocate(pool.num_blocks, sequences, None, FixedShapes(settings.warmup_shapes, sequences, length))
        for size in progress(settings.warmup_shapes, "Compiling shapes"):
            worker.run(fixed_step(size, length, worker.adapters.idle_adapter(), layout.task))
        worker.keep_only([each.key for each in spans])
    else:
        own_compiler = settings.compile and not settings.debug and settings.backend is None
        capture = capture or (CudaCapture if program.device.type == "cuda" and own_compiler else None)
        _warm_up(worker, spans, pool.num_blocks, sequences, capture if generates else None)
    return worker, Scheduler(pool, settings.max_num_seqs, budget, settings.max_loras, layout.padded), spans


def trial(worker: Worker, stage: Stage, tokens: int, sequences: int) -> None:
    worker.add_stretches([stretch_for(*stage, tokens)])
    worker.run(largest_step(tokens, sequences, stage.length))
    worker.keep_only(())


def _warm_up(
    worker: Worker, spans: Sequence[RotarySpan], num_blocks: int, sequences: int, capture: Callable[[], Capture] | None
) -> None:
    for plan in small_steps(worker.adapters.idle_adapter(), worker.program.layout.task):
        worker.run(plan)
    worker.keep_only([each.key for each in spans])
    worker.allocate(num_blocks, sequences, capture, None)
    # The largest first, so that the others fit into its memory.
    for size in progress(worker.runner.graphs.sizes[::-1], "Capturing graphs") if worker.runner.graphs else ():
        worker.run(decode_step(size))
