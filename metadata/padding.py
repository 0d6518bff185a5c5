"""Pads a step to a fixed size, for whatever needs fixed shapes."""

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from compile_engine.metadata.builder import Fields
from compile_engine.metadata.plan import BLOCK_SIZE, NO_SLOT, Chunk, StepPlan
from compile_engine.metadata.step import PER_TOKEN

_ALSO_PER_TOKEN = ("slot_mapping", "steering_slots", "image_", "rope_shifts")


def next_size(sizes: Sequence[int], needed: int) -> int | None:
    """The least of the ascending `sizes` that is enough."""
    at = bisect_left(sizes, needed)
    return sizes[at] if at < len(sizes) else None


def dummy_chunk(tokens: int) -> Chunk:
    """A sequence with no blocks. It writes nowhere, and what it computes from block 0 is never read."""
    return Chunk([0] * tokens, 0, ())


class GraphShape(NamedTuple):
    """All that a CUDA graph fixes of a step."""

    tokens: int
    sequences: int  # as many as tokens in a graph for decodes alone
    rows: int  # of logits
    mixed: bool
    adapter_rank: int
    adapters: int


def padded_fields(fields: Fields, shape: GraphShape) -> Fields:
    """The added tokens are dummy decodes, or in a mixed step one dummy chunk. The block tables stay as they are."""

    def padded(name: str, size: int, value: Any) -> np.ndarray:
        array = np.empty(size, np.int64)
        array[: len(fields[name])], array[len(fields[name]) :] = fields[name], value
        return array

    tokens = len(fields["token_ids"])
    sequences = len(fields["seq_lens"])
    added = np.full(shape.sequences - sequences, 0 if shape.mixed else 1)
    added[:1] = shape.tokens - tokens if shape.mixed else 1
    per_token = [name for name in fields if name in PER_TOKEN or name.startswith(_ALSO_PER_TOKEN)]
    return {
        **fields,
        **{name: padded(name, shape.tokens, -1 if name.startswith("slot_mapping") else 0) for name in per_token},
        "query_starts": padded("query_starts", shape.sequences + 1, tokens + added.cumsum()),
        "seq_lens": padded("seq_lens", shape.sequences, added),
        "state_slots": padded("state_slots", shape.sequences, NO_SLOT),
        "logit_rows": padded("logit_rows", shape.rows, 0),
        # On the host, only what makes `counts`: in a mixed step, every sequence stands among the prefills.
        "query_lens": (shape.tokens,) if shape.mixed else (1,) * shape.tokens,
        "num_decodes": 0 if shape.mixed else shape.tokens,
        "adapter_rank": shape.adapter_rank,
        "num_adapters": shape.adapters,
    }


@dataclasses.dataclass(frozen=True)
class FixedShapes:
    """For `warmup_shapes`. A step's token count settles all its other sizes."""

    sizes: Sequence[int]  # ascending
    max_sequences: int
    max_length: int  # of a dummy chunk too, which has positions like any sequence

    def padded(self, plan: StepPlan) -> StepPlan:
        size = next_size(self.sizes, plan.num_tokens)
        assert size, "the step's budget is the largest size"
        room = size - plan.num_tokens
        dummies = [dummy_chunk(min(self.max_length, room - start)) for start in range(0, room, self.max_length)]
        chunks = sorted((*plan.chunks, *dummies), key=lambda chunk: len(chunk.token_ids) > 1)
        width = -(-self.max_length // BLOCK_SIZE)
        sequences = min(size, self.max_sequences + -(-size // self.max_length))
        return dataclasses.replace(plan, chunks=tuple(chunks), table_width=width, min_sequences=sequences)
