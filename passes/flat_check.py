"""Refuses a graph that would be wrong on a flattened batch.

Tokens of different requests share one dimension, and a request's tokens are spread over many steps. So outside
attention, every op must treat each token independently. The check lists the ops that do and refuses the rest: an
unknown op is not assumed to be harmless.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compile_engine.errors import UnsupportedModelError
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
from compile_engine.passes.custom_ops import CustomOpCheck, is_custom
from compile_engine.passes.graph_info import info_of
from compile_engine.passes.nodes import arguments, aten, input_of, is_call, shape, unsupported, value

_CUSTOM_OPS = (
    *(*KERNEL_OPS, all_reduce, batched_rotary, expert_linear, int8_embedding, rotary_lookup),
    *(select_by_slot, slots_by_head, expert_dispatch, expert_combine, hook_output),
)
_RESHAPES = (aten.reshape, aten.view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.view_as)
# These may take the token count as a size.
_FILLS = (aten.zeros, aten.ones, aten.full, aten.empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)
_ELEMENTWISE = (
    *(aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.detach, aten.alias, aten.copy, aten.fill),
    *(aten.transpose, aten.permute, aten.t, aten.mT, aten.movedim, aten.expand, aten.expand_as, aten.stack),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.where, aten.masked_fill, aten.rsub),
    *(aten.gelu, aten.silu, aten.mish, aten.softplus, aten.leaky_relu, aten.elu, aten.hardtanh, aten.hardswish),
    *(aten.relu6, aten.log_sigmoid, aten.floor_divide, aten.square, aten.__and__, aten.__or__, aten.one_hot),
    *(aten.multiply, aten.divide, aten.subtract, aten.true_divide, aten.negative, aten.clip, aten.absolute),
    *(aten.complex, aten.polar, aten.view_as_real, aten.view_as_complex, aten.real, aten.imag, operator.getitem),
)
# These work along their `dim` or `dims`, or along every dimension if that is empty.
_ALONG_DIMS = (
    *(aten.sum, aten.mean, aten.var, aten.std, aten.var_mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min),
    *(aten.argmax, aten.argmin, aten.any, aten.all, aten.logsumexp, aten.linalg_vector_norm, aten.norm, aten.cumsum),
    *(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.topk, aten.sort, aten.argsort, aten.glu),
    *(aten.cat, aten.concat, aten.slice, aten.select, aten.narrow, aten.split, aten.split_with_sizes, aten.chunk),
    *(aten.unbind, aten.flip, aten.roll, aten.repeat_interleave, aten.gather, aten.scatter, aten.scatter_add),
    *(aten.index_select, aten.slice_scatter, aten.select_scatter, aten.cummax, aten.concatenate),
)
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
        self._symbols, self._custom_ops = symbols, CustomOpCheck(constants)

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
        if counts and not (is_call(node, *_RESHAPES, *_FILLS, aten.expand) and self._only_sizes(node, counts)):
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
        verdict = self._keeps_tokens_apart(node, token_inputs)
        return None if verdict else "mixes tokens" if verdict is False else "is not known to keep tokens apart"

    @staticmethod
    def _only_sizes(node: Node, counts: list[Node]) -> bool:
        return not any(isinstance(arg, Node) and arg in counts for arg in arguments(node).values())

    def _keeps_tokens_apart(self, node: Node, token_inputs: list[Node]) -> bool | None:
        if is_call(node, *_ELEMENTWISE) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return True
        if not isinstance(node.target, OpOverload):
            return None
        given, first = arguments(node), node.all_input_nodes[0]
        # Counted from the end, as broadcasting does.
        from_end = {arg: self._token_dims(value(arg))[0] - value(arg).dim() for arg in token_inputs}
        if is_call(node, *_RESHAPES):
            return first not in from_end or self._sizes_before_tokens(first) == self._sizes_before_tokens(node)
        if is_call(node, aten.index_select) and input_of(given["index"]) == MetadataInput("logit_rows"):
            return True
        if is_call(node, aten.embedding, aten.index, aten.index_select) and first not in from_end:
            return True  # each token looks something up in a table
        if is_call(node, aten.gather) and first not in from_end:
            return given["dim"] % value(first).dim() - value(first).dim() == from_end[given["index"]]
        if is_call(node, *_ALONG_DIMS):
            dims = given.get("dim", given.get("dims"))
            dims = [dims] if isinstance(dims, int) else dims or []
            return bool(dims) and not any(
                dim % value(arg).dim() - value(arg).dim() == at for arg, at in from_end.items() for dim in dims
            )
        if is_call(node, aten.layer_norm, aten.native_layer_norm, aten.rms_norm):
            return token_inputs == [first] and from_end[first] < -len(given["normalized_shape"])
        if is_call(node, aten.pad, aten.constant_pad_nd):
            return from_end[first] < -(len(given["pad"]) // 2)
        if is_call(node, aten.repeat):
            return given["repeats"][from_end[first]] == 1
        if is_call(node, aten.linear):
            return token_inputs == [first] and from_end[first] < -1
        if is_call(node, aten.matmul, aten.mm, aten.bmm):
            # A matmul contracts the left's last dimension and the right's second to last.
            left: Any = node.args[0]
            return from_end.get(left) != -1
        return None

    def _sizes_before_tokens(self, node: Node) -> int:
        """A reshape keeps each token's elements together if, and only if, it keeps this product."""
        return math.prod(shape(node)[: self._token_dims(value(node))[0]])
