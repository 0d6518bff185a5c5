"""The one record that describes a step to the program."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compile_engine.metadata.transfer import own_storage

# The record's tensors, all int64, and their shapes. A program's inputs refer to them by these names.
TENSOR_SHAPES: dict[str, tuple[str | int, ...]] = {
    "token_ids": ("tokens",),
    "positions": ("tokens",),
    "rotary_offsets": ("tokens",),
    "adapter_slots": ("tokens",),
    "slot_mapping": ("tokens",),
    "query_starts": ("bounds",),
    "seq_lens": ("sequences",),
    "block_tables": ("sequences", "table_width"),
    "logit_rows": ("rows",),
    "counts": (3,),
}
PER_TOKEN = tuple(name for name, shape in TENSOR_SHAPES.items() if shape == ("tokens",))


def of_group(field: str, group: int) -> str:
    """The name of `slot_mapping` or `block_tables` for a group of layers."""
    return f"{field}_{group}" if group else field


class Counts(NamedTuple):
    decodes: int
    longest_prefill: int  # chunk
    adapter_rank: int  # no adapter in the step has a larger one; 0 if there are none


@dataclass(frozen=True, eq=False)
class StepMetadata:
    """The tokens of all sequences in one flat row, decodes first. The same record serves every kind of step.

    For each sequence, `seq_lens = context_lens + query_lens`.
    """

    token_ids: Tensor
    positions: Tensor  # each token's place in its own sequence
    rotary_offsets: Tensor  # the first row of the token's scaling in the stacked rotary table
    adapter_slots: Tensor  # 0 is the base model
    slot_mapping: Tensor  # block * BLOCK_SIZE + place, where the token's K and V go; -1 for nowhere
    query_starts: Tensor  # sequence i owns the tokens [query_starts[i], query_starts[i + 1])
    seq_lens: Tensor
    block_tables: Tensor  # padded with zeros, which are never read
    logit_rows: Tensor  # the tokens whose logits are wanted, ascending
    # Host copies, so that slicing and launching never wait for a device.
    query_lens: tuple[int, ...]
    context_lens: tuple[int, ...]
    host_logit_rows: tuple[int, ...]
    num_decodes: int
    adapter_rank: int
    extra: Mapping[str, Tensor]  # those of further groups of layers, and whatever the builder's extra steps add

    def tensor(self, name: str) -> Tensor:
        return self.extra[name] if name in self.extra else getattr(self, name)

    @property
    def num_tokens(self) -> int:
        return self.token_ids.shape[0]

    @property
    def num_sequences(self) -> int:
        return len(self.query_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_decodes

    @property
    def num_prefill_tokens(self) -> int:
        return self.num_tokens - self.num_decodes

    @cached_property
    def counts(self) -> Tensor:
        """`Counts`, as a tensor on the host.

        Ops learn from it where the batch divides. As a shape or a guard, that would need a program for each case.
        """
        longest = max(self.query_lens[self.num_decodes :], default=0)
        return torch.from_numpy(np.array(Counts(self.num_decodes, longest, self.adapter_rank), np.int64))

    @cached_property
    def decode(self) -> "StepMetadata":
        return self._tokens(0, self.num_decodes)

    @cached_property
    def prefill(self) -> "StepMetadata":
        return self._tokens(self.num_decodes, self.num_tokens)

    def split(self, sizes: Sequence[int]) -> list["StepMetadata"]:
        """Parts with so many tokens each. Run in this order, layer by layer, they compute what the whole step does."""
        assert sum(sizes) == self.num_tokens
        return [self._tokens(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _tokens(self, start: int, stop: int) -> "StepMetadata":
        """The record of the tokens [start, stop) as a step of their own. Nothing here waits for a device."""
        starts = list(accumulate(self.query_lens, initial=0))
        first = bisect_right(starts, start) - 1
        end = bisect_left(starts, stop) if stop > start else first
        bounds = [min(max(each, start), stop) for each in starts[first : end + 1]]
        rows = slice(bisect_left(self.host_logit_rows, start), bisect_left(self.host_logit_rows, stop))
        ends = self.query_starts[first + 1 : end + 1]
        return StepMetadata(
            **{name: own_storage(getattr(self, name)[start:stop]) for name in PER_TOKEN},
            query_starts=self.query_starts[first : end + 1].clamp(start, stop) - start,
            # What comes after `stop` is not there yet, and what comes before `start` has become context.
            seq_lens=self.seq_lens[first:end] - (ends - stop).clamp(min=0),
            block_tables=own_storage(self.block_tables[first:end]),
            logit_rows=self.logit_rows[rows] - start,
            query_lens=tuple(b - a for a, b in pairwise(bounds)),
            context_lens=tuple(self.context_lens[i] + bounds[i - first] - starts[i] for i in range(first, end)),
            host_logit_rows=tuple(row - start for row in self.host_logit_rows[rows]),
            num_decodes=max(min(end, self.num_decodes) - first, 0),
            adapter_rank=self.adapter_rank,
            extra={
                name: own_storage(each[first:end] if each.dim() > 1 else each[start:stop])
                for name, each in self.extra.items()
            },
        )
