"""What users get back."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_MOST_ROWS = 50


@dataclass(frozen=True)
class ToolCall:
    """In a stream, only a call's first delta has its id and name, and the deltas' arguments join to the whole."""

    id: str
    name: str
    arguments: str  # a JSON object
    index: int


@dataclass(frozen=True, repr=False)
class Completion:
    """One completion. Log-probabilities are the model's raw values, and None unless they were asked for."""

    text: str
    token_ids: list[int]  # with the end token or stop string that `text` leaves out
    prompt_token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # token id to value, best first
    prompt_logprobs: list[float | None] | None = None  # the first is None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    index: int = 0  # the position in the call's flat list of results
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0  # those of `token_ids` between the reasoning's marks
    stop_reason: str | None = None  # the stop string that ended it
    activations: dict[str, Any] = field(default_factory=dict, compare=False)  # float32 tensors, by the module's path

    def __repr__(self) -> str:
        """Without the long lists."""
        content = f"text={self.text!r}" if self.text else f"token_ids={self.token_ids}"
        content = f"text={self.text!r}, tool_calls={self.tool_calls}" if self.tool_calls else content
        counts = f"{len(self.prompt_token_ids)} + {len(self.token_ids)} tokens"
        return f"{type(self).__name__}({content}, finish_reason={self.finish_reason!r}, {counts})"

    def _repr_html_(self) -> str:
        return _table([self])


class Completions(list[Completion]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return _table(self)


def _table(completions: Sequence[Completion]) -> str:
    rows = ""
    for output in completions[:_MOST_ROWS]:
        text = html.escape(output.text or str(output.tool_calls or output.token_ids))
        facts = (len(output.prompt_token_ids), len(output.token_ids), output.finish_reason or "")
        cells = "".join(f"<td>{fact}</td>" for fact in facts)
        rows += f'<tr><td>{output.index}</td><td style="text-align:left;white-space:pre-wrap">{text}</td>{cells}</tr>'
    head = '<tr><th></th><th style="text-align:left">Text</th><th>Prompt tokens</th><th>Tokens</th><th>Finish</th></tr>'
    rest = f"<p>and {len(completions) - _MOST_ROWS} more</p>" if len(completions) > _MOST_ROWS else ""
    # Without the classes, a notebook would typeset whatever stands between two dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{head}{rows}</table>{rest}'


@dataclass(frozen=True, repr=False)
class CompletionDelta(Completion):
    """What is new in a completion. The first has the prompt's log-probabilities; only the last, a `finish_reason`."""


@dataclass(frozen=True)
class Score:
    """Of a continuation, after its context."""

    logprob: float  # the sum
    logprobs: list[float]
    token_ids: list[int]


@dataclass(frozen=True)
class Classification:
    label: str  # the likeliest
    probs: list[float]  # a softmax, or each one's sigmoid if there is one label or a text may have several
    logits: list[float]  # a reward model's score is the only one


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
