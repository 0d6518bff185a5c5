"""This module makes a program of each layer of a vision encoder, by export, the passes and AOTInductor.

It runs in a process of its own, since tracing patches `nn.Module` for every thread while the engine serves.
"""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn

from compile_engine.cache.interruption import ending_compilers_on_signal
from compile_engine.cache.store import Cache, source_digest
from compile_engine.compiler.backends import AOTInductorCompiler, library_key
from compile_engine.compiler.build import GRAPH_SOURCES
from compile_engine.compiler.kernels import load_kernels
from compile_engine.compiler.partition import as_one_subgraph
from compile_engine.errors import CompileEngineError, first_line
from compile_engine.hf.trace.encoder_layer import LayerCall, trace_layer
from compile_engine.hf.trace.fingerprint import module_settings
from compile_engine.metadata.graph_inputs import CompileTarget, Input
from compile_engine.metadata.model_spec import Subgraph
from compile_engine.ops.torch_private import expression
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.pipeline import encoder_layer_pipeline, run_passes

_KIND = "encoder"
_FILE = "programs.pickle"


class LayerJob(NamedTuple):
    """A job asks for the programs of a list of layers, for one kind of call."""

    key: list[Any]  # of their entry in the cache
    meta_layers: nn.ModuleList
    call: LayerCall
    target: CompileTarget


class LayerProgram(NamedTuple):
    subgraph: Subgraph
    inputs: Sequence[Input]  # what each of the subgraph's stands for
    constants: Mapping[str, Tensor]
    condition: Any  # on the sympy symbols "batch" and "width". The trace holds only where it does
    tuple_length: int | None  # see TracedLayer

    def holds_for(self, batch: int, width: int) -> bool:
        return self.condition.subs({"batch": batch, "width": width}) is sympy.true


# For each layer: its program, or the reason why it has none.
LayerPrograms = list[LayerProgram | str]


def stored_programs(job: LayerJob, cache: Cache) -> LayerPrograms | None:
    """Returns the job's programs, or None unless the cache has them and their libraries."""
    files = cache.read(_KIND, job.key)
    if files is None:
        return None
    programs: LayerPrograms = pickle.loads(files[_FILE])  # the cache is private, and holds code
    return programs if all(cache.has("block", library_key(subgraph)) for subgraph in _subgraphs(programs)) else None


def run(job: LayerJob) -> None:
    """Fills the cache for a job, in the process that engine/background.py has started."""
    if source_digest(*GRAPH_SOURCES) not in job.key:
        raise CompileEngineError("compile_engine's files have changed since the engine started.")
    cache = Cache()

    def build(folder: Path) -> None:
        (folder / _FILE).write_bytes(pickle.dumps(layer_programs(job)))

    with ending_compilers_on_signal():
        with cache.entry(_KIND, job.key, build) as folder:
            programs = pickle.loads((folder / _FILE).read_bytes())
        load_kernels(cache)
        compiler = AOTInductorCompiler("cpu", cache, builds_all=True)
        for subgraph in _subgraphs(programs):
            compiler.compile(subgraph)


def _subgraphs(programs: LayerPrograms) -> list[Subgraph]:
    distinct = {program.subgraph.identity: program.subgraph for program in programs if not isinstance(program, str)}
    return list(distinct.values())


def layer_programs(job: LayerJob) -> LayerPrograms:
    """Traces each layer, but those that are made alike only once."""
    by_structure: dict[str, LayerProgram | str] = {}
    programs = []
    for layer in job.meta_layers:
        modules = [(path, type(module), module_settings(module)) for path, module in layer.named_modules()]
        structure = repr((modules, [weight.shape for weight in layer.parameters()]))
        if structure not in by_structure:
            try:
                by_structure[structure] = _program(layer, job)
            except Exception as error:  # export raises many kinds, and the layer can run as it is
                if isinstance(error, MemoryError | OSError) or "can't allocate memory" in str(error):
                    raise  # or the cache would keep it as the layer's own fault
                by_structure[structure] = first_line(error)
        programs.append(by_structure[structure])
    return programs


def _program(layer: nn.Module, job: LayerJob) -> LayerProgram:
    torch.manual_seed(0)
    graph, tuple_length = trace_layer(layer, job.call, job.target)
    run_passes(graph, encoder_layer_pipeline(job.target))
    subgraph, inputs = as_one_subgraph(graph)
    info = info_of(graph)
    symbols = {expression(info.sizes[name]): sympy.Symbol(name) for name in ("batch", "width")}
    condition = sympy.And(*(assumed.subs(symbols) for assumed, _ in info.assumptions))
    constants = {name: tensor.contiguous().clone() for name, tensor in info.constants.items()}
    return LayerProgram(subgraph, inputs, constants, condition, tuple_length)
