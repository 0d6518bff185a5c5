"""Fills the compile cache without starting an engine: for a background compile, and for `compile-engine compile`."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from compile_engine.cache.interruption import ending_compilers_on_signal
from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import AOTInductorCompiler
from compile_engine.compiler.loader import load_kernels
from compile_engine.compiler.manifest import has_manifest, identify
from compile_engine.config import EngineConfig
from compile_engine.console import progress
from compile_engine.engine.background import CompileJob
from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.hf.files.versions import read_one_version
from compile_engine.hf.pinned_model import PinnedModel, pin_model
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.cpu import native
from compile_engine.startup import cold_start


class _Stored(NamedTuple):
    spec: ProgramSpec
    has_manifest: bool


def fill_cache(location: str, config: EngineConfig) -> bool:
    """Says whether the next start needs no transformers either."""
    if config.compile.backend or config.compile.warmup_shapes or config.compile.debug:
        raise RequestError("backend, warmup_shapes and debug compile as the engine warms up. Start it once instead.")
    cache = Cache()
    if not cache.is_writable or (config.compile.compile and not native.find_compiler()):
        lacking = "a C++ compiler, such as g++" if cache.is_writable else f"to write to {cache.root}"
        raise CompileEngineError(f"Filling the compile cache needs {lacking}.")
    stored = read_one_version(pin_model(location, config), partial(_store, config=config, cache=cache))
    if config.compile.compile:
        _compile(stored.spec, cache)
    return stored.has_manifest


def _store(pinned: PinnedModel, config: EngineConfig, cache: Cache) -> _Stored:
    """Stores all that needs the model's files."""
    with pinned.opened(config) as opened:
        manifest = cold_start.describe(opened, cache)
        if manifest.target.triton:
            raise RequestError(
                "A GPU's kernels are compiled as the engine warms up. To fill a CPU's cache, set device='cpu'."
            )
        load_kernels(cache)
        checkpoint = identify(pinned.with_downloads(), config)
        if checkpoint and cold_start.is_storable(manifest):
            cold_start.store(manifest, checkpoint, config, cache)
    return _Stored(manifest.compile_info.spec, checkpoint is not None and has_manifest(cache, checkpoint))


def _compile(spec: ProgramSpec, cache: Cache) -> None:
    load_kernels(cache)
    for subgraph in progress(spec.subgraphs, "Compiling"):
        AOTInductorCompiler("cpu", cache, spec.runs_as_one_chain).compile(subgraph)


def run(job: CompileJob) -> None:
    """The whole of a background process."""
    cache = Cache()
    with ending_compilers_on_signal():
        if job.pinned:
            # The files may be gone by now. The engine waits only for the subgraphs, which need none of them.
            with suppress(Exception):
                read_one_version(job.pinned, partial(_store, config=job.config.replace(device="cpu"), cache=cache))
        _compile(job.spec, cache)
