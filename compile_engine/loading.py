"""`load`: puts the parts together."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from compile_engine.adapters.base import BaseModel
from compile_engine.catalog import Catalog
from compile_engine.compiling.blueprint import Blueprint, Generated
from compile_engine.compiling.build import Parts, build_program
from compile_engine.devices import choose_device, target_for
from compile_engine.embedding.embedder import Embedder
from compile_engine.embedding.recipe import read_recipe
from compile_engine.engine import Engine
from compile_engine.errors import RequestError
from compile_engine.intake import Intake, end_tokens, sampling_defaults
from compile_engine.loop import EngineLoop
from compile_engine.models.lengths import MAX_LENGTH
from compile_engine.models.rotary import find_rotary_sites
from compile_engine.models.source import open_model
from compile_engine.notebook import drop_from_history
from compile_engine.ops.torch_private import without_callers_modes
from compile_engine.options import Options
from compile_engine.passes.inputs import Weight
from compile_engine.progress import progress
from compile_engine.readying import ready_worker, stages_of
from compile_engine.runner.graphs import Capture
from compile_engine.scheduling.sequence import Variant
from compile_engine.service import Service
from compile_engine.stepped_loop import SteppedLoop
from compile_engine.text.tokenizer import Tokenizer, open_tokenizer, template_from


def load(model: Any, **options: Any) -> Engine:
    """Loads a Hub id, a folder or a transformers model, which is left as it was.

    When it returns, nothing is left to trace or compile. The options are listed in docs/python.md.
    """
    settings = Options.parse(options)
    drop_from_history(Engine)
    with without_callers_modes():
        return start(open_parts(model, settings))


def open_parts(model: Any, settings: Options) -> Parts:
    device = choose_device(settings.device)
    source = open_model(model, settings.revision, settings.trust_remote_code)
    return Parts(
        source, find_rotary_sites(source.skeleton), target_for(device, source.weight_dtype, settings), settings
    )


def start(parts: Parts, capture: Callable[[], Capture] | None = None) -> Engine:
    source, settings = parts.source, parts.options
    tokenizer, stages = _tokenizer(parts), stages_of(parts)
    program, compiler, graph = build_program(parts)
    worker, scheduler, spans = ready_worker(parts, program, stages, capture)
    compiler.warming = False
    intake = Intake(
        tokenizer=tokenizer,
        vocab_size=source.vocab_size,
        variant=Variant(spans),
        kv_tokens=scheduler.pool.longest(MAX_LENGTH),
        defaults=sampling_defaults(source.generation_config),
        end_tokens=end_tokens(source.generation_config, tokenizer and tokenizer.inner) or end_tokens(source.config),
        uncounted=None if graph.layout.padded else parts.numbering.uncounted,
        generates=source.task == "generate",
    )
    loop = (SteppedLoop if settings.debug else EngineLoop)(scheduler, worker)
    base = BaseModel(source.skeleton, graph.layout, partial(_fetch, loop))
    # The catalog must not keep the PEFT models and the closures that these may hold.
    kept = dataclasses.replace(settings, adapters=None, extra_passes=())
    catalog = Catalog(settings.served_model_name or source.name, intake, base, parts.sites, loop, kept)
    generated = [compiler.generated.get(block.identity, Generated()) for block in graph.layout.blocks]
    blueprint = Blueprint(*graph, compiler.description, generated, compiler.files)
    causal = not graph.layout.padded and not graph.layout.bidirectional
    recipe = partial(read_recipe, source.location, settings.revision, source.config, source.task, causal)
    embedder = Embedder(source.task if graph.layout.embeds else "", source.task != "generate", recipe)
    engine = Engine(Service(catalog, loop, compiler, blueprint, embedder))
    try:
        if source.task != "generate":
            _ = embedder.recipe  # so that files which cannot be followed are refused now
        _finish(engine, intake.limit, settings)
    except BaseException:
        engine.close()
        raise
    return engine


def _tokenizer(parts: Parts) -> Tokenizer | None:
    settings = parts.options
    tokenizer = open_tokenizer(settings.tokenizer, parts.source.location, settings.revision, settings.trust_remote_code)
    if settings.chat_template is not None:
        if tokenizer is None:
            raise RequestError("chat_template needs a tokenizer, and the model has none. Pass tokenizer= too.")
        tokenizer.inner.chat_template = template_from(settings.chat_template)
    return tokenizer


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
