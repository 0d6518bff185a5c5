"""A compiler turns a subgraph into a function from a list of tensors to a list of tensors."""

import dataclasses
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compile_engine.cache.store import Cache, machine, source_digest
from compile_engine.compiler.compile_info import UNCOMPILED, GeneratedCode
from compile_engine.errors import RequestError, first_line
from compile_engine.metadata.model_spec import ModelSpec, Subgraph, TensorSpec
from compile_engine.ops import torch_private
from compile_engine.ops.cpu.chain import Library
from compile_engine.ops.cpu.glue import c_declaration
from compile_engine.ops.registry import KERNEL_OPS
from compile_engine.runner.program import SubgraphFunction, eager

_LIBRARY_FILE = "block.so"
_FUSIONS_FILE = "fusions.json"
_CODE_ENDINGS = ("kernel.cpp", "wrapper.cpp")
_MATMUL_ENDINGS = ("linear", "attention", "matmul", "mm")  # of the ops' names
# The other dynamic sizes reach only our own ops and table lookups. Under `warmup_shapes` our
# compilers keep those dynamic, so that adapters still compile nothing. A back end of the user's
# gets constants for all sizes.
_STEP_SIZES = ("tokens", "rows")


class Compiler:
    description: str
    culprit: str  # its name in the report of `check`, if its results are wrong
    takes_dynamic_sizes = True  # even under `warmup_shapes`, for the sizes that are not a step's

    def __init__(self, device: str) -> None:
        self._device = device
        self.compiles = 0  # how often it has generated code
        self.warming = True  # while calls are expected to compile
        self.generated: dict[str, GeneratedCode] = {}  # by the subgraph's identity
        self.files: dict[str, Path] = {}  # for breakpoints, by the subgraph's title

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        raise NotImplementedError


class NoCompiler(Compiler):
    """This compiler leaves a subgraph to run op by op."""

    description = UNCOMPILED
    culprit = UNCOMPILED

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        return eager(subgraph, self._device)


class AOTInductorCompiler(Compiler):
    """This compiler builds a shared library that calls Inductor's fused kernels and ours, with no Python in between."""

    description = "AOTInductor"
    culprit = "Inductor"

    def __init__(self, device: str, cache: Cache, builds_all: bool = False) -> None:
        """With `builds_all`, it also builds subgraphs that have no work to fuse, so that one chain can run a step."""
        super().__init__(device)
        self._cache = cache
        self._builds_all = builds_all

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        if not self._builds_all and not has_work_to_fuse(subgraph):
            return eager(subgraph, self._device)
        with self._cache.entry("block", library_key(subgraph), partial(self._build, subgraph)) as folder:
            generated = _read_generated_code(folder)
            self.generated[subgraph.identity] = generated
            if any(torch_private.PROXY_CALL in source for source in generated.code.values()):
                return torch_private.aot_load(folder / _LIBRARY_FILE)  # it calls back into torch for some op
            has_only_our_matmuls = not any(".aten." in op for op in _matmul_ops(subgraph))
            return Library(folder / _LIBRARY_FILE, has_only_our_matmuls)

    def _build(self, subgraph: Subgraph, folder: Path) -> None:
        graph, inputs = with_fake_inputs(subgraph, self._device)
        with warnings.catch_warnings(action="ignore"), torch_private.noting_fusions() as fusions:
            c_functions = {op: c_declaration(op) for op in KERNEL_OPS}
            torch_private.aot_compile(graph, inputs, folder / _LIBRARY_FILE, c_functions)
        (folder / _FUSIONS_FILE).write_text(json.dumps(fused_values(fusions, subgraph)))
        self.compiles += 1


class TorchCompiler(Compiler):
    """This compiler is `torch.compile` with any back end.

    It compiles during the warm-up, and a step of one token may get code of its own.
    """

    _options: dict[str, Any] | None = None

    def __init__(self, device: str, backend: str | Callable[..., Any] | None) -> None:
        """`backend` is the user's. Without one, the back end is Inductor."""
        super().__init__(device)
        self.takes_dynamic_sizes = backend is None
        backend = backend or "inductor"
        try:
            self._backend = torch_private.compile_backend(backend)
        except Exception as error:
            raise RequestError(f"backend={backend!r} is not a torch.compile back end: {first_line(error)}") from None
        self.description = f"torch.compile's back end {getattr(backend, '__name__', backend)}"
        self.culprit = self.description

    def compile(self, subgraph: Subgraph) -> SubgraphFunction:
        is_dynamic = any(_dynamic_dims(spec) for spec in subgraph.inputs)
        compiled = torch.compile(
            self._forward(subgraph),
            backend=self._counting_backend,
            fullgraph=True,
            dynamic=None if is_dynamic else False,
            options=self._options and dict(self._options),  # torch.compile empties the dict that it is given
        )

        def call(inputs: list[Tensor]) -> Sequence[Tensor]:
            if self.warming:
                return self._warm_call(subgraph, compiled, inputs)
            return compiled(*inputs)

        return call

    def _counting_backend(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self.compiles += 1
        # After the warm-up, a change to one of torch's settings causes a compile. The later calls
        # must then mark their dynamic sizes again, or each new size would cause another.
        self.warming = True
        # Inductor's own cache knows our ops only by name, and would keep calling them as another version defined them.
        tag = torch.compiler.config.cache_key_tag + source_digest("ops")
        with torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            return self._backend(graph, inputs)

    def _forward(self, subgraph: Subgraph) -> Callable[..., Any]:
        return subgraph.to_graph(self._device).forward

    def _warm_call(self, subgraph: Subgraph, compiled: Callable[..., Any], inputs: list[Tensor]) -> Sequence[Tensor]:
        """Makes a call that may compile, with the dynamic sizes marked."""
        # The marks go on views, since a mark would make the same tensor's later users dynamic too.
        views = [tensor.detach() for tensor in inputs]
        for view, spec in zip(views, subgraph.inputs, strict=True):
            torch_private.mark_dynamic(view, list(_dynamic_dims(spec)))
        with torch_private.only_marked_sizes_are_dynamic(), torch_private.noting_modules() as modules:
            outputs = compiled(*views)
        if modules:
            self.generated.setdefault(subgraph.identity, GeneratedCode(code={"inductor.py": modules[0]}))
        return outputs


def is_compiled(spec: ModelSpec, cache: Cache) -> bool:
    """Tells whether the cache has all the libraries that AOTInductor would build for the program."""
    built = [subgraph for subgraph in spec.subgraphs if spec.runs_as_one_chain or has_work_to_fuse(subgraph)]
    return all(cache.has("block", library_key(subgraph)) for subgraph in built)


def library_key(subgraph: Subgraph) -> list[object]:
    return [subgraph.identity, machine(), source_digest("cache", "compiler", "metadata", "ops")]


def _read_generated_code(folder: Path) -> GeneratedCode:
    code = {ending: file.read_text() for ending in _CODE_ENDINGS for file in folder.glob(f"*.{ending}")}
    return GeneratedCode(code=code, kernels=json.loads((folder / _FUSIONS_FILE).read_text()))


def fused_values(fusions: Mapping[str, set[str]], subgraph: Subgraph) -> dict[str, list[int]]:
    """Returns the numbers of the values that each kernel computes, given their names.

    Numbers are kept because a subgraph from the cache may have been compiled under other names.
    """
    return {
        kernel: [number for number, name in enumerate(subgraph.names) if name in node_names]
        for kernel, node_names in fusions.items()
    }


def has_work_to_fuse(subgraph: Subgraph) -> bool:
    # A lookup or a residual add, with no matmul around it, would take ten seconds to compile and be
    # no faster.
    return bool(_matmul_ops(subgraph))


def _matmul_ops(subgraph: Subgraph) -> list[str]:
    """Lists the ops that multiply matrices, by their full names, such as "torch.ops.aten.mm.default"."""
    return [target for target, *_ in subgraph.ops if target.split(".")[-2].endswith(_MATMUL_ENDINGS)]


def _dynamic_dims(spec: TensorSpec) -> dict[int, str]:
    """Returns the name of each dynamic size, by its dimension."""
    return {dim: size for dim, size in enumerate(spec.shape) if isinstance(size, str)}


def with_fake_inputs(subgraph: Subgraph, device: str) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """Returns the subgraph as an FX graph, and fake inputs whose dynamic sizes are symbols."""
    graph = subgraph.to_graph(device)
    fake_mode = torch_private.new_fake_mode()
    symbols: dict[Any, Any] = {}
    for spec in subgraph.inputs:
        for name in _dynamic_dims(spec).values():
            if name not in symbols:
                hint = 67 + 2 * len(symbols)  # each symbol has an odd hint of its own
                symbols[name] = torch_private.new_size(fake_mode, name, hint)
    inputs = []
    with fake_mode:
        for placeholder, spec in zip(graph.graph.nodes, subgraph.inputs, strict=False):
            shape = [symbols.get(size, size) for size in spec.shape]
            fake = torch.empty(shape, dtype=spec.torch_dtype, device=device)
            placeholder.meta["val"] = fake
            inputs.append(fake)
    return graph, inputs


def with_fixed_sizes(compiler: Compiler, subgraph: Subgraph) -> SubgraphFunction:
    """Returns a function that compiles the subgraph for each size that it meets, as `warmup_shapes` needs."""
    places: dict[str, tuple[int, int]] = {}  # for each size to fix, an input and a dimension that have it
    for number, spec in enumerate(subgraph.inputs):
        for dim, name in _dynamic_dims(spec).items():
            if name in _STEP_SIZES or not compiler.takes_dynamic_sizes:
                places[name] = (number, dim)
    functions: dict[tuple[int, ...], SubgraphFunction] = {}

    def call(inputs: list[Tensor]) -> Sequence[Tensor]:
        sizes = tuple(inputs[number].shape[dim] for number, dim in places.values())
        if sizes not in functions:
            fixed = _with_constant_sizes(subgraph, dict(zip(places, sizes, strict=True)))
            functions[sizes] = compiler.compile(fixed)
            if fixed.identity in compiler.generated:  # the report looks the code up by the original subgraph
                compiler.generated[subgraph.identity] = compiler.generated[fixed.identity]
        return functions[sizes](inputs)

    return call


def _with_constant_sizes(subgraph: Subgraph, sizes: Mapping[Any, int]) -> Subgraph:
    inputs = []
    for spec in subgraph.inputs:
        shape = tuple(sizes.get(size, size) for size in spec.shape)
        inputs.append(TensorSpec(spec.dtype, shape))
    return dataclasses.replace(subgraph, inputs=tuple(inputs))
