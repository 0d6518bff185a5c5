"""`load`: puts the parts together."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from compile_engine.adapters.base import BaseModel
from compile_engine.catalog import Catalog
from compile_engine.compiling.blueprint import Blueprint, Generated
from compile_engine.compiling.build import Parts, build_program
from compile_engine.devices import choose_device, kv_pool_blocks, step_tokens, target_for
from compile_engine.engine import Engine
from compile_engine.errors import RequestError
from compile_engine.intake import Intake, end_tokens, sampling_defaults
from compile_engine.loop import EngineLoop
from compile_engine.metadata.plan import BLOCK_SIZE, RotarySpan
from compile_engine.models.lengths import MAX_LENGTH, own_stage_lengths
from compile_engine.models.rotary import RotarySite, find_rotary_sites
from compile_engine.models.rotary_tables import check_rows_are_fixed, stretch_for
from compile_engine.models.scaling import rescale
from compile_engine.models.source import ModelSource, open_model
from compile_engine.notebook import drop_from_history
from compile_engine.options import Options
from compile_engine.passes.inputs import Weight
from compile_engine.progress import progress
from compile_engine.runner.graphs import Capture, CudaCapture
from compile_engine.scheduling.block_pool import BlockPool
from compile_engine.scheduling.scheduler import Scheduler
from compile_engine.scheduling.sequence import Variant
from compile_engine.service import Service
from compile_engine.stepped_loop import SteppedLoop
from compile_engine.text.tokenizer import open_tokenizer, template_from
from compile_engine.warm_up import decode_step, largest_step, small_steps
from compile_engine.worker import Worker


def load(model: Any, **options: Any) -> Engine:
    """Loads a Hub id, a folder or a transformers model, which is left as it was.

    When it returns, nothing is left to trace or compile. The options are listed in docs/python.md.
    """
    settings = Options.parse(options)
    drop_from_history(Engine)
    return start(open_parts(model, settings))


def open_parts(model: Any, settings: Options) -> Parts:
    device = choose_device(settings.device)
    source = open_model(model, settings.revision, settings.trust_remote_code)
    return Parts(
        source, find_rotary_sites(source.skeleton), target_for(device, source.weight_dtype, settings), settings
    )


def start(parts: Parts, capture: Callable[[], Capture] | None = None) -> Engine:
    source, sites, settings = parts.source, parts.sites, parts.options
    tokenizer = open_tokenizer(settings.tokenizer, source.location, settings.revision, settings.trust_remote_code)
    if settings.chat_template is not None:
        if tokenizer is None:
            raise RequestError("chat_template needs a tokenizer, and the model has none. Pass tokenizer= too.")
        tokenizer.inner.chat_template = template_from(settings.chat_template)
    stages = _stages(source, sites, settings)
    program, compiler, graph = build_program(parts)
    worker, budget = Worker(program, settings.max_loras), step_tokens(program.device, settings)
    num_blocks = kv_pool_blocks(program, settings, partial(_trial, worker, stages[0], budget, settings.max_num_seqs))
    stretches = [stretch_for(each, length, num_blocks * BLOCK_SIZE) for each, length in stages]
    check_rows_are_fixed(sites, stretches[0])
    spans = worker.add_stretches(stretches)
    on_graphs = program.device.type == "cuda" and settings.compile and not settings.debug and settings.backend is None
    _warm_up(
        worker, spans, num_blocks, min(settings.max_num_seqs, budget), capture or (CudaCapture if on_graphs else None)
    )
    compiler.warming = False
    intake = Intake(
        tokenizer=tokenizer,
        vocab_size=source.vocab_size,
        variant=Variant(spans),
        kv_tokens=num_blocks * BLOCK_SIZE,
        defaults=sampling_defaults(source.generation_config),
        end_tokens=end_tokens(source.generation_config, tokenizer and tokenizer.inner) or end_tokens(source.config),
    )
    pool = BlockPool(num_blocks, settings.enable_prefix_caching)
    scheduler = Scheduler(pool, settings.max_num_seqs, budget, settings.max_loras)
    loop = (SteppedLoop if settings.debug else EngineLoop)(scheduler, worker)
    base = BaseModel(source.skeleton, graph.layout, partial(_fetch, loop))
    # The catalog must not keep the PEFT models and the closures that these may hold.
    catalog = Catalog(
        settings.served_model_name or source.name,
        intake,
        base,
        sites,
        loop,
        dataclasses.replace(settings, adapters=None, extra_passes=()),
    )
    generated = [compiler.generated.get(block.identity, Generated()) for block in graph.layout.blocks]
    engine = Engine(
        Service(catalog, loop, compiler, Blueprint(*graph, compiler.description, generated, compiler.files))
    )
    try:
        _finish(engine, intake.limit, settings)
    except BaseException:
        engine.close()
        raise
    return engine


def _trial(worker: Worker, stage: tuple[Any, int], tokens: int, sequences: int) -> None:
    sites, length = stage
    worker.add_stretches([stretch_for(sites, length, tokens)])
    worker.run(largest_step(tokens, sequences, length))
    worker.keep_only(())


def _warm_up(
    worker: Worker, spans: Sequence[RotarySpan], num_blocks: int, sequences: int, capture: Callable[[], Capture] | None
) -> None:
    for plan in small_steps(worker.adapters.idle_adapter()):
        worker.run(plan)
    worker.keep_only([each.key for each in spans])
    worker.allocate(num_blocks, sequences, capture)
    # The largest first, so that the others fit into its memory.
    for size in progress(worker.runner.graphs.sizes[::-1], "Capturing graphs") if worker.runner.graphs else ():
        worker.run(decode_step(size))


def _fetch(loop: EngineLoop, weight: Weight) -> torch.Tensor:
    return loop.call(lambda: loop.worker.program.bound(weight))


def _finish(engine: Engine, own_limit: int, settings: Options) -> None:
    for name, source in progress((settings.adapters or {}).items(), "Loading adapters"):
        engine.add_adapter(name, source)
    if (settings.max_model_len or 0) > max([own_limit, *(each.max_model_len for each in engine.adapters.values())]):
        warnings.warn(
            f"max_model_len={settings.max_model_len} only lowers limits. The model's own stays {own_limit} tokens; "
            "long_context raises it.",
            stacklevel=4,
        )
    if settings.dump_dir:
        from compile_engine.inspecting.dump import dump_report

        dump_report(engine.explain(), settings.dump_dir)


def _stages(source: ModelSource, sites: Sequence[RotarySite], settings: Options) -> list[tuple[Any, int]]:
    """The sites and the length of each of the model's tables. A request uses the first that is long enough."""
    own = own_stage_lengths(source.config, sites)
    # A larger value may be meant for an adapter, if the model can be scaled at all.
    if (settings.max_model_len or 0) > max(own[-1], MAX_LENGTH if sites else 0):
        raise RequestError(
            f"max_model_len={settings.max_model_len} is more than the model's limit of {own[-1]} tokens."
        )
    if settings.long_context is None:
        return [(sites, length) for length in settings.capped(own)]
    try:
        long = rescale(source.skeleton, sites, settings.long_context)
    except ValueError as error:
        raise RequestError(f"long_context cannot be used: {error}.") from None
    if long.lengths[-1] <= own[-1]:
        raise RequestError(f"long_context gives {long.lengths[-1]} tokens, no more than the model's own {own[-1]}.")
    return [(sites if each <= own[-1] else long.sites, each) for each in settings.capped((*own, long.lengths[-1]))]
