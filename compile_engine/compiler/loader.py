"""The loader makes one rank's model from its spec: it compiles the subgraphs, and puts the weights in place."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from compile_engine.cache.store import Cache
from compile_engine.compiler.backends import (
    AOTInductorCompiler,
    Compiler,
    NoCompiler,
    TorchCompiler,
    is_compiled,
    with_fixed_sizes,
)
from compile_engine.compiler.debug_backend import DebugCompiler
from compile_engine.compiler.kernels import load_model_kernels
from compile_engine.compiler.weights import build_weights
from compile_engine.config import CompileConfig
from compile_engine.console import progress
from compile_engine.metadata.graph_inputs import CompileTarget, Constant, Input, Weight
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.ops.cpu import native
from compile_engine.quant.weight import State
from compile_engine.runner.communicator import Communicator
from compile_engine.runner.model import CompiledModel
from compile_engine.runner.program import SubgraphFunction


class WorkerConfig(NamedTuple):
    """This is all that a worker is made from."""

    spec: ModelSpec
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
    # These inputs of an assistant are not loaded. Each is the served model's input that it maps to.
    borrowed: Mapping[Input, Input] = {}


def load_model(config: WorkerConfig, cache: Cache) -> tuple[CompiledModel, Compiler]:
    spec = config.spec
    if config.target.triton:
        from compile_engine.ops import gpu

        gpu.register("CPU" if config.target.device == "cpu" else "CUDA")
    else:
        load_model_kernels(cache, spec, config.target)
    compiler = _choose_compiler(config, cache)
    is_cached = isinstance(compiler, AOTInductorCompiler) and is_compiled(spec, cache)
    is_quick = is_cached or isinstance(compiler, NoCompiler)
    subgraphs = spec.subgraphs if is_quick else progress(spec.subgraphs, "Compiling")
    if config.compile.warmup_shapes:
        functions = [with_fixed_sizes(compiler, subgraph) for subgraph in subgraphs]
    else:
        functions = [compiler.compile(subgraph) for subgraph in subgraphs]
    return bind_model(config, functions), compiler


def bind_model(config: WorkerConfig, functions: Sequence[SubgraphFunction]) -> CompiledModel:
    """Returns the model of these compiled subgraphs, with its weights and constants."""
    spec = config.spec
    device = torch.device(config.target.device)
    model = CompiledModel(
        spec,
        functions,
        device,
        communicator=config.communicator,
        micro_batches=config.micro_batches,
        has_fixed_shapes=bool(config.compile.warmup_shapes),
    )
    weights = config.weights
    if not weights:
        own = {weight: tensor for weight, tensor in spec.weights.items() if weight not in config.borrowed}
        weights = build_weights(own, config.read_state(), config.owns_weights, device, config.twelve_bit)
    model.weights.bind(weights)
    for source in model.weights.specs(Constant):
        constant = spec.constants[source.name]
        if source.per_rank:
            constant = constant[config.communicator.rank].clone()
        model.weights.bind({source: constant.to(device).contiguous()})
    return model


def switch_to_compiled(model: CompiledModel, cache: Cache) -> Compiler:
    """Has the model use AOTInductor's libraries, which are in the cache by now."""
    compiler = AOTInductorCompiler(str(model.device), cache, model.spec.runs_as_one_chain)
    model.use([compiler.compile(subgraph) for subgraph in model.spec.subgraphs])
    compiler.warming = False
    return compiler


def _choose_compiler(config: WorkerConfig, cache: Cache) -> Compiler:
    options = config.compile
    target = config.target
    can_compile = _can_compile(config, cache)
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


def _can_compile(config: WorkerConfig, cache: Cache) -> bool:
    """Tells whether there is a compiler, or the cache has all that one would build."""
    if config.target.triton or native.find_compiler():
        return True
    uses_cached_libraries = config.compile.backend is None and not config.compile.warmup_shapes
    return native.is_loaded() and uses_cached_libraries and is_compiled(config.spec, cache)
