"""A step is padded to a fixed size for whatever needs fixed shapes: CUDA graphs, and `warmup_shapes`.

The padding is dummy sequences after the real ones. They write nowhere, and what they compute is never read.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from compile_engine.metadata.builder import StepArrays
from compile_engine.metadata.fields import Advance, Axis, field_named
from compile_engine.metadata.plan import BLOCK_SIZE, Chunk
from compile_engine.metadata.step import StepLayout


def next_size(sizes: Sequence[int], needed: int) -> int | None:
    """Returns the least of the ascending `sizes` that is enough."""
    index = bisect_left(sizes, needed)
    return sizes[index] if index < len(sizes) else None


def dummy_chunk(tokens: int) -> Chunk:
    """Returns a sequence with no blocks. It writes nowhere, and what it computes from block 0 is never read."""
    return Chunk([0] * tokens, context_len=0, block_ids=())


def pad(
    step: StepArrays, dummy_lens: Sequence[int], *, num_sequences: int, num_logit_rows: int = 0, table_width: int = 0
) -> StepArrays:
    """Adds a dummy sequence of each length, and then empty ones up to `num_sequences`.

    The logit rows and the block tables grow to at least the given sizes.
    """
    layout = step.layout
    num_tokens = sum(layout.query_lens)
    added_lens = np.zeros(num_sequences - len(layout.query_lens), np.int64)
    added_lens[: len(dummy_lens)] = dummy_lens
    lengths = {
        Axis.TOKENS: num_tokens + sum(dummy_lens),
        Axis.SEQUENCES: num_sequences,
        Axis.BOUNDS: num_sequences + 1,
        Axis.LOGIT_ROWS: max(num_logit_rows, len(layout.logit_rows)),
    }

    arrays = {}
    for name, values in step.arrays.items():
        field = field_named(name)
        if field.axis == Axis.BLOCK_TABLE:
            num_rows, width = values.shape
            padded = np.full((num_sequences, max(width, table_width)), field.pad, field.dtype)
            padded[:num_rows, :width] = values
        elif field.axis in lengths:
            padded = np.empty(lengths[field.axis], field.dtype)
            padded[: len(values)] = values
            if field.axis == Axis.BOUNDS:
                padded[len(values) :] = num_tokens + added_lens.cumsum()
            elif field.advance == Advance.LENGTH:
                padded[len(values) :] = added_lens
            else:
                padded[len(values) :] = field.pad
        else:
            raise NotImplementedError(f"A step with the field {name}, along {field.axis}, cannot be padded.")
        arrays[name] = padded

    query_lens = (*layout.query_lens, *dummy_lens)
    first_prefill = next((index for index, length in enumerate(query_lens) if length != 1), len(query_lens))
    padded_layout = layout._replace(
        query_lens=query_lens,
        context_lens=layout.context_lens + (0,) * len(dummy_lens),
        num_decodes=first_prefill,
    )
    return StepArrays(padded_layout, arrays)


class GraphShape(NamedTuple):
    """A shape is all that a CUDA graph fixes of a step."""

    tokens: int
    sequences: int  # as many as tokens, in a graph for decodes alone
    rows: int  # of logits
    mixed: bool
    adapter_rank: int
    adapters: int

    def pad(self, step: StepArrays) -> StepArrays:
        """Pads a step with dummy decodes, or a mixed step with one dummy chunk."""
        room = self.tokens - sum(step.layout.query_lens)
        dummy_lens = [room] if self.mixed else [1] * room
        arrays = pad(step, dummy_lens, num_sequences=self.sequences, num_logit_rows=self.rows).arrays
        # The layout must hold for every step of this shape. So in a mixed one, all sequences stand among the prefills.
        layout = StepLayout(
            query_lens=(self.tokens,) if self.mixed else (1,) * self.tokens,
            context_lens=(),
            logit_rows=(),
            num_decodes=0 if self.mixed else self.tokens,
            adapter_rank=self.adapter_rank,
            num_adapters=self.adapters,
        )
        return StepArrays(layout, arrays)


@dataclass(frozen=True)
class FixedShapes:
    """Under `warmup_shapes`, a step's token count settles all its other sizes."""

    sizes: Sequence[int]  # ascending
    max_sequences: int
    max_length: int  # of a dummy sequence too, which must fit the block tables

    def pad(self, step: StepArrays) -> StepArrays:
        num_tokens = sum(step.layout.query_lens)
        size = next_size(self.sizes, num_tokens)
        assert size, "the step's budget is the largest size"
        room = size - num_tokens
        dummy_lens = [min(self.max_length, room - start) for start in range(0, room, self.max_length)]
        most_dummies = -(-size // self.max_length)
        return pad(
            step,
            dummy_lens,
            num_sequences=min(size, self.max_sequences + most_dummies),
            table_width=-(-self.max_length // BLOCK_SIZE),
        )
