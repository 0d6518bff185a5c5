"""`load`: puts the parts together."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from compile_engine.adapters.base import BaseModel
from compile_engine.catalog import Catalog
from compile_engine.compiling.binding import build_kernels_soon
from compile_engine.compiling.blueprint import Blueprint
from compile_engine.compiling.build import Parts, rewritten
from compile_engine.compiling.cache import Cache
from compile_engine.devices import choose_device, target_for
from compile_engine.embedding.embedder import Embedder
from compile_engine.embedding.recipe import read_recipe
from compile_engine.engine import Engine
from compile_engine.errors import CompileEngineError, RequestError, first_line
from compile_engine.intake import Intake, end_tokens, sampling_defaults
from compile_engine.loop import EngineLoop
from compile_engine.metadata.plan import RotarySpan
from compile_engine.models.lengths import MAX_LENGTH
from compile_engine.models.rotary import find_rotary_sites
from compile_engine.models.source import open_model, pinned
from compile_engine.notebook import drop_from_history
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.options import Options
from compile_engine.passes.inputs import Weight
from compile_engine.progress import progress
from compile_engine.readying import ready_workers, stages_of, start_workers
from compile_engine.runner.graphs import Capture
from compile_engine.scheduling.sequence import Variant
from compile_engine.service import Service
from compile_engine.stepped_loop import SteppedLoop
from compile_engine.text.tokenizer import Tokenizer, open_tokenizer, template_from
from compile_engine.worker import Worker


def load(model: Any, **options: Any) -> Engine:
    """Loads a Hub id, a folder or a transformers model, which is left as it was.

    When it returns, nothing is left to trace or compile. The options are listed in docs/python.md.
    """
    settings = Options.parse(options)
    drop_from_history(Engine)
    if settings.data_parallel_size > 1:
        from compile_engine.distributed.engine import load_replicas

        return load_replicas(model, settings)
    with without_callers_modes(), contextlib.ExitStack() as stack:
        if settings.ray_address:
            from compile_engine.distributed.cluster import device_in_cluster, joined

            stack.enter_context(joined(settings.ray_address))
            settings = dataclasses.replace(settings, device=device_in_cluster(settings.device))
        try:
            return start(open_parts(model, settings))
        except torch.OutOfMemoryError as error:
            reason = first_line(error)
    # Outside the handler, whose frames hold what was loaded so far.
    raise CompileEngineError(
        f"The model does not fit the device. If an earlier engine is still open, close() it. {reason}"
    )


def open_parts(model: Any, settings: Options) -> Parts:
    afar = settings.executor == "ray" and settings.device == "cuda"
    device = torch.device("cuda", 0) if afar else choose_device(settings.device)
    settings = dataclasses.replace(settings, revision=pinned(model, settings.revision))
    source = open_model(model, settings.revision, settings.trust_remote_code)
    return Parts(
        source, find_rotary_sites(source.skeleton), target_for(device, source.weight_dtype, settings), settings
    )


def start(parts: Parts, capture: Callable[[], Capture] | None = None) -> Engine:
    tokenizer, stages, cache = _tokenizer(parts), stages_of(parts), Cache()
    if not parts.target.triton:
        build_kernels_soon(cache)
    graph = rewritten(parts, cache)
    executor = start_workers(parts, graph.layout, cache)
    with contextlib.ExitStack() as undo:
        undo.callback(executor.close)
        scheduler, spans, compilation = ready_workers(parts, graph.layout, executor, stages, capture)
        loop = (SteppedLoop if parts.options.debug else EngineLoop)(scheduler, executor)
        undo.callback(loop.close)
        service = _service(parts, tokenizer, spans, loop, Blueprint(*graph, *compilation))
        engine = undo.enter_context(Engine(service))
        if parts.source.task != "generate":
            _ = service.embedder.recipe  # so that files which cannot be followed are refused now
        _finish(engine, service.catalog.base.limit, parts.options)
        undo.pop_all()
    return engine


def _service(
    parts: Parts, tokenizer: Tokenizer | None, spans: tuple[RotarySpan, ...], loop: EngineLoop, blueprint: Blueprint
) -> Service:
    source, settings, layout = parts.source, parts.options, blueprint.layout
    intake = Intake(
        tokenizer=tokenizer,
        vocab_size=source.vocab_size,
        variant=Variant(spans),
        kv_tokens=loop.scheduler.pool.longest(MAX_LENGTH),
        defaults=sampling_defaults(source.generation_config),
        end_tokens=end_tokens(source.generation_config, tokenizer and tokenizer.inner) or end_tokens(source.config),
        uncounted=None if layout.padded else parts.numbering.uncounted,
        generates=source.task == "generate",
    )
    base = BaseModel(source.skeleton, layout, partial(_fetch, loop))
    # The catalog must not keep the PEFT models and the closures that these may hold.
    kept = dataclasses.replace(settings, adapters=None, extra_passes=())
    catalog = Catalog(settings.served_model_name or source.name, intake, base, parts.sites, loop, kept)
    causal = not layout.padded and not layout.bidirectional
    recipe = partial(read_recipe, source.location, settings.revision, source.config, source.task, causal)
    embedder = Embedder(source.task if layout.embeds else "", source.task != "generate", recipe)
    return Service(catalog, loop, blueprint, embedder)


def _tokenizer(parts: Parts) -> Tokenizer | None:
    settings = parts.options
    tokenizer = open_tokenizer(settings.tokenizer, parts.source.location, settings.revision, settings.trust_remote_code)
    if settings.chat_template is not None:
        if tokenizer is None:
            raise RequestError("chat_template needs a tokenizer, and the model has none. Pass tokenizer= too.")
        tokenizer.inner.chat_template = template_from(settings.chat_template)
    return tokenizer


def _fetch(loop: EngineLoop, weight: Weight) -> list[torch.Tensor]:
    return loop.call(lambda: loop.executor.each(Worker.weight, weight))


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
