"""This module lets a `traceable_copy` run on real numbers, at a cost that does not grow with its matrices."""

from typing import Any

import torch
from torch import Tensor

from compile_engine.ops.torch_private import TorchDispatchMode

aten = torch.ops.aten
_MAX_REAL_ELEMENTS = 2**20  # No op computes on a larger weight.


class StandInWeights(TorchDispatchMode):
    """In this mode, a lookup or a matmul with a weight gives a cheap, bounded function of each input row.

    So rows that differ before it still differ after it.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.embedding.default and _is_weight(args[0]):
            table, token_ids = args[:2]
            return _spread(token_ids[..., None].to(table.dtype), table.shape[1])
        if op in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            left, right = args[-2:]
            if _is_weight(right):
                return _spread(left, right.shape[-1])
            if _is_weight(left):
                return _spread(right.mT, left.shape[-2]).mT.contiguous()
        if not op.is_view and any(_is_weight(arg) and arg.numel() > _MAX_REAL_ELEMENTS for arg in args):
            return _derived_weight(op, args, kwargs)
        return op(*args, **kwargs)


def _is_weight(value: Any) -> bool:
    """Recognizes a stand-in for a weight, which is one element expanded to a shape."""
    if not isinstance(value, Tensor) or value.numel() <= 1:
        return False
    return value.untyped_storage().nbytes() == value.element_size()


def _derived_weight(op: Any, args: Any, kwargs: Any) -> Tensor:
    """Stands in for what an op makes of a large weight, such as a scaled matrix.

    That takes no memory either.
    """
    meta_args = [arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args]
    result = op(*meta_args, **kwargs)
    ones = torch.ones((), dtype=result.dtype).expand(result.shape)
    if ones.numel() > _MAX_REAL_ELEMENTS:
        return ones
    return ones.contiguous()


def _spread(rows: Tensor, width: int) -> Tensor:
    """Maps each row to `width` numbers between -1 and 1."""
    columns = torch.arange(width)
    return (rows.index_select(-1, columns % rows.shape[-1]) + columns % 7).sin()
