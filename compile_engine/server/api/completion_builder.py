"""This module shapes outputs as OpenAI's text completions, with echoed prompts and text offsets."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compile_engine.outputs import Completion
from compile_engine.server.api.builders import ChoicesBuilder, finite_logprob
from compile_engine.server.api.json_writer import Json, LazyList
from compile_engine.server.api.protocol import GenerationBody
from compile_engine.server.api.text_offsets import OffsetTracker, decoded_text, prompt_offsets
from compile_engine.text.tokenizer import Tokenizer


class _ScoredToken(NamedTuple):
    """A scored token points to its log-probabilities, which are read only as they are written."""

    token_id: int
    logprobs: Sequence[float | None]
    top_logprobs: Sequence[Mapping[int, float] | None]
    position: int  # in both sequences


@dataclass
class _UnfinishedChoice:
    """A choice with log-probabilities carries this from one of its deltas to the next."""

    tracker: OffsetTracker | None  # None without a tokenizer, when there is no text
    echo_chars: int
    # These tokens' text is held back. A stop string may yet cut it off, and so change their offsets.
    waiting: deque[_ScoredToken] = field(default_factory=deque)


class CompletionResponseBuilder(ChoicesBuilder):
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        model: str,
        body: GenerationBody,
        tokenizer: Tokenizer | None,
        echoed_prompts: Sequence[Any] | None,
        skips_special_tokens: bool,
    ) -> None:
        super().__init__(model, body, tokenizer)
        self._echoed_prompts = echoed_prompts
        self._unfinished: dict[int, _UnfinishedChoice] = {}
        self._shown_special_tokens: Mapping[int, str] = {}
        if tokenizer and not skips_special_tokens:
            self._shown_special_tokens = tokenizer.special_tokens

    def is_slow(self, output: Completion) -> bool:
        has_echo = self._echoed_prompts is not None and output.index not in self._started_choices
        return has_echo or super().is_slow(output)

    def _choice(self, output: Completion, is_first: bool, is_streamed: bool) -> Json:
        echo = None
        if is_first and self._echoed_prompts is not None:
            echo = self._echo(output)
        logprobs = None
        if output.logprobs is not None:
            logprobs = self._logprobs(output, is_first, echo)
        return {
            "index": output.index,
            "text": (echo or "") + output.text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }

    def _prompt(self, output: Completion) -> Any:
        """Returns the choice's prompt as the request gave it."""
        assert self._echoed_prompts is not None
        return self._echoed_prompts[output.index // self._num_choices]

    def _echo(self, output: Completion) -> str:
        prompt = self._prompt(output)
        if isinstance(prompt, str):
            return prompt
        if self._tokenizer is None:
            return ""
        return decoded_text(self._tokenizer, output.prompt_token_ids, self._shown_special_tokens)

    def _echo_offsets(self, output: Completion, echo: str) -> list[int]:
        token_ids = output.prompt_token_ids
        if self._tokenizer is None:
            return [0] * len(token_ids)
        if isinstance(self._prompt(output), str):
            return prompt_offsets(self._tokenizer, echo, token_ids)
        tracker = OffsetTracker(self._tokenizer, (), self._shown_special_tokens)
        return tracker.push(token_ids, echo, is_last=True)

    def _logprobs(self, output: Completion, is_first: bool, echo: str | None) -> Json:
        if is_first:
            self._start_choice(output, echo_chars=len(echo or ""))
        tokens, offsets = self._placed_tokens(output)
        if echo is not None:
            prompt_tokens = _scored_tokens(
                output.prompt_token_ids,
                output.prompt_logprobs,
                output.prompt_top_logprobs,
            )
            tokens = prompt_tokens + tokens
            offsets = self._echo_offsets(output, echo) + offsets
        texts = (self._token_text(token.token_id) for token in tokens)
        return {
            "tokens": LazyList(texts, is_flat=True),
            "token_logprobs": LazyList(map(_logprob_of, tokens), is_flat=True),
            "top_logprobs": LazyList(map(self._top_logprobs_of, tokens), is_flat=True),
            "text_offset": LazyList(offsets, is_flat=True),
        }

    def _start_choice(self, output: Completion, echo_chars: int) -> None:
        tracker = None
        if self._tokenizer:
            context = output.prompt_token_ids
            tracker = OffsetTracker(self._tokenizer, context, self._shown_special_tokens)
        self._unfinished[output.index] = _UnfinishedChoice(tracker, echo_chars)

    def _placed_tokens(self, output: Completion) -> tuple[list[_ScoredToken], list[int]]:
        """Returns the generated tokens whose place in the text is now known, and their offsets."""
        choice = self._unfinished[output.index]
        choice.waiting += _scored_tokens(output.token_ids, output.logprobs, output.top_logprobs)
        is_last = output.finish_reason is not None
        if choice.tracker:
            offsets = choice.tracker.push(output.token_ids, output.text, is_last)
        else:
            offsets = [0] * len(output.token_ids)
        if is_last:
            del self._unfinished[output.index]
        tokens = [choice.waiting.popleft() for _ in offsets]
        return tokens, [choice.echo_chars + offset for offset in offsets]

    def _top_logprobs_of(self, token: _ScoredToken) -> Json | None:
        """Returns the best tokens and the chosen one. Of two with one spelling, the better stays."""
        top = token.top_logprobs[token.position]
        logprob = token.logprobs[token.position]
        if top is None or logprob is None:
            return None
        candidates = {**top, token.token_id: logprob}
        entries: Json = {}
        for token_id, value in candidates.items():
            entries.setdefault(self._token_text(token_id), finite_logprob(value))
        return entries


def _scored_tokens(token_ids: Sequence[int], logprobs: Any, top_logprobs: Any) -> list[_ScoredToken]:
    return [_ScoredToken(token_id, logprobs, top_logprobs, position) for position, token_id in enumerate(token_ids)]


def _logprob_of(token: _ScoredToken) -> float | None:
    logprob = token.logprobs[token.position]
    return None if logprob is None else finite_logprob(logprob)
