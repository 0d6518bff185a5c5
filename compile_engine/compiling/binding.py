"""From a layout to one worker's program: its blocks compiled, and its weights in place."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from compile_engine.compiling.cache import Cache, machine, source_digest
from compile_engine.compiling.compilers import AOTInductorCompiler, BlockFunction, Compiler, NoCompiler, TorchCompiler
from compile_engine.compiling.debugging import DebugCompiler
from compile_engine.compiling.fixed import with_fixed_sizes
from compile_engine.compiling.layout import Layout
from compile_engine.compiling.program import CompiledProgram
from compile_engine.compiling.weights import build_weights
from compile_engine.ops import native
from compile_engine.options import Options
from compile_engine.passes.inputs import Constant, Target
from compile_engine.progress import progress, stage
from compile_engine.runner.ranks import Ranks


class Assignment(NamedTuple):
    """All that a worker is made from."""

    layout: Layout
    target: Target
    options: Options
    ranks: Ranks
    read_state: Callable[[], dict[str, Tensor]]  # this rank's share, by the model's names
    owns_weights: bool  # False if they are the user's


def build_program(assignment: Assignment, cache: Cache) -> tuple[CompiledProgram, Compiler]:
    layout, target, options, *_ = assignment
    compiler = _compiler(options, target, cache)
    if target.triton:
        from compile_engine.ops import gpu

        gpu.register("CPU" if target.device == "cpu" else "CUDA")
    else:
        load_kernels(cache)
    compile_block = partial(with_fixed_sizes, compiler) if options.warmup_shapes else compiler.compile
    return bound_program(assignment, [compile_block(block) for block in progress(layout.blocks, "Compiling")]), compiler


def bound_program(assignment: Assignment, functions: Sequence[BlockFunction]) -> CompiledProgram:
    """With its weights and constants."""
    layout, target, options, ranks, read_state, owns_weights = assignment
    device = torch.device(target.device)
    program = CompiledProgram(layout, functions, device, bool(options.warmup_shapes), ranks, options.micro_batches)
    program.bind(build_weights(layout.weights, read_state(), owns_weights, device))
    for source, _ in layout.inputs:
        if isinstance(source, Constant):
            whole = layout.constants[source.name]
            program.bind({source: (whole[ranks.own].clone() if source.per_rank else whole).to(device).contiguous()})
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
        return TorchCompiler(target.device, options.backend)
    return AOTInductorCompiler(target.device, cache)


def build_kernels_soon(cache: Cache) -> None:
    """While the model is traced, which takes one core."""
    if native.can_load():
        cache.fill_soon("kernels", _kernels_key(), native.build)


def load_kernels(cache: Cache) -> None:
    if native.can_load():
        with stage("Preparing the CPU kernels"), cache.entry("kernels", _kernels_key(), native.build) as folder:
            native.load(folder)


def _kernels_key() -> list[object]:
    return [source_digest("ops"), native.build_flags(), machine()]
