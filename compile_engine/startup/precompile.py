"""This module fills the compile cache without an engine, for a background compile and `compile-engine compile`."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from compile_engine.cache.interruption import ending_compilers_on_signal
from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import AOTInductorCompiler
from compile_engine.compiler.kernels import load_kernels
from compile_engine.compiler.manifest import Manifest
from compile_engine.compiler.stored_manifest import has_manifest, identify
from compile_engine.config import SELF, EngineConfig
from compile_engine.console import progress
from compile_engine.engine.background import CompileJob
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.hf.draft_heads.pinned import PinnedHead
from compile_engine.hf.files.versions import read_one_version
from compile_engine.hf.pinned_model import PinnedModel, pin_model, read_pinned
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.ops.cpu import native, parts
from compile_engine.startup import cold_start, storing
from compile_engine.startup.assistant import trace_assistant
from compile_engine.startup.drafters import config_of_copy, config_of_draft_model, config_of_head, excusing_unnamed_head


class _StoreResult(NamedTuple):
    manifest: Manifest
    has_manifest: bool


def fill_cache(location: str | PinnedModel, config: EngineConfig) -> bool:
    """Fills the cache for a model and its options.

    Returns whether the next start can do without transformers.
    """
    options = config.compile
    if options.backend or options.warmup_shapes or options.debug:
        raise RequestError("backend, warmup_shapes and debug compile as the engine warms up. Start it once instead.")
    cache = Cache()
    if not cache.is_writable:
        raise CompileEngineError(f"Filling the compile cache needs to write to {cache.root}.")
    if options.compile and not native.find_compiler():
        raise CompileEngineError("Filling the compile cache needs a C++ compiler, such as g++.")
    stored = read_pinned(location, config, partial(_store, config=config, cache=cache))
    load_kernels(cache, parts.ALL)  # where the cache is used, there may be no compiler for the parts of other features
    if options.compile:
        _compile(stored.manifest.spec, cache)

    draft_model = config.speculation.draft_model
    if stored.manifest.has_assistant:
        spec = trace_assistant(pin_model(location, config), stored.manifest, config, cache)
        if options.compile:
            _compile(spec, cache)
        return False  # each start reads its weights through transformers
    if stored.manifest.draft_features:
        head = PinnedHead.of(pin_model(location, config), config)
        with excusing_unnamed_head(config):
            return fill_cache(head, config_of_head(config, stored.manifest.target)) and stored.has_manifest
        return False  # each start tries the head again
    if draft_model == SELF:
        return fill_cache(location, config_of_copy(config, stored.manifest.target)) and stored.has_manifest
    if draft_model is not None:
        return fill_cache(draft_model, config_of_draft_model(config)) and stored.has_manifest
    return stored.has_manifest


def run(job: CompileJob) -> None:
    """Does the job of a background process, which engine/background.py has started."""
    cache = Cache()
    with ending_compilers_on_signal():
        if job.pinned:
            # The files may be gone by now. The engine waits only for the subgraphs, which need none
            # of them.
            with suppress(Exception):
                read_one_version(job.pinned, partial(_store, config=job.config, cache=cache))
        _compile(job.spec, cache)


def _store(pinned: PinnedModel, config: EngineConfig, cache: Cache) -> _StoreResult:
    """Stores all that needs the model's files."""
    with pinned.opened(config) as opened:
        model = cold_start.trace_model(opened, config, cache)
        if model.manifest.target.triton:
            raise RequestError(
                "A GPU's kernels are compiled as the engine warms up. To fill a CPU's cache, set device='cpu'."
            )
        checkpoint = identify(pinned.with_downloads(), config)
        if checkpoint and storing.is_storable(model):
            storing.store(model, checkpoint, config, cache)
    is_stored = checkpoint is not None and has_manifest(cache, checkpoint)
    return _StoreResult(model.manifest, has_manifest=is_stored)


def _compile(spec: ModelSpec, cache: Cache) -> None:
    load_kernels(cache)
    compiler = AOTInductorCompiler("cpu", cache, spec.runs_as_one_chain)
    for subgraph in progress(spec.subgraphs, "Compiling"):
        compiler.compile(subgraph)
