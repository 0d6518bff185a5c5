"""This module has the records that an `Engine` returns."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_MAX_TABLE_ROWS = 50


@dataclass(frozen=True)
class ToolCall:
    """A tool call is the model's request to run one of the functions that the chat offered.

    In a stream, only a call's first delta has its id and name, and the deltas' arguments join to
    the whole.

    Attributes:
        id: The id by which a tool's message answers this call.
        name: The function's name.
        arguments: The text of a JSON object.
        index: The call's position among the completion's calls.
    """

    id: str
    name: str
    arguments: str
    index: int


@dataclass(frozen=True, repr=False)
class Completion:
    """A completion is one continuation of one prompt.

    Log-probabilities are the model's raw values, before temperature, penalties and biases. They are
    None unless the call asked for them, with `logprobs` or `prompt_logprobs`.

    Attributes:
        text: The generated text, without the reasoning, the tool calls, and the end token or stop
            string.
        token_ids: All generated tokens, with the end token or stop string that `text` leaves out.
        prompt_token_ids: The prompt's tokens, after any chat template.
        finish_reason: "stop", "length" or "tool_calls".
        logprobs: The log-probability of each of `token_ids`.
        top_logprobs: For each of `token_ids`, a dict from the likeliest token ids to their values,
            best first.
        prompt_logprobs: The log-probability of each of `prompt_token_ids`. The first is None.
        prompt_top_logprobs: The likeliest tokens at each position of the prompt. The first is None.
        num_cached_tokens: How many of the prompt's tokens came from the prefix cache.
        index: The completion's position in the call's flat list of results.
        reasoning: The text that a reasoning model wrote before its answer.
        tool_calls: The calls that the model made.
        num_reasoning_tokens: How many of `token_ids` lie between the reasoning's marks.
        stop_reason: The stop string that ended the completion, if one did.
        activations: For each module path in `capture`, a float32 tensor with a row for each
            computed token.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: str | None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    num_cached_tokens: int = 0
    index: int = 0
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    stop_reason: str | None = None
    activations: dict[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        """Describes the completion without its long lists."""
        if self.tool_calls:
            content = f"text={self.text!r}, tool_calls={self.tool_calls}"
        elif self.text:
            content = f"text={self.text!r}"
        else:
            content = f"token_ids={self.token_ids}"
        lengths = f"{len(self.prompt_token_ids)} + {len(self.token_ids)} tokens"
        return f"{type(self).__name__}({content}, finish_reason={self.finish_reason!r}, {lengths})"

    def _repr_html_(self) -> str:
        return _table([self])


@dataclass(frozen=True, repr=False)
class CompletionDelta(Completion):
    """A delta holds what is new in a streamed completion, in the fields of a `Completion`.

    Only the first delta has the prompt's log-probabilities. Only the last has a `finish_reason` and
    `activations`.
    """


class Completions(list[Completion]):
    """This is a plain list of completions, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return _table(self)


@dataclass(frozen=True)
class Score:
    """A score says how likely the model finds a continuation after its context.

    Attributes:
        logprob: The continuation's log-probability, which is the sum of `logprobs`.
        logprobs: The log-probability of each of `token_ids`.
        token_ids: The continuation's tokens.
    """

    logprob: float
    logprobs: list[float]
    token_ids: list[int]


@dataclass(frozen=True)
class Classification:
    """A classification is what a classifier or a reward model says about one text.

    Attributes:
        label: The likeliest label.
        probs: The softmax of `logits`, or their sigmoids if there is only one label or a text may
            have several.
        logits: The raw output for each label. A reward model's score is its only logit.
    """

    label: str
    probs: list[float]
    logits: list[float]


@dataclass(frozen=True)
class AdapterInfo:
    """This record describes a loaded adapter.

    Attributes:
        source: The adapter's folder, file or Hub id, or None if it came from memory.
        rank: The largest rank of its matrices.
        max_model_len: The most tokens that a prompt and its output may have with this adapter.
        rope_parameters: The adapter's own RoPE scaling, or None if it has the model's.
    """

    source: str | None
    rank: int
    max_model_len: int
    rope_parameters: dict[str, Any] | None


@dataclass(frozen=True)
class Stats:
    """This record holds an engine's counters and its load, between two steps.

    Attributes:
        traces: How often the model was traced, which is 0 after a start from the cache.
        compiles: How many subgraphs have been compiled.
        preemptions: How often a running sequence had to give up its KV blocks, and be computed
            again.
        prefix_hit_tokens: How many prompt tokens came from the prefix cache.
        draft_tokens: How many draft tokens were verified, under speculative decoding.
        accepted_draft_tokens: How many of those were right.
        kv_tokens_in_use: The KV cache that live requests hold, in tokens of whole blocks.
        running: The number of sequences that are being computed.
        waiting: The number of sequences in the queue.
    """

    traces: int
    compiles: int
    preemptions: int
    prefix_hit_tokens: int
    kv_tokens_in_use: int
    running: int
    waiting: int
    draft_tokens: int
    accepted_draft_tokens: int


def _table(completions: Sequence[Completion]) -> str:
    head = '<tr><th></th><th style="text-align:left">Text</th><th>Prompt tokens</th><th>Tokens</th><th>Finish</th></tr>'
    rows = "".join(map(_table_row, completions[:_MAX_TABLE_ROWS]))
    # Without the classes, a notebook would typeset whatever stands between two dollar signs.
    table = f'<table class="tex2jax_ignore mathjax_ignore">{head}{rows}</table>'
    if len(completions) > _MAX_TABLE_ROWS:
        table += f"<p>and {len(completions) - _MAX_TABLE_ROWS} more</p>"
    return table


def _table_row(completion: Completion) -> str:
    text = html.escape(completion.text or str(completion.tool_calls or completion.token_ids))
    return (
        f"<tr><td>{completion.index}</td>"
        f'<td style="text-align:left;white-space:pre-wrap">{text}</td>'
        f"<td>{len(completion.prompt_token_ids)}</td>"
        f"<td>{len(completion.token_ids)}</td>"
        f"<td>{completion.finish_reason or ''}</td></tr>"
    )
