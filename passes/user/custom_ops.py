"""A user's own `torch.library` ops. One may run on the flattened batch if it is declared and found to be token-wise."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from compile_engine.errors import first_line
from compile_engine.metadata.graph_inputs import Constant
from compile_engine.ops.registry import NAMESPACE
from compile_engine.ops.torch_private import OpOverload, expression, leaves_of, qualified_name
from compile_engine.passes.graph.nodes import input_of, value

Op = TypeVar("Op")
_TOKENS = 37
_PARTS = (slice(0, 1), slice(1, 4), slice(4, _TOKENS))
_declared: set[str] = set()


def tokenwise(op: Op) -> Op:
    """Declares that each token's result of a custom op depends on that token alone. Returns the op."""
    _declared.add(qualified_name(op))
    return op


def is_custom(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace not in ("aten", "prims", NAMESPACE)


class CustomOpCheck:
    """Runs an op on a batch of random tokens, and on its parts."""

    def __init__(self, constants: Mapping[str, Tensor]) -> None:
        self._constants = constants
        self._generator = torch.Generator().manual_seed(0)

    def problem(self, node: Any) -> str | None:
        if qualified_name(node.target) not in _declared and torch.Tag.pointwise not in node.target.tags:
            return "is not known to keep tokens apart (if it does, declare it with compile_engine.passes.tokenwise)"
        inputs = {arg: self._example(arg) for arg in node.all_input_nodes}

        def results(part: slice) -> list[Any]:
            own = {arg: _take(tensor, value(arg), part).clone() for arg, tensor in inputs.items()}
            return leaves_of(node.target(*map_arg(node.args, own.get), **map_arg(node.kwargs, own.get)))[1:]

        try:
            whole = results(slice(_TOKENS))
            fakes = leaves_of(value(node))[1:]
            for tensor, fake in zip(whole, fakes, strict=True):
                if (tensor.shape, tensor.dtype) != (_sizes(fake), fake.dtype):
                    return "returns another shape or dtype than its fake does"
            for part in _PARTS:
                for alone, among, fake in zip(results(part), whole, fakes, strict=True):
                    close = 1e-4 if fake.dtype == torch.float32 else 2e-2
                    if not torch.allclose(alone.double(), _take(among, fake, part).double(), close, close, True):
                        return "is declared to be token-wise, but gives a token another result beside other tokens"
        except Exception as error:  # the user's code
            return f"fails on random inputs on the CPU, and so cannot be checked ({first_line(error)})"
        return None

    def _example(self, node: Node) -> Tensor:
        if isinstance(source := input_of(node), Constant):
            return self._constants[source.name]
        fake = value(node)
        if fake.is_floating_point():
            return torch.randn(_sizes(fake), generator=self._generator).to(fake.dtype)
        return torch.randint(2, _sizes(fake), generator=self._generator).to(fake.dtype)


def _sizes(fake: Tensor) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else _TOKENS for size in map(expression, fake.shape))


def _take(tensor: Tensor, fake: Tensor, part: slice) -> Tensor:
    return tensor[tuple(slice(None) if isinstance(size, int) else part for size in map(expression, fake.shape))]
