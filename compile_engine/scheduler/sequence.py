"""What the scheduler knows of a request."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from compile_engine.metadata.plan import AdapterWeights, RopeSlice, Steering
from compile_engine.sampling_params import SamplingParams
from compile_engine.scheduler.deferred_adapter import DeferredAdapter
from compile_engine.scheduler.images import PromptImages


@dataclass(frozen=True, eq=False)
class ModelVariant:
    """The base model, or one of its fine-tunes."""

    ropes: tuple[RopeSlice, ...]  # by length; the first that is long enough applies
    adapter: AdapterWeights | None = None
    name: str | None = None  # for profiles and reports

    @cached_property
    def adapter_key(self) -> bytes:
        return self.adapter.key if self.adapter else b""

    @property
    def weights(self) -> AdapterWeights | None:
        """What its LoRA slot must hold. Read it only while one of its sequences runs."""
        return self.adapter.weights if isinstance(self.adapter, DeferredAdapter) else self.adapter


@dataclass(eq=False)
class SequenceState:
    """There are no phases: some tokens are known, and some of those are computed. Only the scheduler writes it."""

    token_ids: list[int]  # a prompt's choices share one list, until each has a token of its own
    prompt_len: int
    variant: ModelVariant
    adapter_start: int = field(default=0, kw_only=True)  # the tokens before it are the base model's: activated LoRA
    # For generation.
    params: SamplingParams | None = None
    seed: int = 0
    token_mask: bytes | None = None  # under a grammar; see SampleSpec
    # Under a grammar: the mask after each of the first so many draft tokens, which it allows.
    draft_masks: Callable[[Sequence[int]], Sequence[bytes | None]] | None = None
    num_scored: int = 1  # prompt tokens whose log-probability is settled; the first has none
    shared_len: int = 0  # tokens that other prompts are likely to begin with too, such as a system prompt
    runs_ahead: bool = False  # nobody needs to see a token before the next is sampled
    steering: Steering | None = None
    captures: Sequence[int] = ()  # hook points
    images: PromptImages | None = None
    # For pooling.
    pooling_rows: range = range(0)  # the tokens whose hidden states are still wanted
    no_chunking: bool = False  # an encoder's, whose prefill cannot be chunked
    token_types: Sequence[int] = ()

    @property
    def priority(self) -> int:
        return self.params.priority if self.params else 0

    @property
    def draft_scope(self) -> tuple[str | None, bytes]:
        """Whose earlier outputs it may draft from. Another adapter may have other tokens."""
        return self.params.cache_salt if self.params else None, self.variant.adapter_key

    @property
    def cache_salt(self) -> bytes:
        salt = self.params and self.params.cache_salt
        own = b"salt" + hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""
        return own + (b"steering" + self.steering.key if self.steering else b"")


class SequenceUpdate(NamedTuple):
    """What a step came to, for one sequence."""

    token_ids: Sequence[int] = ()  # the sampled token, and one more for each accepted draft token or further step
    finished: bool = False
    token_mask: bytes | None = None
