"""These records are what the scheduler knows of a request."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple

from compile_engine.metadata.plan import AdapterWeights, RopeSlice, Steering
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.deferred_adapter import DeferredAdapter
from compile_engine.scheduler.images import PromptImages


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """A variant is the base model, or one of its fine-tunes."""

    ropes: tuple[RopeSlice, ...]  # by length; the first that is long enough applies
    adapter: AdapterWeights | None = None
    name: str | None = None  # for profiles and reports
    drafter_lora: AdapterWeights | None = None  # what the adapter's folder carries for the drafter

    @cached_property
    def adapter_key(self) -> bytes:
        return self.adapter.key if self.adapter else b""

    @property
    def weights(self) -> AdapterWeights:
        """Returns what the adapter's LoRA slot must hold. Read it only while one of its sequences runs."""
        assert self.adapter
        return self.adapter.weights if isinstance(self.adapter, DeferredAdapter) else self.adapter


@dataclass(eq=False)
class SequenceState:
    """A sequence has no phases: some tokens are known, and some of those are computed. Only the scheduler writes it."""

    token_ids: list[int]  # a prompt's choices share one list, until each has a token of its own
    prompt_len: int
    variant: ModelVariant
    # For generation.
    params: SamplingParams | None = None
    seed: int = 0
    _: KW_ONLY
    num_scored: int = 1  # prompt tokens whose log-probability is settled; the first has none
    shared_len: int = 0  # tokens that other prompts are likely to begin with too, such as a system prompt
    adapter_start: int = 0  # under activated LoRA, the tokens before it are the base model's
    images: PromptImages | None = None
    # Under a grammar: the next token's mask, and the mask after each of the first so many drafts that it allows.
    token_mask: bytes | None = None
    draft_masks: Callable[[Sequence[int]], Sequence[bytes | None]] | None = None
    # For hook points.
    steering: Steering | None = None
    captures: Sequence[int] = ()
    # For pooling.
    pooling_rows: range = range(0)  # the tokens whose hidden states are still wanted
    no_chunking: bool = False  # an encoder's prefill cannot be chunked
    token_types: Sequence[int] = ()


class SequenceUpdate(NamedTuple):
    """An update is what a step came to, for one sequence."""

    token_ids: Sequence[int] = ()  # the sampled token, and one more for each accepted draft token
    finished: bool = False
    token_mask: bytes | None = None
