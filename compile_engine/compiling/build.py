"""From a model's source to a program, through the cache."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compile_engine.compiling.cache import Cache, machine, source_digest
from compile_engine.compiling.compilers import AOTInductorCompiler, Compiler, NoCompiler, TorchCompiler
from compile_engine.compiling.cut import cut
from compile_engine.compiling.layout import Layout
from compile_engine.compiling.program import CompiledProgram
from compile_engine.compiling.trace import trace
from compile_engine.compiling.weights import build_weights
from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.models.fingerprint import fingerprint
from compile_engine.models.rotary import RotarySite
from compile_engine.models.source import ModelSource
from compile_engine.ops import native
from compile_engine.options import Options
from compile_engine.passes.inputs import Constant, Target, Weight
from compile_engine.passes.pipeline import run_passes
from compile_engine.progress import progress, stage


@dataclass(frozen=True)
class Build:
    program: CompiledProgram
    compiler: Compiler
    traces: int


def build_program(source: ModelSource, sites: Sequence[RotarySite], target: Target, options: Options) -> Build:
    cache = Cache()
    compiler = _compiler(options, target, cache)
    layout, traces = _layout(source, sites, target, cache)
    load_kernels(cache)
    program = CompiledProgram(layout, [compiler.compile(block) for block in progress(layout.blocks, "Compiling")])
    wanted = {each: spec for each, spec in layout.inputs if isinstance(each, Weight)}
    program.bind(build_weights(wanted, source.read_weights(), source.owns_weights))
    program.bind({Constant(name): each.contiguous() for name, each in layout.constants.items()})
    return Build(program, compiler, traces)


def _compiler(options: Options, target: Target, cache: Cache) -> Compiler:
    if not native.find_compiler():
        warnings.warn(
            "No C++ compiler was found, so the model runs uncompiled and several times slower. Install g++ "
            "(Debian and Ubuntu: apt install g++), or set CXX to a compiler.",
            stacklevel=5,
        )
        return NoCompiler(target.device)
    if not options.compile:
        return NoCompiler(target.device)
    if options.backend is not None:
        return TorchCompiler(target.device, options.backend)
    return AOTInductorCompiler(target.device, cache)


def load_kernels(cache: Cache) -> None:
    def build(folder: Path) -> None:
        with stage("Building the CPU kernels"):
            native.build(folder)

    if native.find_compiler() and not native.is_loaded():
        with cache.entry("kernels", [source_digest("ops"), native.build_flags(), machine()], build) as folder:
            native.load(folder)


def _layout(source: ModelSource, sites: Sequence[RotarySite], target: Target, cache: Cache) -> tuple[Layout, int]:
    """The layout, and how many traces it took."""
    model: Any = fingerprint(source.skeleton)
    if model is None:
        return _rewrite(source, sites, target), 1
    key = [model, repr(target), machine(), source_digest("metadata", "ops", "passes", "models", "compiling")]
    built = []

    def build(folder: Path) -> None:
        built.append(folder)
        _rewrite(source, sites, target).save(folder)

    with cache.entry("layout", key, build) as folder:
        return Layout.read(folder), len(built)


def _rewrite(source: ModelSource, sites: Sequence[RotarySite], target: Target) -> Layout:
    with stage("Tracing"):
        graph = trace(source.skeleton, sites, target)
        try:
            run_passes(graph)
            return cut(graph)
        except CompileEngineError:
            raise
        except Exception as error:
            name = type(source.skeleton).__name__
            raise UnsupportedModelError(f"The graph of {name} cannot be rewritten: {first_line(error)}") from error
