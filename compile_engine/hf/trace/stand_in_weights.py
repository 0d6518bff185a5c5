"""Runs a `traceable_copy` on real numbers, at a cost that does not grow with its matrices."""

from typing import Any

import torch
from torch import Tensor

from compile_engine.ops.torch_private import TorchDispatchMode

aten = torch.ops.aten
_LARGE = 2**20  # elements


class StandInWeights(TorchDispatchMode):
    """A lookup or a matmul with a weight gives a bounded function of each input row, so different rows stay so."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.embedding.default and _is_weight(args[0]):
            return _spread(args[1][..., None].to(args[0].dtype), args[0].shape[1])
        if op in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            left, right = args[-2:]
            if _is_weight(right):
                return _spread(left, right.shape[-1])
            if _is_weight(left):
                return _spread(right.mT, left.shape[-2]).mT.contiguous()
        if not op.is_view and any(_is_weight(arg) and arg.numel() > _LARGE for arg in args):
            # Such as a scaled or normalized matrix. It is a weight again, and takes no memory either.
            result = op(*(arg.to("meta") if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
            ones = torch.ones((), dtype=result.dtype).expand(result.shape)
            return ones if ones.numel() > _LARGE else ones.contiguous()
        return op(*args, **kwargs)


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > 1 and value.untyped_storage().nbytes() == value.element_size()


def _spread(rows: Tensor, width: int) -> Tensor:
    columns = torch.arange(width)
    return (rows.index_select(-1, columns % rows.shape[-1]) + columns % 7).sin()
