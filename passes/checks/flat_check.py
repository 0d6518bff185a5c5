"""These checks refuse a graph that would be wrong on a flattened batch.

Tokens of different requests share one dimension, and a request's tokens are spread over many steps.
So outside attention, every op must treat each token independently. token_rules.py lists the ops that
do, and the check refuses the rest: an unknown op is not assumed to be harmless.

The checks change nothing. They refuse by raising UnsupportedModelError.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import UnsupportedModelError
from compile_engine.metadata.fields import Axis, field_named
from compile_engine.metadata.graph_inputs import MetadataInput, Task
from compile_engine.ops import (
    all_reduce,
    batched_rotary,
    expert_combine,
    expert_dispatch,
    expert_linear,
    hook_output,
    int8_embedding,
    rotary_lookup,
    select_by_slot,
    slots_by_head,
)
from compile_engine.ops.registry import KERNEL_OPS
from compile_engine.ops.torch_private import OpOverload, expression
from compile_engine.passes.checks.token_rules import RESHAPES, keeps_tokens_apart
from compile_engine.passes.graph.graph_info import info_of
from compile_engine.passes.graph.nodes import (
    all_calls,
    arguments,
    aten,
    aten_ops,
    end_of_layers,
    input_of,
    is_call,
    unsupported,
    value,
)
from compile_engine.passes.user.custom_ops import CustomOpCheck, is_custom

# The engine's own ops keep sequences apart by design.
_ENGINE_OPS = (
    *KERNEL_OPS,
    all_reduce,
    batched_rotary,
    expert_combine,
    expert_dispatch,
    expert_linear,
    hook_output,
    int8_embedding,
    rotary_lookup,
    select_by_slot,
    slots_by_head,
)
_FILLS = aten_ops("zeros ones full empty new_zeros new_ones new_full new_empty")
# These ops may take the token count as a size.
_TAKE_SIZES = RESHAPES + _FILLS + aten_ops("expand broadcast_to")
# These dynamic sizes each count tokens: all of the step's, those that need logits, and the
# (token, expert) pairs of a rank.
_TOKEN_SIZES = ("tokens", "rows", "pairs")

# The trace's assumptions must hold for these lengths. 1 is not among them: in torch and in
# transformers, a single-token branch is a fast path with the same result as the traced one.
_SHORT_LENGTHS = (2, 3, 8, 61)
_LONG_LENGTHS = (1001, 2**20)

_Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def check_flat_batch(graph: GraphModule) -> int:
    """Refuses the graph at the first node that mixes tokens or reads the batch's length."""
    info = info_of(graph)
    token_symbols = {expression(info.sizes[name]) for name in _TOKEN_SIZES if name in info.sizes}
    check = _NodeCheck(token_symbols, info.constants)
    nodes = all_calls(graph)
    if info.task == Task.SCORE:  # its classification head gets one sequence at a time
        layers_end = end_of_layers(graph)
        nodes = [node for node in nodes if node <= layers_end]
    for node in nodes:
        if problem := check.problem(node):
            raise unsupported(node, f"{node.target} {problem}, which is wrong when requests share a batch")
    return check_lengths(graph)


def check_lengths(graph: GraphModule) -> int:
    """Refuses the graph if the trace took a path that only some lengths take."""
    lengths = list(_SHORT_LENGTHS)
    # A padded batch is never wider than the model's own limit, which may well be a condition.
    if not info_of(graph).padded:
        lengths += _LONG_LENGTHS
    for condition, place in info_of(graph).assumptions:
        if not all(_holds(condition, length) for length in lengths):
            raise UnsupportedModelError(f"The model takes another path for some numbers of tokens (at {place}).")
    return 0


def _holds(condition: Any, length: int) -> bool:
    """Returns whether a sympy condition is true when every size in it is `length`."""
    outcome = condition.subs(dict.fromkeys(condition.free_symbols, length))
    return outcome == True  # noqa: E712  # bool() would raise for an outcome that sympy cannot decide


def _has_a_row_for_each_sequence(node: Node) -> bool:
    """Tells whether the node is such a step field. Only the engine's kernels can tell which row is a token's."""
    source = input_of(node)
    if not isinstance(source, MetadataInput):
        return False
    return field_named(source.field).axis in (Axis.SEQUENCES, Axis.BOUNDS, Axis.BLOCK_TABLE)


class _NodeCheck:
    def __init__(self, token_symbols: set[Any], constants: Mapping[str, torch.Tensor]) -> None:
        self._token_symbols = token_symbols
        self._custom_ops = CustomOpCheck(constants)

    def problem(self, node: Node) -> str | None:
        """Returns what the node does wrong, as the predicate of a sentence, or None."""
        result = value(node)
        if isinstance(result, _Symbolic) and not is_call(node, aten.item):
            if node.users and not self._counts_tokens(result):
                return "makes a size from the data"
            return None
        if isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags:
            return "is random"
        if self._computes_with_length(node):
            return "computes with the length of the flattened batch"
        if len(self._token_dims(result)) > 1:
            return "relates every token to every other"
        if not is_call(node, *_ENGINE_OPS) and any(map(_has_a_row_for_each_sequence, node.all_input_nodes)):
            return "reads a step field that lies along the sequences, and not along the tokens"

        token_inputs = [arg for arg in node.all_input_nodes if self._token_dims(value(arg))]
        if not token_inputs or is_call(node, *_ENGINE_OPS, *_FILLS):
            return None
        if not self._token_dims(result):
            return "reduces over the tokens"
        if is_custom(node):
            return self._custom_ops.problem(node)

        token_dims = {arg: self._token_dims(value(arg))[0] for arg in (*token_inputs, node)}
        verdict = keeps_tokens_apart(node, token_dims)
        if verdict is None:
            return "is not known to keep tokens apart"
        if not verdict:
            return "mixes tokens"
        return None

    def _computes_with_length(self, node: Node) -> bool:
        """Returns whether the node uses a token count for anything but an entry in a list of sizes."""
        token_counts = [arg for arg in node.all_input_nodes if self._counts_tokens(value(arg))]
        if not token_counts:
            return False
        if not is_call(node, *_TAKE_SIZES):
            return True
        return any(isinstance(arg, Node) and arg in token_counts for arg in arguments(node).values())

    def _counts_tokens(self, size: Any) -> bool:
        if isinstance(size, _Symbolic):
            size = expression(size)
        return not self._token_symbols.isdisjoint(getattr(size, "free_symbols", ()))

    def _token_dims(self, fake: Any) -> list[int]:
        """Returns the dimensions that count tokens. Of several tensors, it takes the one with the most."""
        if isinstance(fake, list | tuple):
            return max(map(self._token_dims, fake), key=len, default=[])
        if not isinstance(fake, torch.Tensor):
            return []
        return [dim for dim, size in enumerate(fake.shape) if self._counts_tokens(size)]
