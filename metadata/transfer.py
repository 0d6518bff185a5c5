"""Moves numbers to a device without waiting for it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 8  # numbers of 64 bits
_NUMPY_TYPES = {torch.bool: np.bool_, torch.int64: np.int64, torch.float32: np.float32, torch.float64: np.float64}


def upload(values: Sequence[Any] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Through pinned memory: a copy from any other waits for all work that is queued."""
    host = torch.from_numpy(np.array(values, _NUMPY_TYPES[dtype]))
    if device.type == "cpu":
        return host
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def own_storage(view: Tensor) -> Tensor:
    """The same memory, as a tensor of its own. Compilers guard on a view's offset, and on which inputs alias."""
    return view if view.is_meta or not view.numel() else torch.from_dlpack(view)


class StepBuffer:
    """All integer arrays of a step in one tensor, so that they go over in one copy."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> None:
        self._shapes = {name: each.shape for name, each in arrays.items()}
        *self._starts, size = accumulate(
            (-(-each.size // _ALIGNMENT) * _ALIGNMENT for each in arrays.values()), initial=0
        )
        self._flat = torch.empty(size, dtype=torch.int64, device=device)
        self.tensors = {
            name: own_storage(self._flat[start : start + each.size].view(each.shape))
            for (name, each), start in zip(arrays.items(), self._starts, strict=True)
        }
        self.fill(arrays)

    def fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        """With another step of the same shapes. `tensors` stay where they are."""
        assert {name: each.shape for name, each in arrays.items()} == self._shapes
        # A new one each time, since the last copy may be under way. torch keeps a pool of them.
        host = torch.empty(len(self._flat), dtype=torch.int64, pin_memory=self._flat.is_cuda)
        staged = host.numpy()
        for each, start in zip(arrays.values(), self._starts, strict=True):
            staged[start : start + each.size] = each.ravel()
        self._flat.copy_(host, non_blocking=True)
