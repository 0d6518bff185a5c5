"""This module shapes outputs as OpenAI's chat completions, and has what all builders share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from compile_engine.outputs import Completion, ToolCall
from compile_engine.server.api.json_writer import Json, LazyList
from compile_engine.server.api.protocol import GenerationBody, StreamOptions
from compile_engine.text.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is the value that OpenAI uses
_MAX_QUICK_LOGPROBS = 16  # the event loop may spell out this many tokens' log-probabilities at once


@dataclass
class TokenCounts:
    prompt: int = 0
    cached: int = 0  # of the prompt's
    completion: int = 0
    reasoning: int = 0  # of the completion's


class ResponseBuilder(ABC):
    """Builds the response to one generation request, from finished completions or their deltas.

    Deltas must come in order. `json_pieces` writes the results: a response may hold lazy lists, and
    so may the events of a delta with log-probabilities.
    """

    HAS_NAMED_EVENTS: ClassVar[bool] = False  # its events have a `type`, and no [DONE] follows them

    def __init__(self, num_choices: int = 1) -> None:
        self._num_choices = num_choices
        self._started_choices: set[int] = set()
        self._tokens = TokenCounts()

    @abstractmethod
    def response(self, outputs: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def events(self, delta: Completion) -> Iterator[Json]: ...

    def is_slow(self, output: Completion) -> bool:
        """Says whether shaping this output next would hold up the event loop."""
        return len(output.logprobs or ()) > _MAX_QUICK_LOGPROBS

    def first_events(self) -> Iterator[Json]:
        yield from ()

    def last_events(self) -> Iterator[Json]:
        yield from ()

    def error_event(self, error: Json, status: int) -> Json:
        """Returns the event that ends a stream with this error, which is in OpenAI's shape."""
        return error

    def _add_to_usage(self, output: Completion) -> bool:
        """Counts the output's tokens, and says whether it is the first output of its choice."""
        is_first = output.index not in self._started_choices
        self._started_choices.add(output.index)
        self._tokens.completion += len(output.token_ids)
        self._tokens.reasoning += output.num_reasoning_tokens
        if is_first and output.index % self._num_choices == 0:  # a prompt counts only once
            self._tokens.prompt += len(output.prompt_token_ids)
            self._tokens.cached += output.num_cached_tokens
        return is_first


class ChoicesBuilder(ResponseBuilder):
    """Builds a response that has a list of `choices`, as completions and chat completions do."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, model: str, body: GenerationBody, tokenizer: Tokenizer | None) -> None:
        super().__init__(body.num_choices)
        self._header: Json = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer = tokenizer
        self._stream_options = body.stream_options or StreamOptions()
        self._token_bytes = cache(tokenizer.token_bytes) if tokenizer else _token_id_as_bytes

    def response(self, outputs: Sequence[Completion]) -> Json:
        for output in outputs:
            self._add_to_usage(output)
        choices = (self._choice(output, is_first=True, is_streamed=False) for output in outputs)
        return {
            **self._header,
            "object": self.OBJECT,
            "choices": LazyList(choices),
            "usage": self._usage(),
        }

    def events(self, delta: Completion) -> Iterator[Json]:
        is_first = self._add_to_usage(delta)
        has_content = delta.text or delta.reasoning or delta.tool_calls or delta.logprobs
        if not (is_first or has_content or delta.finish_reason):
            return
        choices = [self._choice(delta, is_first, is_streamed=True)]
        chunk = {**self._header, "object": self.CHUNK_OBJECT, "choices": choices}
        if delta.logprobs is not None:
            chunk["choices"] = LazyList(choices)  # a plain list cannot hold the choice's lazy lists
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        yield chunk

    def last_events(self) -> Iterator[Json]:
        if self._stream_options.include_usage:
            yield {**self._header, "object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _choice(self, output: Completion, is_first: bool, is_streamed: bool) -> Json: ...

    def _usage(self) -> Json:
        tokens = self._tokens
        return {
            "prompt_tokens": tokens.prompt,
            "completion_tokens": tokens.completion,
            "total_tokens": tokens.prompt + tokens.completion,
            "prompt_tokens_details": {"cached_tokens": tokens.cached},
            "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
        }

    def _token_text(self, token_id: int) -> str:
        """Spells a token as OpenAI does, so that parts of characters stay distinct."""
        token_bytes = self._token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


class ChatResponseBuilder(ChoicesBuilder):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _choice(self, output: Completion, is_first: bool, is_streamed: bool) -> Json:
        message: Json = {}
        if is_first:
            message["role"] = "assistant"
            message["refusal"] = None
            message["content"] = None if output.tool_calls else ""
        if output.text:
            message["content"] = output.text
        if output.reasoning:  # clients know it by either name
            message["reasoning"] = output.reasoning
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [_tool_call(call, is_streamed) for call in output.tool_calls]
        message_key = "delta" if is_streamed else "message"
        return {
            "index": output.index,
            message_key: message,
            "logprobs": self._logprobs(output),
            "finish_reason": output.finish_reason,
        }

    def _logprobs(self, output: Completion) -> Json | None:
        if output.logprobs is None or output.top_logprobs is None:
            return None
        tokens = zip(output.token_ids, output.logprobs, output.top_logprobs, strict=True)
        content = (self._chosen_entry(token_id, logprob, top) for token_id, logprob, top in tokens)
        return {"content": LazyList(content, is_flat=True), "refusal": None}

    def _chosen_entry(self, token_id: int, logprob: float, top: Mapping[int, float]) -> Json:
        entry = self._entry(token_id, logprob)
        entry["top_logprobs"] = [self._entry(top_id, value) for top_id, value in top.items()]
        return entry

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._token_text(token_id),
            "logprob": finite_logprob(logprob),
            "bytes": list(self._token_bytes(token_id)),
        }


def _tool_call(call: ToolCall, is_streamed: bool) -> Json:
    """Shapes a call or one of its deltas. Only the first delta has the id and the name."""
    entry: Json = {}
    if is_streamed:
        entry["index"] = call.index
    if call.id:
        entry["id"] = call.id
        entry["type"] = "function"
    function = {}
    if call.name:
        function["name"] = call.name
    function["arguments"] = call.arguments
    entry["function"] = function
    return entry


def _token_id_as_bytes(token_id: int) -> bytes:
    return b"token_id:%d" % token_id


def finite_logprob(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
