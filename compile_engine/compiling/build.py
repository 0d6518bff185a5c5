"""From a model's source to a program, through the cache."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compile_engine.compiling.cache import Cache, machine, source_digest
from compile_engine.compiling.calling import Calling
from compile_engine.compiling.compilers import AOTInductorCompiler, BlockFunction, Compiler, NoCompiler, TorchCompiler
from compile_engine.compiling.cut import cut
from compile_engine.compiling.debugging import DebugCompiler
from compile_engine.compiling.fixed import with_fixed_sizes
from compile_engine.compiling.layout import Layout
from compile_engine.compiling.program import CompiledProgram
from compile_engine.compiling.trace import trace
from compile_engine.compiling.weights import build_weights
from compile_engine.errors import CompileEngineError, UnsupportedModelError, first_line
from compile_engine.models.fingerprint import fingerprint
from compile_engine.models.positions import Numbering, numbering_of
from compile_engine.models.rotary import RotarySite
from compile_engine.models.source import ModelSource
from compile_engine.models.tasks import has_attention_hook
from compile_engine.ops import native
from compile_engine.options import Options
from compile_engine.passes.history import History
from compile_engine.passes.inputs import Constant, Target, Weight
from compile_engine.passes.pipeline import Pass, pipeline, run_passes
from compile_engine.progress import progress, stage

_HISTORY = "history.zlib"


@dataclass(frozen=True)
class Parts:
    """All that is known of a model before it is traced."""

    source: ModelSource
    sites: Sequence[RotarySite]
    target: Target
    options: Options

    @cached_property
    def numbering(self) -> Numbering:
        return Numbering() if self.sites else numbering_of(self.source.skeleton)

    @property
    def calling(self) -> Calling:
        task = self.source.task
        return Calling(task, self.numbering.offset, task != "generate" and not has_attention_hook(self.source.skeleton))

    @property
    def passes(self) -> list[Pass]:
        return pipeline(self.options.extra_passes, self.options.disable_passes, self.calling.padded)


class Rewritten(NamedTuple):
    layout: Layout
    history: bytes  # see passes/history.py
    traces: int


def build_program(parts: Parts) -> tuple[CompiledProgram, Compiler, Rewritten]:
    cache = Cache()
    compiler = _compiler(parts.options, parts.target, cache)
    graph = rewritten(parts, cache)
    if parts.target.triton:
        from compile_engine.ops import gpu

        gpu.register("CPU" if parts.target.device == "cpu" else "CUDA")
    else:
        load_kernels(cache)
    compile_block = partial(with_fixed_sizes, compiler) if parts.options.warmup_shapes else compiler.compile
    functions = [compile_block(block) for block in progress(graph.layout.blocks, "Compiling")]
    return bound_program(graph.layout, functions, parts), compiler, graph


def bound_program(layout: Layout, functions: Sequence[BlockFunction], parts: Parts) -> CompiledProgram:
    """With its weights and constants."""
    program = CompiledProgram(layout, functions, torch.device(parts.target.device), bool(parts.options.warmup_shapes))
    wanted = {each: spec for each, spec in layout.inputs if isinstance(each, Weight)}
    program.bind(
        build_weights(
            wanted,
            parts.source.read_weights({name for each in wanted for name in each.names}),
            parts.source.owns_weights,
            program.device,
        )
    )
    program.bind({Constant(name): each.to(program.device).contiguous() for name, each in layout.constants.items()})
    return program


def _compiler(options: Options, target: Target, cache: Cache) -> Compiler:
    can_compile = target.triton or native.find_compiler()
    if not can_compile:
        warnings.warn(
            "No C++ compiler was found, so the model runs uncompiled and several times slower. Install g++ "
            "(Debian and Ubuntu: apt install g++), or set CXX to a compiler.",
            stacklevel=5,
        )
    if options.debug:
        return DebugCompiler(target.device, options.dump_dir)
    if not options.compile or not can_compile:
        return NoCompiler(target.device)
    # AOTInductor's library can call only C functions, and the Triton kernels are launched from Python. CUDA graphs take
    # Python out of the decode steps instead.
    if options.backend is not None or target.triton:
        return TorchCompiler(target.device, options.backend or "inductor")
    return AOTInductorCompiler(target.device, cache)


def load_kernels(cache: Cache) -> None:
    def build(folder: Path) -> None:
        with stage("Building the CPU kernels"):
            native.build(folder)

    if native.find_compiler() and not native.is_loaded():
        with cache.entry("kernels", [source_digest("ops"), native.build_flags(), machine()], build) as folder:
            native.load(folder)


def rewritten(parts: Parts, cache: Cache) -> Rewritten:
    model: Any = fingerprint(parts.source.skeleton)
    # What a user's pass does may depend on anything that it can reach, so it is run. Its result keys the blocks.
    if model is None or parts.options.extra_passes:
        return _rewrite(parts)
    ours = source_digest("metadata", "ops", "passes", "models", "compiling")
    built = []

    def build(folder: Path) -> None:
        built.append(_rewrite(parts))
        built[0].layout.save(folder)
        (folder / _HISTORY).write_bytes(built[0].history)

    key = [model, repr(parts.target), [each.__name__ for each in parts.passes], machine(), ours]
    with cache.entry("layout", key, build) as folder:
        return Rewritten(Layout.read(folder), (folder / _HISTORY).read_bytes(), len(built))


def _rewrite(parts: Parts) -> Rewritten:
    history, passes, started = History(), parts.passes, time.perf_counter()
    with stage("Tracing"):
        graph = trace(parts.source.skeleton, parts.sites, parts.target, parts.calling)
        history.record(graph, trace, None, time.perf_counter() - started)
        try:
            run_passes(graph, passes, history)
            return Rewritten(cut(graph), history.to_bytes(), 1)
        except Exception as error:
            if parts.options.dump_dir:
                from compile_engine.inspecting.dump import dump_graphs

                dump_graphs(history.stages, parts.options.dump_dir)
            if isinstance(error, CompileEngineError):
                raise
            name = type(parts.source.skeleton).__name__
            raise UnsupportedModelError(f"The graph of {name} cannot be rewritten: {first_line(error)}") from error
