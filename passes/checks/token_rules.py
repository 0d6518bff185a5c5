"""For each ATen op that is known, the condition under which it treats each token independently.

A rule is asked only about a node whose result has exactly one dimension of tokens, and which takes such a tensor too.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from compile_engine.metadata.graph_inputs import MetadataInput
from compile_engine.ops.torch_private import OpOverload
from compile_engine.passes.graph.nodes import arguments, aten, input_of, is_call, shape, value

TokenDims = Mapping[Node, int]  # for the node, and for each of its inputs that has tokens

RESHAPES = (
    *(aten.reshape, aten.view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.view_as),
    aten.reshape_as,
)
_ELEMENTWISE = (
    *(aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.detach, aten.alias, aten.copy, aten.fill),
    *(aten.transpose, aten.permute, aten.t, aten.mT, aten.movedim, aten.expand, aten.expand_as, aten.stack),
    *(aten.numpy_T, aten.swapaxes, aten.swapdims, aten.moveaxis, aten.broadcast_to, aten.broadcast_tensors, aten.zero),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.where, aten.masked_fill, aten.rsub),
    *(aten.gelu, aten.silu, aten.mish, aten.softplus, aten.leaky_relu, aten.elu, aten.hardtanh, aten.hardswish),
    *(aten.selu, aten.celu, aten.hardsigmoid, aten.hardshrink, aten.softshrink, aten.threshold, aten.heaviside),
    *(aten.relu6, aten.log_sigmoid, aten.log_sigmoid_forward, aten.prelu, aten._prelu_kernel, aten.one_hot),
    *(aten.floor_divide, aten.square, aten.__and__, aten.__or__, aten.__xor__, aten.isclose, aten.isfinite),
    *(aten.multiply, aten.divide, aten.subtract, aten.true_divide, aten.negative, aten.clip, aten.absolute),
    *(aten.greater, aten.greater_equal, aten.less, aten.less_equal, aten.not_equal, aten.arccos, aten.arcsin),
    *(aten.arctan, aten.arctanh, aten.special_expit, aten.special_logit, aten.special_erf, aten.special_xlogy),
    *(
        aten.outer,
        aten.addr,
        aten.complex,
        aten.polar,
        aten.view_as_real,
        aten.view_as_complex,
        aten.real,
        aten.imag,
        operator.getitem,
    ),
)
# These work along their `dim` or `dims`, or along every dimension if that is empty.
_ALONG_DIMS = (
    *(aten.sum, aten.mean, aten.var, aten.std, aten.var_mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min),
    *(aten.std_mean, aten.aminmax, aten.nansum, aten.nanmean, aten.count_nonzero, aten.median, aten.nanmedian),
    *(aten.argmax, aten.argmin, aten.any, aten.all, aten.logsumexp, aten.linalg_vector_norm, aten.norm),
    *(aten.linalg_norm, aten.linalg_matrix_norm, aten.frobenius_norm, aten.kthvalue, aten.mode, aten.quantile),
    *(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.diff, aten.glu),
    *(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.topk, aten.sort, aten.argsort),
    *(aten.cat, aten.concat, aten.concatenate, aten.slice, aten.select, aten.narrow, aten.unbind, aten.flip, aten.roll),
    *(aten.split, aten.split_with_sizes, aten.tensor_split, aten.chunk, aten.repeat_interleave),
    *(aten.slice_scatter, aten.index_fill, aten.index_add, aten.index_copy),
    *(aten.fft_fft, aten.fft_ifft, aten.fft_rfft, aten.fft_irfft),
)
# These broadcast their inputs first, so that `dim` counts the dimensions of the one that has the most.
_ALONG_BROADCAST_DIM = (aten.cosine_similarity, aten.linalg_vecdot, aten.linalg_cross)
# These work within so many last dimensions.
_WITHIN_LAST_DIMS = {
    **dict.fromkeys((aten.pairwise_distance, aten.bilinear, aten.mv, aten.inner, aten.diag_embed), 1),
    **dict.fromkeys((aten.avg_pool1d, aten.max_pool1d, aten.adaptive_avg_pool1d), 1),
    **dict.fromkeys((aten.tril, aten.triu), 2),
}


def keeps_tokens_apart(node: Node, token_dims: TokenDims) -> bool | None:
    """Returns whether each token's result depends on that token alone, or None for an op that is not known."""
    if is_call(node, *_ELEMENTWISE) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return True
    if not isinstance(node.target, OpOverload) or node.target.overloadpacket not in _RULES:
        return None
    return _RULES[node.target.overloadpacket](_Call(node, token_dims))


class _Call:
    """A node's arguments, and where they have their tokens."""

    def __init__(self, node: Node, token_dims: TokenDims) -> None:
        self.node = node
        self.given = arguments(node)
        self.first = node.all_input_nodes[0]
        self.token_dims = token_dims
        # Counted from the end, as broadcasting does.
        self.from_end = {arg: dim - _rank(arg) for arg, dim in token_dims.items() if arg is not node}

    def spares(self, dims: Iterable[int], rank: int | None = None) -> bool:
        """Whether no input has its tokens in one of `dims`, which count its own dimensions, or those of `rank`."""
        for arg, position in self.from_end.items():
            count = rank or _rank(arg)
            if any(dim % count - count == position for dim in dims):
                return False
        return True

    def spares_last(self, count: int) -> bool:
        return all(position < -count for position in self.from_end.values())

    def has_tokens_only_in(self, *names: str) -> bool:
        return self.from_end.keys() <= {self.given.get(name) for name in names}


def _rank(node: Node) -> int:
    return value(node).dim()


def _reshape(call: _Call) -> bool:
    """A reshape keeps each token's elements together if, and only if, it keeps the product of the sizes before them."""
    if call.first not in call.from_end:
        return True
    before, after = (math.prod(shape(node)[: call.token_dims[node]]) for node in (call.first, call.node))
    return before == after


def _along_dims(call: _Call) -> bool:
    if "other" in call.given:  # `max` and `min` of two tensors
        return True
    dims = call.given.get("dim", call.given.get("dims", call.given.get("dimension")))
    if isinstance(dims, int):
        dims = [dims]
    if not dims:
        return False
    return call.spares(dims)


def _along_broadcast_dim(call: _Call) -> bool:
    dim = call.given["dim"]
    return call.spares([dim], rank=max(map(_rank, call.node.all_input_nodes)))


def _within_last_dims(call: _Call) -> bool:
    target: Any = call.node.target
    return call.spares_last(_WITHIN_LAST_DIMS[target.overloadpacket])


def _select_scatter(call: _Call) -> bool:
    """Its source has one dimension fewer than the tensor that `dim` counts in."""
    return call.first in call.from_end and call.given["dim"] % _rank(call.first) != call.token_dims[call.first]


def _index_select(call: _Call) -> bool:
    is_lookup = call.first not in call.from_end
    return is_lookup or input_of(call.given["index"]) == MetadataInput("logit_rows") or _along_dims(call)


def _gather(call: _Call) -> bool:
    if call.first in call.from_end:
        return _by_index(call)
    return call.given["dim"] % _rank(call.first) - _rank(call.first) == call.from_end[call.given["index"]]


def _by_index(call: _Call) -> bool:
    """The index of a gather or scatter is not broadcast: with fewer rows than the tensor, it reaches only the first."""
    source = call.given.get("src")
    tensors = [call.first, call.given["index"], *([source] if isinstance(source, Node) else [])]
    if not call.from_end.keys() >= set(tensors):
        return False
    places = {(call.from_end[tensor], shape(tensor)[call.token_dims[tensor]]) for tensor in tensors}
    return len(places) == 1 and _along_dims(call)


def _index(call: _Call) -> bool:
    """Each token may look something up in a table, or pick the same features of its own."""
    if call.first not in call.from_end:
        return True
    indexed = _indexed_dims(call)
    return call.has_tokens_only_in("self") and call.token_dims[call.first] not in indexed


def _index_put(call: _Call) -> bool:
    """Values without tokens are broadcast over them, since no fixed size equals their number."""
    if call.first not in call.from_end or not call.has_tokens_only_in("self", "values"):
        return False
    return call.token_dims[call.first] not in _indexed_dims(call)


def _indexed_dims(call: _Call) -> list[int]:
    """Returns the dimensions that `x[indices]` picks from. A mask picks from as many as it has."""
    dims: list[int] = []
    start = 0
    for index in call.given["indices"]:
        is_mask = index is not None and value(index).dtype in (torch.bool, torch.uint8)
        stop = start + (_rank(index) if is_mask else 1)
        if index is not None:
            dims += range(start, stop)
        start = stop
    return dims


def _norm(call: _Call) -> bool:
    return call.has_tokens_only_in("input") and call.spares_last(len(call.given["normalized_shape"]))


def _by_sample(call: _Call) -> bool:
    """These treat each element of the first dimension by itself."""
    return call.has_tokens_only_in("input") and call.token_dims[call.first] == 0


def _batch_norm(call: _Call) -> bool:
    return call.has_tokens_only_in("input") and not call.given.get("training")


def _pad(call: _Call) -> bool:
    return call.spares_last(len(call.given["pad"]) // 2)


def _repeat(call: _Call) -> bool:
    counts = call.given.get("repeats") or call.given["dims"]
    position = call.from_end[call.first]
    return -position > len(counts) or counts[position] == 1


def _linear(call: _Call) -> bool:
    return call.has_tokens_only_in("input", "bias") and call.from_end.get(call.given["input"]) != -1


def _matmul(call: _Call) -> bool:
    """A matmul contracts the left's last dimension, and one of the right that has the same size."""
    left = call.given.get("mat1") or call.given.get("batch1") or call.given["self"]
    return call.from_end.get(left) != -1


def _renorm(call: _Call) -> bool:
    """It takes a norm for each index of `dim`, over all other dimensions."""
    return not call.spares([call.given["dim"]])


def _tensordot(call: _Call) -> bool:
    for name in ("self", "other"):
        operand = call.given[name]
        contracted = {dim % _rank(operand) for dim in call.given[f"dims_{name}"]}
        if call.token_dims.get(operand) in contracted:
            return False
    return True


def _einsum(call: _Call) -> bool:
    """All operands must have their tokens under one subscript, which the result then has too."""
    terms = call.given["equation"].replace(" ", "").partition("->")[0].split(",")
    subscripts = set()
    for term, operand in zip(terms, call.given["tensors"], strict=True):
        if operand in call.from_end:
            head, ellipsis, tail = term.partition("...")
            # An ellipsis is broadcast, so its dimensions are numbered from its end.
            unnamed = range(len(head + tail) - _rank(operand), 0) if ellipsis else ()
            subscripts.add([*head, *unnamed, *tail][call.token_dims[operand]])
    return len(subscripts) == 1


def _search(call: _Call) -> bool:
    """Each element is looked up in a table that all tokens share."""
    return call.has_tokens_only_in("self", "elements") and not any(
        call.given.get(table) in call.from_end for table in ("sorted_sequence", "boundaries", "test_elements")
    )


def _loss(call: _Call) -> bool:
    """With a reduction, the result would have had no tokens."""
    return call.given["reduction"] == 0


_RULES: dict[Any, Callable[[_Call], bool]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys((*_ALONG_DIMS, aten.unfold), _along_dims),
    **dict.fromkeys(_ALONG_BROADCAST_DIM, _along_broadcast_dim),
    **dict.fromkeys(_WITHIN_LAST_DIMS, _within_last_dims),
    **dict.fromkeys((aten.scatter, aten.scatter_add, aten.scatter_reduce), _by_index),
    **dict.fromkeys((aten.layer_norm, aten.native_layer_norm, aten.rms_norm), _norm),
    **dict.fromkeys((aten.group_norm, aten.native_group_norm), _by_sample),
    **dict.fromkeys((aten.pad, aten.constant_pad_nd), _pad),
    **dict.fromkeys((aten.repeat, aten.tile), _repeat),
    **dict.fromkeys((aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm), _matmul),
    **dict.fromkeys((aten.bucketize, aten.searchsorted, aten.isin), _search),
    **dict.fromkeys((aten.mse_loss, aten.l1_loss, aten.kl_div), _loss),
    aten.embedding: lambda call: call.has_tokens_only_in("indices"),
    aten.index_select: _index_select,
    aten.select_scatter: _select_scatter,
    aten.gather: _gather,
    aten.index: _index,
    aten.index_put: _index_put,
    **dict.fromkeys((aten.batch_norm, aten._native_batch_norm_legit_no_training), _batch_norm),
    aten.linear: _linear,
    aten.renorm: _renorm,
    aten.diagonal: lambda call: call.spares([call.given["dim1"], call.given["dim2"]]),
    aten.cross_entropy_loss: lambda call: _loss(call) and call.token_dims.get(call.first) != 1,
    aten.tensordot: _tensordot,
    aten.einsum: _einsum,
}
