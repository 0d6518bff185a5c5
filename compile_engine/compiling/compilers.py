"""Three ways to turn a block into a function from a list of tensors to a list of tensors."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from compile_engine.compiling.block import Block
from compile_engine.compiling.cache import Cache, machine, source_digest
from compile_engine.errors import RequestError, first_line
from compile_engine.ops import torch_private
from compile_engine.ops.glue import c_declaration
from compile_engine.ops.registry import KERNEL_OPS

BlockFunction = Callable[[list[Tensor]], Sequence[Tensor]]

_OPTIONS = {
    # The thread count is read when the code runs, so one library serves every setting.
    "cpp.dynamic_threads": True,
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.precompile_headers": False,
}
_FREE = ("reshape", "unsqueeze", "select", "contiguous", "sym_size")


class Compiler(Protocol):
    compiles: int  # how often it has generated code

    def compile(self, block: Block) -> BlockFunction: ...


class NoCompiler:
    """Runs the graph op by op."""

    compiles = 0

    def __init__(self, device: str) -> None:
        self._device = device

    def compile(self, block: Block) -> BlockFunction:
        forward = block.to_graph(self._device).forward
        return lambda inputs: forward(*inputs)


class AOTInductorCompiler:
    """Builds a shared library that calls Inductor's fused kernels and ours, with no Python in between."""

    def __init__(self, device: str, cache: Cache) -> None:
        self._device, self._cache = device, cache
        self.compiles = 0

    def compile(self, block: Block) -> BlockFunction:
        if not has_work_to_fuse(block):
            return NoCompiler(self._device).compile(block)
        key = [block.identity, self._device, _OPTIONS, machine(), source_digest("ops")]
        with self._cache.entry("block", key, lambda folder: self._build(block, folder)) as folder:
            return torch_private.aot_load(folder / "block.so")

    def _build(self, block: Block, folder: Path) -> None:
        graph, inputs = with_fake_inputs(block, self._device)
        with warnings.catch_warnings(action="ignore"):
            functions = {op: c_declaration(op) for op in KERNEL_OPS}
            torch_private.aot_compile(graph, inputs, folder / "block.so", functions, _OPTIONS)
        self.compiles += 1


class TorchCompiler:
    """`torch.compile` with any back end. It compiles at a block's first call, which `load` makes."""

    def __init__(self, device: str, backend: str | Callable[..., Any]) -> None:
        try:
            self._backend = torch_private.compile_backend(backend)
        except Exception as error:
            raise RequestError(f"backend={backend!r} is not a torch.compile back end: {first_line(error)}") from None
        self._device = device
        self.compiles = 0

    def _counting_backend(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self.compiles += 1
        return self._backend(graph, inputs)

    def compile(self, block: Block) -> BlockFunction:
        graph = block.to_graph(self._device)
        compiled = torch.compile(graph.forward, backend=self._counting_backend, fullgraph=True)
        first_call = True

        def call(inputs: list[Tensor]) -> Sequence[Tensor]:
            nonlocal first_call
            if not first_call:
                return compiled(*inputs)
            first_call = False
            # Marked on views, since a mark would make the same tensor's later users dynamic too.
            inputs = [each.detach() for each in inputs]
            for tensor, spec in zip(inputs, block.inputs, strict=True):
                torch_private.mark_dynamic(
                    tensor, [dim for dim, size in enumerate(spec.shape) if isinstance(size, str)]
                )
            with torch_private.only_marked_sizes_are_dynamic():
                return compiled(*inputs)

        return call


def has_work_to_fuse(block: Block) -> bool:
    """An embedding lookup alone would take ten seconds to compile, and be no faster."""
    kernels = {f"torch.ops.{op}" for op in KERNEL_OPS}
    return sum(target not in kernels and target.split(".")[-2] not in _FREE for target, *_ in block.ops) > 1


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
