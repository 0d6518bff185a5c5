"""The collectives of one rank, on torch.distributed: gloo on CPUs and NCCL on GPUs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """If there are several, this process has joined their group."""

    own: int = 0
    count: int = 1

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """In place. The result is there once the returned function has been called."""
        return distributed.all_reduce(tensor, async_op=True).wait

    def join_columns(self, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(self.count)]
        distributed.all_gather(parts, own)
        return torch.cat(parts, -1)
