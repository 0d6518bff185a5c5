"""From a program spec to one worker's program: its subgraphs compiled, and its weights in place."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from compile_engine.cache.store import Cache, machine
from compile_engine.compiler.backends import (
    AOTInductorCompiler,
    Compiler,
    NoCompiler,
    TorchCompiler,
    is_compiled,
    with_fixed_sizes,
)
from compile_engine.compiler.debug_backend import DebugCompiler
from compile_engine.compiler.weights import build_weights
from compile_engine.config import CompileConfig
from compile_engine.console import progress, stage
from compile_engine.metadata.graph_inputs import CompileTarget, Constant, Weight
from compile_engine.metadata.program_spec import ProgramSpec
from compile_engine.ops.cpu import native, prebuilt
from compile_engine.quant.weight import State
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.program import CompiledProgram, SubgraphFunction


class WorkerConfig(NamedTuple):
    """All that a worker is made from."""

    spec: ProgramSpec
    target: CompileTarget
    compile: CompileConfig
    max_loras: int
    micro_batches: int
    communicator: Communicator
    read_state: Callable[[], State]  # this rank's shard, by the model's names
    owns_weights: bool  # False if they are the user's
    twelve_bit: bool = False  # see ops/twelve_bit.py
    weights: Mapping[Weight, torch.Tensor] | None = None  # if they are packed already
    defers_compile: bool = False  # a background process compiles, and the worker runs uncompiled until then


def build_program(config: WorkerConfig, cache: Cache) -> tuple[CompiledProgram, Compiler]:
    spec = config.spec
    target = config.target
    options = config.compile
    if target.triton:
        from compile_engine.ops import gpu

        gpu.register("CPU" if target.device == "cpu" else "CUDA")
    else:
        load_kernels(cache)
    compiler = _compiler(config, cache)
    compile_subgraph = partial(with_fixed_sizes, compiler) if options.warmup_shapes else compiler.compile
    is_quick = isinstance(compiler, NoCompiler) or (
        isinstance(compiler, AOTInductorCompiler) and is_compiled(spec, cache)
    )
    subgraphs = spec.subgraphs if is_quick else progress(spec.subgraphs, "Compiling")
    return bound_program(config, [*map(compile_subgraph, subgraphs)]), compiler


def bound_program(config: WorkerConfig, functions: Sequence[SubgraphFunction]) -> CompiledProgram:
    """With its weights and constants."""
    spec = config.spec
    device = torch.device(config.target.device)
    fixed = bool(config.compile.warmup_shapes)
    program = CompiledProgram(spec, functions, device, fixed, config.communicator, config.micro_batches)
    how = config.owns_weights, device, config.twelve_bit
    program.bind(config.weights or build_weights(spec.weights, config.read_state(), *how))
    for source, _ in spec.inputs:
        if isinstance(source, Constant):
            whole = spec.constants[source.name]
            own = whole[config.communicator.rank].clone() if source.per_rank else whole
            program.bind({source: own.to(device).contiguous()})
    program.new_steering_tables(1)
    return program


def _compiler(config: WorkerConfig, cache: Cache) -> Compiler:
    options = config.compile
    target = config.target
    is_built = native.is_loaded() and options.backend is None and not options.warmup_shapes
    can_compile = target.triton or native.find_compiler() or (is_built and is_compiled(config.spec, cache))
    if not can_compile and (options.compile or not native.is_loaded()):
        slower = "slower" if native.is_loaded() else "several times slower"
        warnings.warn(
            f"No C++ compiler was found, so the model runs uncompiled and {slower}. Install g++ "
            "(Debian and Ubuntu: apt install g++), or set CXX to a compiler.",
            stacklevel=5,
        )
    if options.debug:
        return DebugCompiler(target.device, options.dump_dir)
    if not options.compile or config.defers_compile or not can_compile:
        return NoCompiler(target.device)
    # AOTInductor's library can call only C functions, and the Triton kernels are launched from Python. CUDA graphs take
    # Python out of the decode steps instead.
    if options.backend is not None or target.triton:
        return TorchCompiler(target.device, options.backend)
    return AOTInductorCompiler(target.device, cache, config.spec.runs_as_one_chain and not options.warmup_shapes)


def build_kernels_soon(cache: Cache) -> None:
    """While the model is traced, which takes one core."""
    if native.can_load() and not _prebuilt_kernels():
        cache.fill_soon("kernels", _kernels_key(), native.build)


def load_kernels(cache: Cache) -> None:
    """A wheel's, or the cache's."""
    if not native.is_loaded() and (folder := _prebuilt_kernels()):
        with suppress(OSError):  # it was built against a newer C library
            native.load(folder)
    if not native.is_loaded() and ((has := cache.has("kernels", _kernels_key())) or native.can_load()):
        with (
            nullcontext() if has else stage("Building the CPU kernels"),
            cache.entry("kernels", _kernels_key(), native.build) as folder,
        ):
            native.load(folder)


def _prebuilt_kernels() -> Path | None:
    return prebuilt.best_for_this_cpu(native.source_digest())


def _kernels_key() -> list[object]:
    return [native.source_digest(), native.build_flags(), machine()]
