"""From a layout to workers that have their tables and their KV pools, and have run every kind of step once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from compile_engine.compiling.build import Parts
from compile_engine.compiling.cache import Cache
from compile_engine.compiling.layout import Layout
from compile_engine.devices import draft_rows, kv_pool_blocks, step_tokens
from compile_engine.errors import RequestError
from compile_engine.executor import Executor, InProcess
from compile_engine.metadata.padding import FixedShapes
from compile_engine.metadata.plan import RotarySpan
from compile_engine.models.lengths import MAX_LENGTH, own_stage_lengths
from compile_engine.models.rotary import RotarySite
from compile_engine.models.rotary_tables import check_rows_are_fixed, stretch_for
from compile_engine.models.scaling import rescale
from compile_engine.runner.graphs import Capture, CudaCapture
from compile_engine.scheduling.block_pool import BlockPool, blocks_for
from compile_engine.scheduling.scheduler import Scheduler
from compile_engine.worker import Compilation, Worker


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


def start_workers(parts: Parts, layout: Layout, cache: Cache) -> Executor:
    kind = parts.options.executor
    if kind is None:
        return InProcess(Worker(parts.assignment(layout), cache))
    if kind == "mp":
        from compile_engine.distributed.processes import Processes as Remote
    else:
        from compile_engine.distributed.actors import Actors as Remote  # type: ignore[assignment]
    executor = Remote(layout.ranks)
    try:
        executor.launch(parts, layout)
    except BaseException:
        executor.close()
        raise
    return executor


def ready_workers(
    parts: Parts, layout: Layout, executor: Executor, stages: Sequence[Stage], capture: Callable[[], Capture] | None
) -> tuple[Scheduler, tuple[RotarySpan, ...], Compilation]:
    settings, kind = parts.options, parts.target.device.partition(":")[0]
    budget, groups = step_tokens(kind, settings), len(layout.kv_groups)
    sequences, generates = min(settings.max_num_seqs, budget), layout.task == "generate"
    if generates:
        trial = stretch_for(*stages[0], budget) if kind == "cuda" else None
        free = min(executor.each(Worker.free_blocks, trial, budget, sequences)) // groups
        num_blocks = kv_pool_blocks(kind, free, settings) * groups
        pool = BlockPool(num_blocks, settings.enable_prefix_caching, layout.kv_groups, budget)
    else:  # nothing outlives its step
        tokens = max(budget, stages[-1].length)
        pool = BlockPool((blocks_for(tokens) + sequences) * groups, False, layout.kv_groups, tokens)
    stretches = [stretch_for(*each, pool.longest(MAX_LENGTH)) for each in stages]
    check_rows_are_fixed(parts.sites, stretches[0])
    spans = executor.each(Worker.add_stretches, stretches)[0]
    shapes = None
    if settings.warmup_shapes:
        shapes = FixedShapes(settings.warmup_shapes, sequences, pool.longest(stages[0].length))
    own_compiler = settings.compile and not settings.debug and settings.backend is None
    capture = capture or (CudaCapture if kind == "cuda" and own_compiler and layout.ranks == 1 else None)
    capture = capture if generates and not shapes else None
    compilation = executor.each(Worker.warm_up, pool.num_blocks, sequences, capture, shapes)[0]
    limits = (settings.max_num_seqs, budget, settings.max_loras)
    return Scheduler(pool, *limits, layout.padded, draft_rows(kind, settings)), spans, compilation
