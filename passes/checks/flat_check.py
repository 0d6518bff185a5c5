"""Refuses a graph that would be wrong on a flattened batch.

Tokens of different requests share one dimension, and a request's tokens are spread over many steps. So outside
attention, every op must treat each token independently. token_rules.py lists the ops that do, and the check refuses
the rest: an unknown op is not assumed to be harmless.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import UnsupportedModelError
from compile_engine.metadata.graph_inputs import Task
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
from compile_engine.passes.graph.nodes import arguments, aten, is_call, unsupported, value
from compile_engine.passes.user.custom_ops import CustomOpCheck, is_custom

_CUSTOM_OPS = (
    *(*KERNEL_OPS, all_reduce, batched_rotary, expert_linear, int8_embedding, rotary_lookup),
    *(select_by_slot, slots_by_head, expert_dispatch, expert_combine, hook_output),
)
# These may take the token count as a size.
_FILLS = (aten.zeros, aten.ones, aten.full, aten.empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)
# Not 1: in torch and in transformers, a single-token branch is a fast path with the same result as the traced one.
_LENGTHS = (2, 3, 8, 61, 1001, 2**20)


def check_flat_batch(graph: GraphModule) -> int:
    """Changes nothing. Raises UnsupportedModelError at the first node that mixes tokens or reads the batch's length."""
    sizes = info_of(graph).sizes
    check = _Check(
        {expression(sizes[name]) for name in ("tokens", "rows", "pairs") if name in sizes}, info_of(graph).constants
    )
    nodes = list(graph.graph.nodes)
    if info_of(graph).task == Task.SCORE:  # its classification head gets one sequence at a time
        del nodes[max(i for i, node in enumerate(nodes) if node.meta.get("layer") is not None) + 1 :]
    for node in nodes:
        if node.op == "call_function" and (problem := check.problem(node)):
            raise unsupported(node, f"{node.target} {problem}, which is wrong when requests share a batch")
    return check_lengths(graph)


def check_lengths(graph: GraphModule) -> int:
    """Changes nothing. Raises UnsupportedModelError if the trace took a path that only some lengths take."""
    # A padded batch is never wider than the model's own limit, which may well be a condition.
    lengths = _LENGTHS[:-2] if info_of(graph).padded else _LENGTHS
    for condition, place in info_of(graph).assumptions:
        if not all(condition.subs(dict.fromkeys(condition.free_symbols, n)) == True for n in lengths):  # noqa: E712
            raise UnsupportedModelError(f"The model takes another path for some numbers of tokens (at {place}).")
    return 0


class _Check:
    def __init__(self, symbols: set[Any], constants: Mapping[str, torch.Tensor]) -> None:
        self._symbols = symbols
        self._custom_ops = CustomOpCheck(constants)

    def _counts_tokens(self, size: Any) -> bool:
        size = expression(size) if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
        return bool(getattr(size, "free_symbols", set()) & self._symbols)

    def _token_dims(self, fake: Any) -> list[int]:
        if isinstance(fake, list | tuple):
            return max(map(self._token_dims, fake), key=len, default=[])
        sizes = fake.shape if isinstance(fake, torch.Tensor) else ()
        return [dim for dim, size in enumerate(sizes) if self._counts_tokens(size)]

    def problem(self, node: Node) -> str | None:
        result = value(node)
        if isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool) and not is_call(node, aten.item):
            return None if self._counts_tokens(result) or not node.users else "makes a size from the data"
        if isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags:
            return "is random"
        counts = [arg for arg in node.all_input_nodes if self._counts_tokens(value(arg))]
        if counts and not (
            is_call(node, *RESHAPES, *_FILLS, aten.expand, aten.broadcast_to) and self._only_sizes(node, counts)
        ):
            return "computes with the length of the flattened batch"
        if len(self._token_dims(result)) > 1:
            return "relates every token to every other"
        token_inputs = [arg for arg in node.all_input_nodes if self._token_dims(value(arg))]
        if not token_inputs or is_call(node, *_CUSTOM_OPS, *_FILLS):
            return None
        if not self._token_dims(result):
            return "reduces over the tokens"
        if is_custom(node):
            return self._custom_ops.problem(node)
        token_dims = {arg: self._token_dims(value(arg))[0] for arg in (*token_inputs, node)}
        verdict = keeps_tokens_apart(node, token_dims)
        return None if verdict else "mixes tokens" if verdict is False else "is not known to keep tokens apart"

    @staticmethod
    def _only_sizes(node: Node, counts: list[Node]) -> bool:
        return not any(isinstance(arg, Node) and arg in counts for arg in arguments(node).values())
