"""The collectives of one rank, on torch.distributed: gloo on CPUs and NCCL on GPUs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Communicator:
    """If there are several, this process has joined their group."""

    rank: int = 0
    world_size: int = 1

    def all_reduce(self, tensor: Tensor) -> Callable[[], object]:
        """In place. The result is there once the returned function has been called."""
        return distributed.all_reduce(tensor, async_op=True).wait

    def all_gather(self, own: Tensor) -> Tensor:
        shards = [torch.empty_like(own) for _ in range(self.world_size)]
        distributed.all_gather(shards, own)
        return torch.cat(shards, -1)

    def all_to_all(self, out: Tensor, given: Tensor, received: list[int], sent: list[int]) -> Callable[[], object]:
        """So many rows from each rank, and to each. It ends as `all_reduce` does."""
        return distributed.all_to_all_single(out, given, received, sent, async_op=True).wait

    def any(self, own: bool, device: torch.device) -> bool:
        """Whether it holds on any rank."""
        if self.world_size == 1:
            return own
        self.all_reduce(count := torch.full((1,), float(own), device=device))()
        return bool(count)
