"""Experts that are split between ranks have an exchange on each side: an all-gather, and a reduce-scatter.

Their sizes follow from the ranks' token counts alone, which the step's plan lists. So no rank waits to learn them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compile_engine.runner.communicator import Communicator

Pending = Callable[[], Sequence[Tensor]]  # waits, and gives the results


class ExpertExchange:
    """An exchange serves one micro-batch. Each `combine` undoes the `dispatch` before it."""

    def __init__(self, communicator: Communicator, tokens_by_rank: Sequence[int]) -> None:
        self._communicator = communicator
        self._tokens_by_rank = list(tokens_by_rank)
        self._local_tokens = tokens_by_rank[communicator.rank]
        self._local_tokens_by_rank = [self._local_tokens] * communicator.world_size

    def dispatch(self, tensors: Sequence[Tensor], experts_per_rank: int) -> Pending:
        """Turns this rank's tokens into the (token, choice) pairs of all ranks that chose its experts.

        The first tensor has the experts' ids.
        """
        communicator = self._communicator
        as_bytes = [tensor.reshape(len(tensor), -1).view(torch.uint8) for tensor in tensors]
        sent = torch.cat(as_bytes, 1).repeat(communicator.world_size, 1)
        received = sent.new_empty(sum(self._tokens_by_rank), sent.shape[1])
        wait = communicator.all_to_all(received, sent, self._tokens_by_rank, self._local_tokens_by_rank)

        def results() -> list[Tensor]:
            wait()
            gathered = []
            for columns, local in zip(received.split([rows.shape[1] for rows in as_bytes], 1), tensors, strict=True):
                contiguous = columns.clone(memory_format=torch.contiguous_format)
                gathered.append(contiguous.view(local.dtype).view(-1, *local.shape[1:]))
            is_ours = gathered[0] // experts_per_rank == communicator.rank
            tokens, choices = is_ours.nonzero().unbind(1)
            self._pair_tokens = tokens
            if not len(tokens):  # a subgraph takes at least one row. Its result is dropped
                tokens = tokens.new_zeros(1)
                choices = choices.new_zeros(1)
            return [_rows_of_pairs(tensor, tokens, choices) for tensor in gathered]

        return results

    def combine(self, pairs: Tensor) -> Pending:
        """Sums each token's pairs, on the rank that the token came from."""
        communicator = self._communicator
        sums = pairs.new_zeros(sum(self._tokens_by_rank), *pairs.shape[1:], dtype=torch.float32)
        sums.index_add_(0, self._pair_tokens, pairs[: len(self._pair_tokens)].float())
        sent = sums.to(pairs.dtype)
        received = pairs.new_empty(communicator.world_size, self._local_tokens, *pairs.shape[1:])
        wait = communicator.all_to_all(received.flatten(0, 1), sent, self._local_tokens_by_rank, self._tokens_by_rank)

        def results() -> list[Tensor]:
            wait()
            return [received.sum(0)]

        return results


def _rows_of_pairs(tensor: Tensor, tokens: Tensor, choices: Tensor) -> Tensor:
    """Indexes a tensor that is `[tokens]`, `[tokens, choices, ...]` or `[tokens, 1, ...]`."""
    if tensor.dim() == 1:
        return tensor[tokens]
    return tensor[tokens, choices % tensor.shape[1]].unsqueeze(1)
