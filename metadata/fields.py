"""Each tensor of a step is declared here, once. Building, splitting, padding, staging and advancing derive from that.

To add a field that is copied from the chunks, give `Chunk` an attribute, and add a row to FIELDS that names it as its
`source`. Any other field also needs a function in builder.py that computes it.
"""

import functools
import re
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto

import numpy as np
import torch

from compile_engine.metadata.plan import NO_SLOT, Chunk

# These attributes of a Chunk change from one decode of a sequence to the next.
CHANGING_ATTRIBUTES = ("token_ids", "context_len", "block_ids", "sample")
_NUMBERED_NAME = re.compile(r"(.+)_\d+")


class Axis(Enum):
    """An axis says what a field has one entry for. Its value is the field's shape, in the graph's dynamic sizes."""

    TOKENS = ("tokens",)
    SEQUENCES = ("sequences",)  # only for kernels that also take `query_starts`
    BOUNDS = ("bounds",)  # where each sequence starts among the tokens, and where the last one ends
    BLOCK_TABLE = ("sequences", "table_width")
    LOGIT_ROWS = ("rows",)  # ascending indices of tokens
    PADDED_BATCH = ("sequences", "tokens")  # such a step is never split or padded further
    COUNTS = (4,)  # `Counts`, which stay on the host


class Advance(Enum):
    """This says how a field changes from one decode step to the next, for the same sequences."""

    KEEP = auto()  # it stays as it is. If a chunk changes after all, the whole step is built again
    REFILL = auto()  # it is read from its `source` at every step
    POSITION = auto()  # it is a token's position, and grows by one
    LENGTH = auto()  # it is the sequence's length after the step, and grows by one. A micro-batch ends earlier
    KV_SLOT = auto()  # it moves to the next slot of its block, or to the first of a new block
    KV_BLOCKS = auto()  # it gains each new block


_AXIS_OF_ADVANCE = {
    Advance.POSITION: Axis.TOKENS,
    Advance.LENGTH: Axis.SEQUENCES,
    Advance.KV_SLOT: Axis.TOKENS,
    Advance.KV_BLOCKS: Axis.BLOCK_TABLE,
}


@dataclass(frozen=True)
class StepField:
    name: str
    axis: Axis
    _: KW_ONLY
    advance: Advance
    dtype: type[np.number] = np.int64
    pad: float = 0  # the value for padding. BOUNDS and a LENGTH follow the lengths of the dummy sequences instead
    source: str | None = None  # the attribute of Chunk that holds its value
    source_has_tokens: bool = False  # that attribute has a value for each token, and not one for the chunk
    optional: bool = False  # it is built only for a model that reads it
    numbered: bool = False  # there is one for each KV cache group or RoPE axis; see `numbered_name`

    def __post_init__(self) -> None:
        if _AXIS_OF_ADVANCE.get(self.advance, self.axis) != self.axis:
            raise ValueError(f"The step field {self.name} cannot advance as {self.advance} along {self.axis}.")
        if self.source is None:
            if self.advance == Advance.REFILL:
                raise ValueError(f"The step field {self.name} needs a source to be refilled from.")
        elif self.source not in Chunk._fields:
            raise ValueError(f"The source of the step field {self.name}, {self.source}, is no attribute of Chunk.")
        elif self.source in CHANGING_ATTRIBUTES and self.advance != Advance.REFILL:
            raise ValueError(f"The step field {self.name} must be refilled: {self.source} changes at every step.")
        elif self.axis not in (Axis.TOKENS, Axis.SEQUENCES) or self.advance not in (Advance.KEEP, Advance.REFILL):
            raise ValueError(f"The step field {self.name} has a source, so it is per token or sequence, and is copied.")

    @property
    def shape(self) -> tuple[str | int, ...]:
        return self.axis.value

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, np.dtype(self.dtype).name)


FIELDS = (
    StepField("token_ids", Axis.TOKENS, advance=Advance.REFILL, source="token_ids", source_has_tokens=True),
    # Each token's position in its own sequence.
    StepField("positions", Axis.TOKENS, advance=Advance.POSITION),
    # The first row of the token's scaling in the stacked RoPE table.
    StepField("rotary_offsets", Axis.TOKENS, advance=Advance.KEEP, source="rotary_offset"),
    # Slot 0 is the base model's.
    StepField("adapter_slots", Axis.TOKENS, advance=Advance.KEEP, source="adapter_slot"),
    # Where the token's key and value go, as block * BLOCK_SIZE + place. They go nowhere for -1.
    StepField("slot_mapping", Axis.TOKENS, advance=Advance.KV_SLOT, pad=-1, numbered=True),
    # Sequence i owns the tokens [query_starts[i], query_starts[i + 1]).
    StepField("query_starts", Axis.BOUNDS, advance=Advance.KEEP),
    # The tokens that are in the cache already, and those of this step.
    StepField("seq_lens", Axis.SEQUENCES, advance=Advance.LENGTH),
    # Where each sequence's recurrent state is.
    StepField("state_slots", Axis.SEQUENCES, advance=Advance.KEEP, pad=NO_SLOT, source="state_slot"),
    # The entries past a sequence's end, or behind its window, are valid blocks that it never reads.
    StepField("block_tables", Axis.BLOCK_TABLE, advance=Advance.KV_BLOCKS, numbered=True),
    # The tokens whose logits are wanted.
    StepField("logit_rows", Axis.LOGIT_ROWS, advance=Advance.KEEP),
    StepField("counts", Axis.COUNTS, advance=Advance.KEEP),
    # For recurrent layers under speculative decoding.
    StepField("num_replayed", Axis.SEQUENCES, advance=Advance.KEEP, source="num_replayed", optional=True),
    StepField("num_uncommitted", Axis.SEQUENCES, advance=Advance.KEEP, source="num_uncommitted", optional=True),
    # For hook points. Slot 0 steers nothing.
    StepField("steering_slots", Axis.TOKENS, advance=Advance.KEEP, source="steering_slot", optional=True),
    # For images: each token's row of the image tables or 0, how many later tokens it sees, and what M-RoPE adds to it.
    StepField("image_rows", Axis.TOKENS, advance=Advance.KEEP, optional=True),
    StepField("bidirectional_span", Axis.TOKENS, advance=Advance.KEEP, optional=True),
    StepField("rope_shifts", Axis.TOKENS, advance=Advance.KEEP, optional=True, numbered=True),
    # For encoders. The padded batch is for those that cannot run on a flattened one.
    StepField("token_types", Axis.TOKENS, advance=Advance.KEEP, optional=True),
    StepField("padded_ids", Axis.PADDED_BATCH, advance=Advance.KEEP, optional=True),
    StepField("padded_types", Axis.PADDED_BATCH, advance=Advance.KEEP, optional=True),
    StepField("padded_mask", Axis.PADDED_BATCH, advance=Advance.KEEP, optional=True),
)


@functools.cache
def numbered_name(name: str, number: int) -> str:
    """Returns the name of a numbered field for one KV cache group or RoPE axis."""
    return f"{name}_{number}" if number else name


@functools.cache
def field_named(name: str) -> StepField:
    """Returns the declaration of a field, whose name may have a number. Raises KeyError if there is none."""
    numbered = _NUMBERED_NAME.fullmatch(name)
    for field in FIELDS:
        if field.name == name or (field.numbered and numbered and field.name == numbered[1]):
            return field
    raise KeyError(f"The step has no field {name!r}. Declare it in FIELDS, in metadata/fields.py.")
