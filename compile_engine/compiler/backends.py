"""The ways to compile a subgraph into a function from a list of tensors to a list of tensors."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compile_engine.cache.store import Cache, machine, source_digest
from compile_engine.compiler.compile_info import UNCOMPILED, GeneratedCode
from compile_engine.errors import RequestError, first_line
from compile_engine.metadata.program_spec import ProgramSpec, Subgraph, TensorSpec
from compile_engine.ops import torch_private
from compile_engine.ops.cpu.chain import Library
from compile_engine.ops.cpu.glue import c_declaration
from compile_engine.ops.registry import KERNEL_OPS
from compile_engine.runner.program import SubgraphFunction, eager

_SOURCES = ("kernel.cpp", "wrapper.cpp")
_MATMULS = ("linear", "attention", "matmul", "mm")
# The other sizes reach only our own ops and table lookups. Our compilers keep them free, so adapters still
# compile nothing. A back end of the user's gets constants for all.
_OF_THE_STEP = ("tokens", "rows")


class Compiler:
    description: str
    culprit: str  # its name, when `check` finds its results wrong
    takes_free_sizes = True  # even under `warmup_shapes`, for what is not a step's size

    def __init__(self, device: str) -> None:
        self._device = device
        self.compiles = 0  # how often it has generated code
        self.warming = True  # while calls are expected to compile
        self.generated: dict[str, GeneratedCode] = {}  # by the subgraph's identity
        self.files: dict[str, Path] = {}  # for breakpoints, by the subgraph's title

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        raise NotImplementedError


class NoCompiler(Compiler):
    description = culprit = UNCOMPILED

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        return eager(subgraph, self._device)


class AOTInductorCompiler(Compiler):
    """Builds a shared library that calls Inductor's fused kernels and ours, with no Python in between."""

    description = "AOTInductor"
    culprit = "Inductor"

    def __init__(self, device: str, cache: Cache, whole: bool = False) -> None:
        """If `whole`, it also builds what has no work to fuse, so that a chain can run the whole step."""
        super().__init__(device)
        self._cache = cache
        self._whole = whole

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        if not (self._whole or has_work_to_fuse(subgraph)):
            return eager(subgraph, self._device)
        with self._cache.entry("block", _key(subgraph), lambda folder: self._build(subgraph, folder)) as folder:
            code = {ending: file.read_text() for ending in _SOURCES for file in folder.glob(f"*.{ending}")}
            self.generated[subgraph.identity] = GeneratedCode(code, json.loads((folder / "fusions.json").read_text()))
            if any(torch_private.PROXY_CALL in source for source in code.values()):
                return torch_private.aot_load(folder / "block.so")
            return Library(folder / "block.so", not any(".aten." in matmul for matmul in _matmuls(subgraph)))

    def _build(self, subgraph: Subgraph, folder: Path) -> None:
        graph, inputs = with_fake_inputs(subgraph, self._device)
        with warnings.catch_warnings(action="ignore"), torch_private.noting_fusions() as fusions:
            functions = {op: c_declaration(op) for op in KERNEL_OPS}
            torch_private.aot_compile(graph, inputs, folder / "block.so", functions)
        (folder / "fusions.json").write_text(json.dumps(by_value(fusions, subgraph)))
        self.compiles += 1


class TorchCompiler(Compiler):
    """`torch.compile` with any back end. It compiles in the warm-up, and a step of one token may get its own code."""

    _options: dict[str, Any] | None = None

    def __init__(self, device: str, backend: str | Callable[..., Any] | None) -> None:
        """Without a back end of the user's, it is Inductor."""
        super().__init__(device)
        self.takes_free_sizes = backend is None
        backend = backend or "inductor"
        try:
            self._backend = torch_private.compile_backend(backend)
        except Exception as error:
            raise RequestError(f"backend={backend!r} is not a torch.compile back end: {first_line(error)}") from None
        self.description = self.culprit = f"torch.compile's back end {getattr(backend, '__name__', backend)}"

    def _counting_backend(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self.compiles += 1
        # After the warm-up, a change to one of torch's settings brings us here. Unmarked, each size would come too.
        self.warming = True
        return self._backend(graph, inputs)

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        compiled = torch.compile(
            self._forward(subgraph),
            backend=self._counting_backend,
            fullgraph=True,
            dynamic=None if any(isinstance(size, str) for spec in subgraph.inputs for size in spec.shape) else False,
            options=self._options and dict(self._options),  # torch.compile empties the dict that it is given
        )
        return lambda inputs: self._warm_call(subgraph, compiled, inputs) if self.warming else compiled(*inputs)

    def _forward(self, subgraph: Subgraph) -> Callable[..., Any]:
        return subgraph.to_graph(self._device).forward

    def _warm_call(self, subgraph: Subgraph, compiled: Callable[..., Any], inputs: list[Tensor]) -> Sequence[Tensor]:
        # Marked on views, since a mark would make the same tensor's later users dynamic too.
        inputs = [tensor.detach() for tensor in inputs]
        for tensor, spec in zip(inputs, subgraph.inputs, strict=True):
            torch_private.mark_dynamic(tensor, [dim for dim, size in enumerate(spec.shape) if isinstance(size, str)])
        with torch_private.only_marked_sizes_are_dynamic(), torch_private.noting_modules() as modules:
            outputs = compiled(*inputs)
        if modules:
            self.generated.setdefault(subgraph.identity, GeneratedCode({"inductor.py": modules[0]}))
        return outputs


def is_compiled(spec: ProgramSpec, cache: Cache) -> bool:
    """Whether AOTInductor's libraries for it are in the cache."""
    built = (subgraph for subgraph in spec.subgraphs if spec.runs_as_one_chain or has_work_to_fuse(subgraph))
    return all(cache.has("block", _key(subgraph)) for subgraph in built)


def _key(subgraph: Subgraph) -> list[object]:
    return [subgraph.identity, machine(), source_digest("metadata", "ops", "compiler")]


def by_value(fusions: Mapping[str, set[str]], subgraph: Subgraph) -> dict[str, list[int]]:
    """By number, since a subgraph from the cache may have been compiled under other names."""
    return {kernel: [i for i, name in enumerate(subgraph.names) if name in nodes] for kernel, nodes in fusions.items()}


def has_work_to_fuse(subgraph: Subgraph) -> bool:
    """A lookup or a residual add, with no matmul around it, would take ten seconds to compile and be no faster."""
    return bool(_matmuls(subgraph))


def _matmuls(subgraph: Subgraph) -> list[str]:
    return [target for target, *_ in subgraph.ops if target.split(".")[-2].endswith(_MATMULS)]


def with_fake_inputs(subgraph: Subgraph, device: str) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    graph = subgraph.to_graph(device)
    fake_mode = torch_private.new_fake_mode()
    names = dict.fromkeys(size for spec in subgraph.inputs for size in spec.shape if isinstance(size, str))
    sizes: dict[Any, Any] = {name: torch_private.new_size(fake_mode, name, 67 + 2 * i) for i, name in enumerate(names)}
    inputs = []
    with fake_mode:
        for node, spec in zip(graph.graph.nodes, subgraph.inputs, strict=False):
            dims = [sizes.get(size, size) for size in spec.shape]
            node.meta["val"] = torch.empty(dims, dtype=spec.torch_dtype, device=device)
            inputs.append(node.meta["val"])
    return graph, inputs


def with_fixed_sizes(compiler: Compiler, subgraph: Subgraph) -> SubgraphFunction:
    """For `warmup_shapes`: compiles it for each size that it meets, with those sizes as constants."""
    dims = [(size, (i, dim)) for i, spec in enumerate(subgraph.inputs) for dim, size in enumerate(spec.shape)]
    named = [(size, place) for size, place in dims if isinstance(size, str)]
    places = {size: place for size, place in named if size in _OF_THE_STEP or not compiler.takes_free_sizes}
    functions: dict[tuple[int, ...], SubgraphFunction] = {}

    def call(inputs: list[Tensor]) -> Sequence[Tensor]:
        sizes = tuple(inputs[number].shape[dim] for number, dim in places.values())
        if sizes not in functions:
            known: dict[int | str, int] = dict(zip(places, sizes, strict=True))
            specs = [TensorSpec(spec.dtype, tuple(known.get(n, n) for n in spec.shape)) for spec in subgraph.inputs]
            fixed = dataclasses.replace(subgraph, inputs=tuple(specs))
            functions[sizes] = compiler.compile(fixed)
            if fixed.identity in compiler.generated:
                compiler.generated[subgraph.identity] = compiler.generated[fixed.identity]
        return functions[sizes](inputs)

    return call
