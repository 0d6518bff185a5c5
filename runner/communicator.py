"""A communicator runs one rank's collectives, on torch.distributed: gloo on CPUs and NCCL on GPUs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Communicator:
    """If there are several ranks, this process has joined their group."""

    rank: int = 0
    world_size: int = 1

    def all_reduce(self, tensor: Tensor) -> Callable[[], object]:
        """Starts summing the tensor in place, and returns a function that waits for the end."""
        return distributed.all_reduce(tensor, async_op=True).wait

    def all_gather(self, shard: Tensor) -> Tensor:
        """Returns all ranks' shards, joined along the last dimension."""
        shards = [torch.empty_like(shard) for _ in range(self.world_size)]
        distributed.all_gather(shards, shard)
        return torch.cat(shards, -1)

    def all_to_all(
        self, received: Tensor, sent: Tensor, received_rows: list[int], sent_rows: list[int]
    ) -> Callable[[], object]:
        """Starts exchanging so many rows with each rank, and returns a function that waits for the end."""
        return distributed.all_to_all_single(received, sent, received_rows, sent_rows, async_op=True).wait

    def any(self, condition: bool, device: torch.device) -> bool:
        """Tells whether the condition holds on any rank."""
        if self.world_size == 1:
            return condition
        count = torch.full((1,), float(condition), device=device)
        wait = self.all_reduce(count)
        wait()
        return bool(count)
