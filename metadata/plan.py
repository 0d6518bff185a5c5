"""What the scheduler asks of one step. Plain data, complete in itself: the runner needs no state about requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from compile_engine.sampling_params import SamplingParams

BLOCK_SIZE = 16  # tokens in a KV block
NO_BLOCK = -1  # in the place of one that lies behind a window
NO_SLOT = -1  # the state slot of a dummy chunk, which starts from zero and is written nowhere
WHOLE = -1  # as a chunk size: the whole sequence, later tokens included

TopLogprobs = dict[int, float]  # token id to log-probability, best first


class MaskSpec(NamedTuple):
    """Which keys a query sees. See ops/attention.py."""

    window: int = 0
    chunk: int = 0

    @property
    def bidirectional(self) -> bool:
        return self.chunk == WHOLE

    @property
    def reach(self) -> int:
        """The most keys that it looks back over, or 0 for all."""
        return self.window or max(self.chunk, 0)

    def first(self, position: int) -> int:
        window_start = position - self.window + 1 if self.window else 0
        chunk_start = position - position % self.chunk if self.chunk > 0 else 0
        return max(window_start, chunk_start, 0)


class RopeSlice(NamedTuple):
    """A scaling's rows of the stacked RoPE table, good for sequences of up to `length` tokens."""

    key: bytes  # equal for equal rows
    offset: int
    length: int
    label: str = ""


class AdapterWeights(Protocol):
    """An adapter, to those who only hand it on."""

    @property
    def key(self) -> bytes:
        """Equal for equal weights."""

    @property
    def rank(self) -> int: ...

    @property
    def vocab_size(self) -> int:
        """0 if it is the model's."""

    @property
    def nbytes(self) -> int: ...


class Steering(NamedTuple):
    key: bytes  # equal for equal vectors
    vectors: Mapping[int, Any]  # float32 arrays, by the hook point's number


class ImageTokens(NamedTuple):
    """What images do to the first tokens of a chunk. All are numpy arrays."""

    places: Any  # of the placeholder tokens in the chunk
    features: Sequence[Any]  # for those in turn, in pieces of [tables, tokens, width] and float32
    rope_shifts: Any  # [axes, tokens], under M-RoPE: what each axis adds to the position
    bidirectional_span: Any  # [tokens]; see ops/attention.py


class SampleSpec(NamedTuple):
    """Sample the token that follows a chunk."""

    params: SamplingParams
    seed: int
    token_ids: Sequence[int]  # the whole sequence so far if `params.needs_history`, and else anything as long
    prompt_len: int
    token_mask: bytes | None = None  # under a grammar: a bit for each token, lowest first


# In the place of a spec that must wait for the results of the step before. See `ModelRunner.sample`.
SAMPLED_LATER = SampleSpec(SamplingParams(temperature=0), 0, (), 0)


class PromptLogprobsSpec(NamedTuple):
    """Report the log-probabilities of known tokens. The chunk's row `first_row` predicts `token_ids[0]`."""

    first_row: int
    token_ids: Sequence[int]
    num_top: int


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes, after `context_len` tokens that are already in the cache."""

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
    # Speculative decoding: one for each of the last tokens, which are drafts. `sample` comes before them.
    drafts: Sequence[SampleSpec] = ()
    steering_slot: int = 0
    captures: Sequence[int] = ()  # the hook points whose rows are wanted
    rope_shift: int = 0  # under M-RoPE, that of the tokens after the last image
    images: ImageTokens | None = None


@dataclass(frozen=True)
class StepPlan:
    """Chunks of one token come first. They are the step's decodes, whatever their history; the rest are prefills."""

    chunks: tuple[Chunk, ...]
    adapters: Mapping[int, AdapterWeights] = field(default_factory=dict)  # what the chunks' slots must hold
    table_width: int = 0  # the least that the block tables are padded to
    min_sequences: int = 0  # the same for the record's sequences, with empty ones
    state_copies: Sequence[tuple[int, int]] = ()  # from slot, to slot: made in this order, before the step
    steering: Sequence[tuple[int, Steering]] = ()  # the slots to fill before the step
    steps: int = 1  # the runner may decode up to so many tokens for each chunk, whose blocks have room for them
    # Under data-parallel attention, the chunks are those of each rank's plan in turn. Each of those plans lists every
    # rank's token count in every micro-batch, where 0 is a dummy. Without the list, all ranks have this same plan.
    by_rank: Sequence["StepPlan"] = ()
    rank_tokens: Sequence[Sequence[int]] = ()

    @cached_property
    def columns(self) -> Any:
        """A Chunk in which each field is a tuple of all chunks' values."""
        return Chunk._make(zip(*self.chunks, strict=True) if self.chunks else [()] * len(Chunk._fields))

    @cached_property
    def adapter_rank(self) -> int:
        """The largest in the step, and 0 only if the step has no adapters."""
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
    # The sampled token, and one more for each accepted draft or further step. -1 means that logits were not finite.
    sampled: Sequence[tuple[int, TokenLogprob | None]] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()
    hidden: Any = None  # of `pooling_rows`: a float32 tensor on the host, with a cross-encoder's scores as its one row
    activations: Sequence[Any] = ()  # for each of `captures`, a float32 array with a row for each of the chunk's tokens
