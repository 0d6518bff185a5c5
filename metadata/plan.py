"""A plan is what the scheduler asks of one step. It is complete in itself, so the runner keeps no request's state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from compile_engine.sampling_params import SamplingParams

BLOCK_SIZE = 16  # tokens in a KV block
NO_BLOCK = -1  # stands for a block that lies behind a window
NO_SLOT = -1  # the state slot of a dummy chunk, which starts from zero and is written nowhere
WHOLE = -1  # as the chunk size of a mask: the whole sequence, later tokens included

TopLogprobs = dict[int, float]  # token id to log-probability, best first


class MaskSpec(NamedTuple):
    """A mask says which keys a query sees. See ops/attention.py."""

    window: int = 0
    chunk: int = 0

    @property
    def bidirectional(self) -> bool:
        return self.chunk == WHOLE

    @property
    def reach(self) -> int:
        """Returns the most keys that a query looks back over, or 0 if it sees all."""
        return self.window or max(self.chunk, 0)

    def first(self, position: int) -> int:
        """Returns the position of the first key that the query at `position` sees."""
        window_start = position - self.window + 1 if self.window else 0
        chunk_start = position - position % self.chunk if self.chunk > 0 else 0
        return max(window_start, chunk_start, 0)


class RopeSlice(NamedTuple):
    """A slice is one scaling's rows of the stacked RoPE table. It serves sequences of up to `length` tokens."""

    key: bytes  # equal for equal rows
    offset: int
    length: int
    label: str = ""


class MaskedBlock(NamedTuple):
    """A block head reads a sequence's last token, and then mask tokens up to this size."""

    size: int
    mask_token_id: int
    first_draft_row: int  # of the block. It predicts the token after the sequence's last


class AdapterWeights(Protocol):
    """This is all that the scheduler and the executors know of an adapter, which they only hand on."""

    @property
    def key(self) -> bytes:
        """Returns a key that is equal for equal weights."""

    @property
    def rank(self) -> int: ...

    @property
    def vocab_size(self) -> int:
        """Returns the size of the adapter's vocabulary, or 0 if it has the model's."""

    @property
    def nbytes(self) -> int: ...


class Steering(NamedTuple):
    key: bytes  # equal for equal vectors
    vectors: Mapping[int, Any]  # float32 arrays, by the hook point's number


class ImageTokens(NamedTuple):
    """These numpy arrays say what images do to the first tokens of a chunk."""

    places: Any  # of the placeholder tokens in the chunk
    features: Sequence[Any]  # for those tokens in turn, in float32 pieces of [tables, tokens, width]
    rope_shifts: Any  # [axes, tokens], under M-RoPE: what each axis adds to the position
    bidirectional_span: Any  # [tokens]; see ops/attention.py


class SampleSpec(NamedTuple):
    """This says how to sample the token that follows a chunk."""

    params: SamplingParams
    seed: int
    token_ids: Sequence[int]  # the whole sequence so far if `params.needs_history`, and else anything as long
    prompt_len: int
    token_mask: bytes | None = None  # under a grammar: a bit for each token, lowest first


# Stands for a spec that must wait for the results of the step before. See `ModelRunner.sample`.
SAMPLED_LATER = SampleSpec(SamplingParams(temperature=0), seed=0, token_ids=(), prompt_len=0)


class PromptLogprobsSpec(NamedTuple):
    """This says which known tokens to score. The chunk's row `first_row` predicts `token_ids[0]`."""

    first_row: int
    token_ids: Sequence[int]
    num_top: int


class Chunk(NamedTuple):
    """A chunk is the tokens of one sequence that a step computes, after `context_len` tokens that are in the cache."""

    token_ids: Sequence[int]  # ~n stands for the n-th token that the step before samples, which is still on the device
    context_len: int
    block_ids: Sequence[Sequence[int]]  # for each KV cache group. A dummy chunk has none
    rotary_offset: int = 0
    adapter_slot: int = 0
    state_slot: int = NO_SLOT  # of the recurrent layers. Its content counts only if `context_len` is not 0
    sample: SampleSpec | None = None
    prompt_logprobs: PromptLogprobsSpec | None = None
    pooling_rows: range = range(0)  # the rows whose hidden states are wanted
    token_types: Sequence[int] = ()  # zeros if there are none
    drafts: Sequence[SampleSpec] = ()  # one for each draft token. These end the chunk, and `sample` comes before them
    steering_slot: int = 0
    captures: Sequence[int] = ()  # the hook points whose rows are wanted
    rope_shift: int = 0  # under M-RoPE, that of the tokens after the last image
    images: ImageTokens | None = None
    # For the tapes of recurrent layers. See ops/recurrent.py.
    num_replayed: int = 0  # of the context's last tokens, which the state lacks
    num_uncommitted: int = 0  # of the chunk's last tokens, which may be wrong
    allocation_id: int = 0  # the same from step to step for as long as a sequence keeps its blocks, and 0 for a dummy


@dataclass(frozen=True)
class StepPlan:
    """Chunks of one token come first. They are the step's decodes, whatever their history. The rest are prefills."""

    chunks: tuple[Chunk, ...]
    adapters: Mapping[int, AdapterWeights] = field(default_factory=dict)  # what the chunks' slots must hold
    state_copies: Sequence[tuple[int, int]] = ()  # from slot, to slot: made in this order, before the step
    steering: Sequence[tuple[int, Steering]] = ()  # the slots to fill before the step
    # Under data-parallel attention, the chunks are those of each rank's plan in turn. Each of those plans lists every
    # rank's token count in every micro-batch, where 0 is a dummy. Without the list, all ranks have this same plan.
    by_rank: Sequence["StepPlan"] = ()
    rank_tokens: Sequence[Sequence[int]] = ()

    @cached_property
    def columns(self) -> Any:
        """Returns a Chunk in which each attribute is the tuple of all chunks' values.

        Code that reads the plan by columns runs no Python for each decode of a large batch.
        """
        if not self.chunks:
            return Chunk._make([()] * len(Chunk._fields))
        return Chunk._make(zip(*self.chunks, strict=True))

    @cached_property
    def adapter_rank(self) -> int:
        """Returns the largest rank in the step, which is 0 only if the step has no adapters."""
        return max((max(adapter.rank, 1) for adapter in self.adapters.values()), default=0)

    @property
    def has_other_vocabulary(self) -> bool:
        return any(adapter.vocab_size for adapter in self.adapters.values())

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.columns.token_ids))


class TokenLogprob(NamedTuple):
    logprob: float
    top: TopLogprobs


class ChunkResult(NamedTuple):
    # The sampled token, and one more for each accepted draft. A token of -1 means that the logits were not finite.
    sampled: Sequence[tuple[int, TokenLogprob | None]] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()
    hidden: Any = None  # of `pooling_rows`: a float32 tensor on the host, with a cross-encoder's scores as its one row
    activations: Sequence[Any] = ()  # for each of `captures`, a float32 array with a row for each of the chunk's tokens
