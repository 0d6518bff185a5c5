"""This module checks a user's own `torch.library` ops.

Such an op may run on the flattened batch if it is declared to be token-wise, and a test confirms that.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from compile_engine.errors import first_line
from compile_engine.metadata.graph_inputs import Constant
from compile_engine.ops.registry import NAMESPACE
from compile_engine.ops.torch_private import OpOverload, expression, leaves_of, qualified_name
from compile_engine.passes.graph.nodes import input_of, is_pointwise, value

Op = TypeVar("Op")

_NUM_TOKENS = 37
_SUB_BATCHES = (slice(0, 1), slice(1, 4), slice(4, _NUM_TOKENS))
_declared: set[str] = set()


def tokenwise(op: Op) -> Op:
    """Declares that each token's result of a custom op depends on that token alone. Returns the op."""
    _declared.add(qualified_name(op))
    return op


def is_custom(node: Node) -> bool:
    """Returns whether the node calls an op that is neither torch's nor the engine's."""
    if not isinstance(node.target, OpOverload):
        return False
    return node.target.namespace not in ("aten", "prims", NAMESPACE)


class CustomOpCheck:
    """A CustomOpCheck runs an op on a batch of random tokens and on its parts, and compares the results."""

    def __init__(self, constants: Mapping[str, Tensor]) -> None:
        self._constants = constants
        self._generator = torch.Generator().manual_seed(0)

    def problem(self, node: Any) -> str | None:
        """Returns what the op does wrong, as the predicate of a sentence, or None."""
        if qualified_name(node.target) not in _declared and not is_pointwise(node):
            return "is not known to keep tokens apart (if it does, declare it with compile_engine.passes.tokenwise)"
        inputs = {arg: self._example(arg) for arg in node.all_input_nodes}
        try:
            return _compare_sub_batches(node, inputs)
        except Exception as error:  # the user's code may raise anything
            return f"fails on random inputs on the CPU, and so cannot be checked ({first_line(error)})"

    def _example(self, node: Node) -> Tensor:
        source = input_of(node)
        if isinstance(source, Constant):
            return self._constants[source.name]
        fake = value(node)
        if fake.is_floating_point():
            numbers = torch.randn(_example_shape(fake), generator=self._generator)
        else:
            numbers = torch.randint(2, _example_shape(fake), generator=self._generator)
        return numbers.to(fake.dtype)


def _compare_sub_batches(node: Node, inputs: Mapping[Node, Tensor]) -> str | None:
    batch_results = _run(node, inputs, slice(_NUM_TOKENS))
    fakes = leaves_of(value(node))[1:]
    for result, fake in zip(batch_results, fakes, strict=True):
        if result.shape != _example_shape(fake) or result.dtype != fake.dtype:
            return "returns another shape or dtype than its fake does"

    for tokens in _SUB_BATCHES:
        results = _run(node, inputs, tokens)
        for result, batch_result, fake in zip(results, batch_results, fakes, strict=True):
            expected = _take_tokens(batch_result, fake, tokens)
            tolerance = 1e-4 if fake.dtype == torch.float32 else 2e-2
            if not torch.allclose(result.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True):
                return "is declared to be token-wise, but gives a token another result beside other tokens"
    return None


def _run(node: Any, inputs: Mapping[Node, Tensor], tokens: slice) -> list[Any]:
    """Runs the node's op on copies of these tokens' inputs, and returns its results as a flat list."""
    copies = {arg: _take_tokens(tensor, value(arg), tokens).clone() for arg, tensor in inputs.items()}
    result = node.target(*map_arg(node.args, copies.get), **map_arg(node.kwargs, copies.get))
    return leaves_of(result)[1:]


def _example_shape(fake: Tensor) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else _NUM_TOKENS for size in map(expression, fake.shape))


def _take_tokens(tensor: Tensor, fake: Tensor, tokens: slice) -> Tensor:
    """Slices the tensor along each dimension that is dynamic in `fake`."""
    index = [slice(None) if isinstance(size, int) else tokens for size in map(expression, fake.shape)]
    return tensor[tuple(index)]
