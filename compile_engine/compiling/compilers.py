"""Three ways to turn a block into a function from a list of tensors to a list of tensors."""

import json
import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compile_engine.compiling.block import Block
from compile_engine.compiling.blueprint import Generated
from compile_engine.compiling.cache import Cache, machine, source_digest
from compile_engine.errors import RequestError, first_line
from compile_engine.ops import torch_private
from compile_engine.ops.chain import Library
from compile_engine.ops.glue import c_declaration
from compile_engine.ops.registry import KERNEL_OPS

BlockFunction = Callable[[list[Tensor]], Sequence[Tensor]]

_OPTIONS = {
    # The thread count is read when the code runs, so one library serves every setting.
    "cpp.dynamic_threads": True,
    # Any compiler that builds our kernels knows x86's vector units. Probing each would take seconds.
    "cpp.vec_isa_ok": True if platform.machine() == "x86_64" else None,
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.precompile_headers": False,
}
_SOURCES = ("kernel.cpp", "wrapper.cpp")
_PRODUCTS = ("linear", "attention", "matmul", "mm")
# How Inductor calls an op that has no C function. Only torch's own runner can answer it.
_PROXY_CALL = "aoti_torch_proxy_executor_call_function"


class Compiler:
    description: str
    culprit: str  # its name, when `check` finds its results wrong
    takes_free_sizes = True  # even under `warmup_shapes`, for what is not a step's size

    def __init__(self, device: str) -> None:
        self._device = device
        self.compiles = 0  # how often it has generated code
        self.warming = True  # while calls are expected to compile
        self.generated: dict[str, Generated] = {}  # by the block's identity
        self.files: dict[str, Path] = {}  # for breakpoints, by the block's title

    def compile(self, block: Block) -> BlockFunction:
        raise NotImplementedError


class NoCompiler(Compiler):
    description = culprit = "torch, op by op"

    def compile(self, block: Block) -> BlockFunction:
        forward = block.to_graph(self._device).forward
        return lambda inputs: forward(*inputs)


class AOTInductorCompiler(Compiler):
    """Builds a shared library that calls Inductor's fused kernels and ours, with no Python in between."""

    description, culprit = "AOTInductor", "Inductor"

    def __init__(self, device: str, cache: Cache) -> None:
        super().__init__(device)
        self._cache = cache

    def compile(self, block: Block) -> BlockFunction:
        if not has_work_to_fuse(block):
            return NoCompiler(self._device).compile(block)
        key = [block.identity, self._device, _OPTIONS, machine(), source_digest("ops", "compiling")]
        with self._cache.entry("block", key, lambda folder: self._build(block, folder)) as folder:
            code = {each: file.read_text() for each in _SOURCES for file in folder.glob(f"*.{each}")}
            self.generated[block.identity] = Generated(code, json.loads((folder / "fusions.json").read_text()))
            if any(_PROXY_CALL in each for each in code.values()):
                return torch_private.aot_load(folder / "block.so")
            return Library(folder / "block.so", not any(".aten." in each for each in _products(block)))

    def _build(self, block: Block, folder: Path) -> None:
        graph, inputs = with_fake_inputs(block, self._device)
        with warnings.catch_warnings(action="ignore"), torch_private.noting_fusions() as fusions:
            functions = {op: c_declaration(op) for op in KERNEL_OPS}
            torch_private.aot_compile(graph, inputs, folder / "block.so", functions, _OPTIONS)
        (folder / "fusions.json").write_text(json.dumps(by_value(fusions, block)))
        self.compiles += 1


class TorchCompiler(Compiler):
    """`torch.compile` with any back end. It compiles in the warm-up, and a step of one token may get its own code."""

    def __init__(self, device: str, backend: str | Callable[..., Any] | None) -> None:
        """Without a back end of the user's, it is Inductor."""
        super().__init__(device)
        self.takes_free_sizes, backend = backend is None, backend or "inductor"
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

    def compile(self, block: Block) -> BlockFunction:
        compiled = torch.compile(
            self._forward(block),
            backend=self._counting_backend,
            fullgraph=True,
            dynamic=None if any(isinstance(size, str) for spec in block.inputs for size in spec.shape) else False,
            options=self._compile_options(),
        )
        return lambda inputs: self._warm_call(block, compiled, inputs) if self.warming else compiled(*inputs)

    def _compile_options(self) -> dict[str, Any] | None:
        return None

    def _forward(self, block: Block) -> Callable[..., Any]:
        return block.to_graph(self._device).forward

    def _warm_call(self, block: Block, compiled: Callable[..., Any], inputs: list[Tensor]) -> Sequence[Tensor]:
        # Marked on views, since a mark would make the same tensor's later users dynamic too.
        inputs = [each.detach() for each in inputs]
        for tensor, spec in zip(inputs, block.inputs, strict=True):
            torch_private.mark_dynamic(tensor, [dim for dim, size in enumerate(spec.shape) if isinstance(size, str)])
        with torch_private.only_marked_sizes_are_dynamic(), torch_private.noting_modules() as modules:
            outputs = compiled(*inputs)
        if modules:
            self.generated.setdefault(block.identity, Generated({"inductor.py": modules[0]}))
        return outputs


def by_value(fusions: Mapping[str, set[str]], block: Block) -> dict[str, list[int]]:
    """By number, since a block from the cache may have been compiled under other names."""
    return {kernel: [i for i, name in enumerate(block.names) if name in nodes] for kernel, nodes in fusions.items()}


def has_work_to_fuse(block: Block) -> bool:
    """A lookup or a residual sum, with no product around it, would take ten seconds to compile and be no faster."""
    return bool(_products(block))


def _products(block: Block) -> list[str]:
    return [target for target, *_ in block.ops if target.split(".")[-2].endswith(_PRODUCTS)]


def with_fake_inputs(block: Block, device: str) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    graph, fake_mode = block.to_graph(device), torch_private.new_fake_mode()
    names = dict.fromkeys(size for spec in block.inputs for size in spec.shape if isinstance(size, str))
    sizes: dict[Any, Any] = {name: torch_private.new_size(fake_mode, name, 67 + 2 * i) for i, name in enumerate(names)}
    inputs = []
    with fake_mode:
        for node, spec in zip(graph.graph.nodes, block.inputs, strict=False):
            dims = [sizes.get(size, size) for size in spec.shape]
            node.meta["val"] = torch.empty(dims, dtype=spec.torch_dtype, device=device)
            inputs.append(node.meta["val"])
    return graph, inputs
