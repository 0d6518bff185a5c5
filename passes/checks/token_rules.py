"""This module has, for each known ATen op, the condition under which it treats each token independently.

A rule is asked only about a node whose result has exactly one dimension of tokens, and which takes
such a tensor too. It returns True if the node keeps tokens apart.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from compile_engine.metadata.graph_inputs import MetadataInput
from compile_engine.ops.torch_private import OpOverload
from compile_engine.passes.graph.nodes import arguments, aten, aten_ops, input_of, is_call, is_pointwise, shape, value

# The dimension that counts the tokens, for a node and for each of its inputs that has one.
TokenDims = Mapping[Node, int]

RESHAPES = aten_ops("reshape view flatten unflatten squeeze unsqueeze view_as reshape_as")

# These ops never mix elements, although torch does not tag all their overloads as pointwise.
_ELEMENTWISE = (
    operator.getitem,
    *aten_ops("to _to_copy type_as contiguous clone detach alias copy fill zero"),
    *aten_ops("transpose permute t mT movedim numpy_T swapaxes swapdims moveaxis"),
    *aten_ops("expand expand_as stack broadcast_to broadcast_tensors"),
    *aten_ops("zeros_like ones_like full_like empty_like where masked_fill one_hot"),
    *aten_ops("gelu silu mish softplus leaky_relu elu hardtanh hardswish"),
    *aten_ops("selu celu hardsigmoid hardshrink softshrink threshold heaviside"),
    *aten_ops("relu6 log_sigmoid log_sigmoid_forward prelu _prelu_kernel"),
    *aten_ops("rsub floor_divide square __and__ __or__ __xor__ isclose isfinite"),
    *aten_ops("multiply divide subtract true_divide negative clip absolute"),
    *aten_ops("greater greater_equal less less_equal not_equal arccos arcsin arctan arctanh"),
    *aten_ops("special_expit special_logit special_erf special_xlogy"),
    *aten_ops("outer addr complex polar view_as_real view_as_complex real imag"),
)
# These ops work along their `dim` or `dims`, or along every dimension if that is empty.
_ALONG_DIMS = (
    *aten_ops("sum mean var std var_mean std_mean prod amax amin max min"),
    *aten_ops("aminmax nansum nanmean count_nonzero median nanmedian"),
    *aten_ops("argmax argmin any all logsumexp kthvalue mode quantile"),
    *aten_ops("norm linalg_vector_norm linalg_norm linalg_matrix_norm frobenius_norm"),
    *aten_ops("cumsum cumprod cummax cummin logcumsumexp diff glu"),
    *aten_ops("softmax _softmax log_softmax _log_softmax topk sort argsort"),
    *aten_ops("cat concat concatenate slice select narrow unbind flip roll unfold"),
    *aten_ops("split split_with_sizes tensor_split chunk repeat_interleave"),
    *aten_ops("slice_scatter index_fill index_add index_copy"),
    *aten_ops("fft_fft fft_ifft fft_rfft fft_irfft"),
)
# These ops broadcast their inputs first, so `dim` counts the dimensions of the input with the most.
_ALONG_BROADCAST_DIM = aten_ops("cosine_similarity linalg_vecdot linalg_cross")
_WITHIN_LAST_DIM = (
    *aten_ops("pairwise_distance bilinear mv inner diag_embed"),
    *aten_ops("avg_pool1d max_pool1d adaptive_avg_pool1d"),
)


def keeps_tokens_apart(node: Node, token_dims: TokenDims) -> bool | None:
    """Returns whether each token's result depends on that token alone, or None for an unknown op."""
    if is_call(node, *_ELEMENTWISE) or is_pointwise(node):
        return True
    if not isinstance(node.target, OpOverload) or node.target.overloadpacket not in _RULES:
        return None
    rule = _RULES[node.target.overloadpacket]
    return rule(_Call(node, token_dims))


class _Call:
    """A _Call holds a node's arguments, and where they have their tokens."""

    def __init__(self, node: Node, token_dims: TokenDims) -> None:
        self.node = node
        self.args = arguments(node)
        self.first = node.all_input_nodes[0]
        self.token_dims = token_dims
        # The inputs' token dimensions as negative numbers, since broadcasting aligns the ends.
        self.from_end = {arg: dim - _num_dims(arg) for arg, dim in token_dims.items() if arg is not node}

    def has_tokens(self, arg: Node | None) -> bool:
        return arg in self.from_end

    def has_tokens_only_in(self, *names: str) -> bool:
        return self.from_end.keys() <= {self.args.get(name) for name in names}

    def no_tokens_along(self, dims: Iterable[int], num_dims: int | None = None) -> bool:
        """Returns whether no input has its tokens in one of `dims`.

        `dims` count the dimensions of each input, or those of a tensor with `num_dims`.
        """
        for arg, token_dim in self.from_end.items():
            count = num_dims or _num_dims(arg)
            if any(_from_end(dim, count) == token_dim for dim in dims):
                return False
        return True

    def no_tokens_in_last(self, count: int) -> bool:
        """Returns whether no input has its tokens in its last `count` dimensions."""
        return all(token_dim < -count for token_dim in self.from_end.values())


def _num_dims(node: Node) -> int:
    return value(node).dim()


def _from_end(dim: int, num_dims: int) -> int:
    return dim % num_dims - num_dims


def _reshape(call: _Call) -> bool:
    """A reshape keeps each token's elements together exactly if it keeps the product of the sizes before them."""
    if not call.has_tokens(call.first):
        return True
    leading_before = shape(call.first)[: call.token_dims[call.first]]
    leading_after = shape(call.node)[: call.token_dims[call.node]]
    return math.prod(leading_before) == math.prod(leading_after)


def _along_dims(call: _Call) -> bool:
    if "other" in call.args:  # `max` or `min` of two tensors
        return True
    dims = call.args.get("dim", call.args.get("dims", call.args.get("dimension")))
    if isinstance(dims, int):
        dims = [dims]
    if not dims:
        return False
    return call.no_tokens_along(dims)


def _along_broadcast_dim(call: _Call) -> bool:
    num_dims = max(map(_num_dims, call.node.all_input_nodes))
    return call.no_tokens_along([call.args["dim"]], num_dims)


def _select_scatter(call: _Call) -> bool:
    """The `dim` of `select_scatter` counts in its first tensor, since the source lacks it."""
    if not call.has_tokens(call.first):
        return False
    return call.args["dim"] % _num_dims(call.first) != call.token_dims[call.first]


def _index_select(call: _Call) -> bool:
    is_lookup = not call.has_tokens(call.first)
    picks_logit_rows = input_of(call.args["index"]) == MetadataInput("logit_rows")
    return is_lookup or picks_logit_rows or _along_dims(call)


def _gather(call: _Call) -> bool:
    if call.has_tokens(call.first):
        return _by_index(call)
    return _from_end(call.args["dim"], _num_dims(call.first)) == call.from_end[call.args["index"]]


def _by_index(call: _Call) -> bool:
    """All tensors of a gather or a scatter must have the same tokens in the same dimension.

    The index is not broadcast: with fewer rows than the tensor, it reaches only the first ones.
    """
    tensors = [call.first, call.args["index"]]
    if isinstance(call.args.get("src"), Node):
        tensors.append(call.args["src"])
    if not all(map(call.has_tokens, tensors)):
        return False
    token_dims = {call.from_end[tensor] for tensor in tensors}
    token_counts = {shape(tensor)[call.token_dims[tensor]] for tensor in tensors}
    return len(token_dims) == 1 and len(token_counts) == 1 and _along_dims(call)


def _index(call: _Call) -> bool:
    """Each token may look something up in a table, or all tokens may pick the same features."""
    if not call.has_tokens(call.first):
        return True
    return call.has_tokens_only_in("self") and call.token_dims[call.first] not in _indexed_dims(call)


def _index_put(call: _Call) -> bool:
    """Values without tokens are broadcast over the tokens, since no fixed size equals their number."""
    if not call.has_tokens(call.first) or not call.has_tokens_only_in("self", "values"):
        return False
    return call.token_dims[call.first] not in _indexed_dims(call)


def _indexed_dims(call: _Call) -> list[int]:
    """Returns the dimensions that `x[indices]` picks from. A mask picks from as many as it has."""
    dims: list[int] = []
    dim = 0
    for index in call.args["indices"]:
        if index is None:
            dim += 1
        elif value(index).dtype in (torch.bool, torch.uint8):
            dims += range(dim, dim + _num_dims(index))
            dim += _num_dims(index)
        else:
            dims.append(dim)
            dim += 1
    return dims


def _norm(call: _Call) -> bool:
    return call.has_tokens_only_in("input") and call.no_tokens_in_last(len(call.args["normalized_shape"]))


def _group_norm(call: _Call) -> bool:
    """A group norm treats each element of the first dimension by itself."""
    return call.has_tokens_only_in("input") and call.token_dims[call.first] == 0


def _batch_norm(call: _Call) -> bool:
    return call.has_tokens_only_in("input") and not call.args.get("training")


def _pad(call: _Call) -> bool:
    return call.no_tokens_in_last(len(call.args["pad"]) // 2)


def _repeat(call: _Call) -> bool:
    repeats = call.args.get("repeats") or call.args["dims"]
    token_dim = call.from_end[call.first]
    return -token_dim > len(repeats) or repeats[token_dim] == 1


def _linear(call: _Call) -> bool:
    return call.has_tokens_only_in("input", "bias") and call.from_end.get(call.args["input"]) != -1


def _matmul(call: _Call) -> bool:
    """A matmul contracts the left's last dimension with one of the right that has the same size."""
    left = call.args.get("mat1") or call.args.get("batch1") or call.args["self"]
    return call.from_end.get(left) != -1


def _renorm(call: _Call) -> bool:
    """`renorm` takes a norm for each index of `dim`, over all other dimensions."""
    return not call.no_tokens_along([call.args["dim"]])


def _diagonal(call: _Call) -> bool:
    return call.no_tokens_along([call.args["dim1"], call.args["dim2"]])


def _tensordot(call: _Call) -> bool:
    for name in ("self", "other"):
        operand = call.args[name]
        contracted = {dim % _num_dims(operand) for dim in call.args[f"dims_{name}"]}
        if call.token_dims.get(operand) in contracted:
            return False
    return True


def _einsum(call: _Call) -> bool:
    """All operands must have their tokens under one subscript, which the result then has too."""
    equation = call.args["equation"].replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    token_subscripts = set()
    for term, operand in zip(terms, call.args["tensors"], strict=True):
        if not call.has_tokens(operand):
            continue
        head, _, tail = term.partition("...")
        # An ellipsis is broadcast, so its dimensions are numbered from its end.
        num_unnamed = _num_dims(operand) - len(head) - len(tail)
        subscripts = [*head, *range(-num_unnamed, 0), *tail]
        token_subscripts.add(subscripts[call.token_dims[operand]])
    return len(token_subscripts) == 1


def _search(call: _Call) -> bool:
    """Each element must be looked up in a table that all tokens share."""
    tables = [call.args.get(name) for name in ("sorted_sequence", "boundaries", "test_elements")]
    return call.has_tokens_only_in("self", "elements") and not any(map(call.has_tokens, tables))


def _loss(call: _Call) -> bool:
    """A loss must have no reduction. With one, the result would have had no tokens."""
    return call.args["reduction"] == 0


def _cross_entropy(call: _Call) -> bool:
    """A cross-entropy also reduces over its classes, which are in dimension 1."""
    return _loss(call) and call.token_dims.get(call.first) != 1


_RULES: dict[Any, Callable[[_Call], bool]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_ALONG_DIMS, _along_dims),
    **dict.fromkeys(_ALONG_BROADCAST_DIM, _along_broadcast_dim),
    **dict.fromkeys(_WITHIN_LAST_DIM, lambda call: call.no_tokens_in_last(1)),
    **dict.fromkeys(aten_ops("tril triu"), lambda call: call.no_tokens_in_last(2)),
    **dict.fromkeys(aten_ops("scatter scatter_add scatter_reduce"), _by_index),
    **dict.fromkeys(aten_ops("layer_norm native_layer_norm rms_norm"), _norm),
    **dict.fromkeys(aten_ops("group_norm native_group_norm"), _group_norm),
    **dict.fromkeys(aten_ops("batch_norm _native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(aten_ops("pad constant_pad_nd"), _pad),
    **dict.fromkeys(aten_ops("repeat tile"), _repeat),
    **dict.fromkeys(aten_ops("matmul mm bmm addmm baddbmm"), _matmul),
    **dict.fromkeys(aten_ops("bucketize searchsorted isin"), _search),
    **dict.fromkeys(aten_ops("mse_loss l1_loss kl_div"), _loss),
    aten.embedding: lambda call: call.has_tokens_only_in("indices"),
    aten.index_select: _index_select,
    aten.select_scatter: _select_scatter,
    aten.gather: _gather,
    aten.index: _index,
    aten.index_put: _index_put,
    aten.linear: _linear,
    aten.renorm: _renorm,
    aten.diagonal: _diagonal,
    aten.cross_entropy_loss: _cross_entropy,
    aten.tensordot: _tensordot,
    aten.einsum: _einsum,
}
