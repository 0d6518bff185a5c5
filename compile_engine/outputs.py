"""What users get back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Completion:
    """One answer. Log-probabilities are the model's raw values, and None unless they were asked for."""

    text: str
    token_ids: list[int]  # with the end token or stop string that `text` leaves out
    prompt_token_ids: list[int]
    finish_reason: str | None  # "stop" or "length"
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # token id to value, best first
    prompt_logprobs: list[float | None] | None = None  # the first is None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    index: int = 0  # the place in the call's flat list of results


@dataclass(frozen=True)
class Piece(Completion):
    """What is new in one answer since its last piece.

    The first piece has the prompt's log-probabilities, and only the last has a `finish_reason`.
    """


@dataclass(frozen=True)
class AdapterInfo:
    source: str | None  # None for one that came from memory
    rank: int  # the largest
    max_model_len: int
    rope_parameters: dict[str, Any] | None  # None if it has the model's


@dataclass(frozen=True)
class Stats:
    traces: int  # 0 after a start from the cache
    compiles: int
    preemptions: int
    prefix_hit_tokens: int
    kv_tokens_in_use: int  # held by live requests, in whole blocks
    running: int
    waiting: int
