"""This module respells torch calls that are per-token code, but that torch cannot trace as they stand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compile_engine.ops.torch_private import is_fake

# A trace does not follow reads and writes of this descriptor.
_DATA: Any = Tensor.data


class Respelling(TorchFunctionMode):
    """While a user's function is traced, this mode replaces each such call by one with the same result."""

    def __init__(self) -> None:
        super().__init__()
        # After `x.data = y`, each later use of `x` is one of `y`. Earlier views of `x` keep their values.
        # An entry is `(x, y)` under the id of `x`. Holding `x` keeps that id from being reused.
        self._rebound: dict[int, tuple[Tensor, Tensor]] = {}

    def current(self, item: Any) -> Any:
        """Replaces each tensor, also in a list or a tuple, by the data that was last assigned to it."""
        if self._rebound and type(item) in (list, tuple):
            return type(item)(map(self.current, item))
        if id(item) not in self._rebound:
            return item
        _, data = self._rebound[id(item)]
        return data

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _DATA.__set__ and is_fake(args[0]):
            tensor, data = args
            self._rebound[id(tensor)] = (tensor, self.current(data).detach())
            return None
        args = self.current(args)
        kwargs = {name: self.current(arg) for name, arg in (kwargs or {}).items()}
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            args = list(args)
            args[1] = _known_index(args[1])
        elif function == _DATA.__get__:
            function = Tensor.detach
        elif function == _DATA.__set__:
            # The tensor is from outside the function, so the copy is refused as a write to it.
            function = Tensor.copy_
        return _RESPELLED.get(function, function)(*args, **kwargs)


def _known_index(index: Any) -> Any:
    """Turns a mask from outside the function into the list of what it selects, whose length is known."""
    if isinstance(index, tuple):
        return tuple(map(_known_index, index))
    if isinstance(index, Tensor) and not is_fake(index) and index.dtype == torch.bool and index.dim() == 1:
        return [position for position, is_selected in enumerate(index.tolist()) if is_selected]
    return index


def _unbind(input: Tensor, dim: int = 0) -> Any:
    """Unbinds indices from outside the function into literals, since a loop over them needs their values."""
    if is_fake(input) or input.dim() != 1 or input.is_floating_point():
        return input.unbind(dim)
    return tuple(torch.tensor(number, dtype=input.dtype) for number in input.tolist())


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """Replaces `torch.cdist`, which branches on the number of rows."""
    if p != 2 or compute_mode == "donot_use_mm_for_euclid_dist":
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)
    squares = x1.square().sum(-1, keepdim=True) + x2.square().sum(-1).unsqueeze(-2)
    return (squares - 2 * x1 @ x2.mT).clamp(min=0).sqrt()


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Replaces `torch.take_along_dim`, which fixes the number of tokens."""
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    input_shape = input.narrow(dim, 0, 1).shape
    index_shape = indices.narrow(dim, 0, 1).shape
    sizes = list(torch.broadcast_shapes(input_shape, index_shape))
    sizes[dim] = -1
    return input.expand(sizes).gather(dim, indices.expand(sizes) % input.shape[dim])


_RESPELLED: dict[Any, Callable[..., Any]] = {
    Tensor.unbind: _unbind,
    torch.cdist: _cdist,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
}
