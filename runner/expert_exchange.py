"""The two exchanges around experts that are split between ranks: an all-gather, and a reduce-scatter.

Their sizes follow from the ranks' token counts alone, which the step's plan lists. So no rank waits to learn them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compile_engine.runner.communicator import Communicator

Pending = Callable[[], Sequence[Tensor]]  # waits, and gives the results


class ExpertExchange:
    """For one micro-batch. Each `combine` undoes the `dispatch` before it."""

    def __init__(self, communicator: Communicator, tokens_by_rank: Sequence[int]) -> None:
        self._communicator = communicator
        self._tokens = list(tokens_by_rank)
        self._own = [self._tokens[communicator.rank]] * communicator.world_size

    def dispatch(self, tensors: Sequence[Tensor], experts_per_rank: int) -> Pending:
        """From this rank's tokens to the (token, choice) pairs of all ranks that chose its experts. Ids come first."""
        rows = [tensor.reshape(len(tensor), -1).view(torch.uint8) for tensor in tensors]
        given = torch.cat(rows, 1).repeat(len(self._own), 1)
        gathered = given.new_empty(sum(self._tokens), given.shape[1])
        wait = self._communicator.all_to_all(gathered, given, self._tokens, self._own)

        def results() -> list[Tensor]:
            wait()
            columns = zip(gathered.split([row.shape[1] for row in rows], 1), tensors, strict=True)
            whole = [
                own.clone(memory_format=torch.contiguous_format).view(x.dtype).view(-1, *x.shape[1:])
                for own, x in columns
            ]
            self._owners, choices = (whole[0] // experts_per_rank == self._communicator.rank).nonzero().unbind(1)
            # A subgraph takes at least one row. Its result is dropped.
            tokens, choices = (self._owners, choices) if len(choices) else (choices.new_zeros(1),) * 2
            return [x[tokens] if x.dim() == 1 else x[tokens, choices % x.shape[1]].unsqueeze(1) for x in whole]

        return results

    def combine(self, pairs: Tensor) -> Pending:
        """Sums each token's pairs, on its own rank."""
        partial = pairs.new_zeros(sum(self._tokens), *pairs.shape[1:], dtype=torch.float32)
        given = partial.index_add_(0, self._owners, pairs[: len(self._owners)].float()).to(pairs.dtype)
        received = pairs.new_empty(len(self._own), self._own[0], *pairs.shape[1:])
        wait = self._communicator.all_to_all(received.flatten(0, 1), given, self._own, self._tokens)

        def results() -> list[Tensor]:
            wait()
            return [received.sum(0)]

        return results
