"""Outputs in the shapes of OpenAI's completions, chat completions and embeddings, and of reranking."""

import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from compile_engine.engine.client import PoolingOutput
from compile_engine.outputs import Completion, ToolCall
from compile_engine.server.api import protocol
from compile_engine.server.api.json_writer import LazyList
from compile_engine.server.api.protocol import InferenceBody
from compile_engine.server.api.text_offsets import OffsetTracker, decoded_text, prompt_offsets
from compile_engine.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is the value that OpenAI uses
_QUICK_TOKENS = 16  # whose log-probabilities the event loop may spell out at once


class ResponseBuilder(ABC):
    """The response to one generation request. It takes whole completions, or their deltas in order.

    What it returns may hold lazy lists, and is for `json_pieces` to write.
    """

    NAMES_EVENTS: ClassVar[bool] = False  # its events have a `type`, and no [DONE] follows them

    def __init__(self, n: int = 1) -> None:
        self._n = n
        self._started: set[int] = set()
        self._tokens: Counter[str] = Counter()

    @abstractmethod
    def whole(self, outputs: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def events(self, delta: Completion) -> Iterator[Json]: ...

    def is_slow(self, output: Completion) -> bool:
        """Says whether shaping this output, which is yet to come, would hold up the event loop."""
        return len(output.logprobs or ()) > _QUICK_TOKENS

    def first_events(self) -> Iterator[Json]:
        yield from ()

    def last_events(self) -> Iterator[Json]:
        yield from ()

    def error_event(self, error: Json, status: int) -> Json:
        """Of an error in OpenAI's shape."""
        return error

    def _count(self, output: Completion) -> bool:
        """Adds the output to the usage, and says if it is the first of its choice. A prompt counts once."""
        first = output.index not in self._started
        self._started.add(output.index)
        self._tokens["completion"] += len(output.token_ids)
        self._tokens["reasoning"] += output.num_reasoning_tokens
        if first and output.index % self._n == 0:
            self._tokens.update(prompt=len(output.prompt_token_ids), cached=output.num_cached_tokens)
        return first


class _ChoicesBuilder(ResponseBuilder):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, model: str, body: protocol.GenerationBody, tokenizer: Tokenizer | None) -> None:
        super().__init__(body.num_choices)
        self._header: Json = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._tokenizer = tokenizer
        self._options = body.stream_options or protocol.StreamOptions()
        self._bytes = cache(tokenizer.token_bytes) if tokenizer else _numbered

    def whole(self, outputs: Sequence[Completion]) -> Json:
        for output in outputs:
            self._count(output)
        choices = LazyList(self._choice(output, first=True, streaming=False) for output in outputs)
        return self._header | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def events(self, delta: Completion) -> Iterator[Json]:
        first = self._count(delta)
        if first or delta.text or delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason:
            choices = [self._choice(delta, first, streaming=True)]
            chunk = self._header | {"object": self.CHUNK_OBJECT}
            chunk["choices"] = choices if delta.logprobs is None else LazyList(choices)
            if self._options.include_usage:
                chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
            yield chunk

    def last_events(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._header | {"object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _choice(self, output: Completion, first: bool, streaming: bool) -> Json: ...

    def _usage(self) -> Json:
        prompt = self._tokens["prompt"]
        completion = self._tokens["completion"]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._tokens["cached"]},
            "completion_tokens_details": {"reasoning_tokens": self._tokens["reasoning"]},
        }

    def _token(self, token_id: int) -> str:
        """As OpenAI spells it, so that parts of characters stay distinct."""
        raw = self._bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatResponseBuilder(_ChoicesBuilder):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _choice(self, output: Completion, first: bool, streaming: bool) -> Json:
        message: Json = {"role": "assistant", "refusal": None} if first else {}
        if output.text or first:
            message["content"] = output.text or (None if output.tool_calls else "")
        if output.reasoning:  # clients know it by either name
            message |= dict.fromkeys(("reasoning", "reasoning_content"), output.reasoning)
        if output.tool_calls:
            message["tool_calls"] = [_tool_call(call, streaming) for call in output.tool_calls]
        logprobs = None
        if output.logprobs is not None and output.top_logprobs is not None:
            content = (
                self._entry(token_id, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top.items()]}
                for token_id, logprob, top in zip(output.token_ids, output.logprobs, output.top_logprobs, strict=True)
            )
            logprobs = {"content": LazyList(content, is_flat=True), "refusal": None}
        key = "delta" if streaming else "message"
        return {"index": output.index, key: message, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._token(token_id), "logprob": _finite(logprob), "bytes": list(self._bytes(token_id))}


class _ScoredToken(NamedTuple):
    """A token, and where its log-probabilities are. They are read only as they are written."""

    token_id: int
    logprobs: Sequence[float | None]
    tops: Sequence[Mapping[int, float] | None]
    position: int


def _scored(token_ids: Sequence[int], logprobs: Any, tops: Any) -> list[_ScoredToken]:
    return [_ScoredToken(token_id, logprobs, tops, position) for position, token_id in enumerate(token_ids)]


@dataclass
class _UnfinishedChoice:
    """What a choice with log-probabilities carries from one of its deltas to the next."""

    tracker: OffsetTracker | None  # None without a tokenizer, when there is no text
    echo_chars: int
    # The tokens whose text is held back. A stop string may yet cut it off, and so change their offsets.
    waiting: deque[_ScoredToken] = field(default_factory=deque)


class CompletionResponseBuilder(_ChoicesBuilder):
    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(
        self,
        model: str,
        body: protocol.GenerationBody,
        tokenizer: Tokenizer | None,
        echoed: Sequence[Any] | None,
        skips_special_tokens: bool,
    ) -> None:
        super().__init__(model, body, tokenizer)
        self._echoed = echoed
        self._unfinished: dict[int, _UnfinishedChoice] = {}
        self._shown: Mapping[int, str] = {}
        if tokenizer and not skips_special_tokens:
            self._shown = tokenizer.special_tokens

    def is_slow(self, output: Completion) -> bool:
        echoes = self._echoed is not None and output.index not in self._started
        return echoes or super().is_slow(output)

    def _choice(self, output: Completion, first: bool, streaming: bool) -> Json:
        echo = self._echo(output) if first and self._echoed is not None else None
        text = (echo or "") + output.text
        logprobs = None if output.logprobs is None else self._logprobs(output, first, echo)
        return {"index": output.index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _prompt(self, output: Completion) -> Any:
        """Returns the choice's prompt as the request gave it."""
        assert self._echoed is not None
        return self._echoed[output.index // self._n]

    def _echo(self, output: Completion) -> str:
        prompt = self._prompt(output)
        if isinstance(prompt, str):
            return prompt
        return decoded_text(self._tokenizer, output.prompt_token_ids, self._shown) if self._tokenizer else ""

    def _echo_offsets(self, output: Completion, echo: str) -> list[int]:
        token_ids = output.prompt_token_ids
        if self._tokenizer is None:
            return [0] * len(token_ids)
        if isinstance(self._prompt(output), str):
            return prompt_offsets(self._tokenizer, echo, token_ids)
        return OffsetTracker(self._tokenizer, (), self._shown).push(token_ids, echo, is_last=True)

    def _logprobs(self, output: Completion, first: bool, echo: str | None) -> Json:
        if first:
            tracker = None
            if self._tokenizer:
                tracker = OffsetTracker(self._tokenizer, output.prompt_token_ids, self._shown)
            self._unfinished[output.index] = _UnfinishedChoice(tracker, len(echo or ""))
        tokens, offsets = self._placed_tokens(output)
        if echo is not None:
            tokens = _scored(output.prompt_token_ids, output.prompt_logprobs, output.prompt_top_logprobs) + tokens
            offsets = self._echo_offsets(output, echo) + offsets
        return {
            "tokens": LazyList((self._token(token.token_id) for token in tokens), is_flat=True),
            "token_logprobs": LazyList(map(_logprob, tokens), is_flat=True),
            "top_logprobs": LazyList(map(self._top, tokens), is_flat=True),
            "text_offset": LazyList(offsets, is_flat=True),
        }

    def _placed_tokens(self, output: Completion) -> tuple[list[_ScoredToken], list[int]]:
        """Returns the generated tokens whose place in the text is now known, and their offsets."""
        choice = self._unfinished[output.index]
        choice.waiting += _scored(output.token_ids, output.logprobs, output.top_logprobs)
        is_last = output.finish_reason is not None
        if choice.tracker:
            offsets = choice.tracker.push(output.token_ids, output.text, is_last)
        else:
            offsets = [0] * len(output.token_ids)
        if is_last:
            del self._unfinished[output.index]
        return [choice.waiting.popleft() for _ in offsets], [choice.echo_chars + offset for offset in offsets]

    def _top(self, token: _ScoredToken) -> Json | None:
        """The best tokens and the chosen one. Of two tokens with one spelling, the better stays."""
        top = token.tops[token.position]
        logprob = token.logprobs[token.position]
        if top is None or logprob is None:
            return None
        entries: Json = {}
        for candidate, value in {**top, token.token_id: logprob}.items():
            entries.setdefault(self._token(candidate), _finite(value))
        return entries


def _logprob(token: _ScoredToken) -> float | None:
    logprob = token.logprobs[token.position]
    return None if logprob is None else _finite(logprob)


@dataclass
class PoolingResponseBuilder:
    model: str
    body: InferenceBody
    texts: Sequence[Any]
    prompt_tokens: int

    def whole(self, outputs: Sequence[PoolingOutput]) -> Json:
        body = self.body
        tokens = self.prompt_tokens
        header: Json = {"model": self.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        if isinstance(body, protocol.EmbeddingRequest):
            encode = _base64 if body.encoding_format == "base64" else Tensor.tolist
            data = ({"object": "embedding", "index": row.index, "embedding": encode(row.data)} for row in outputs)
            return header | {"object": "list", "data": LazyList(data)}
        if isinstance(body, protocol.ClassificationRequest):
            data = ({"index": row.index, **vars(row.data), "num_classes": len(row.data.probs)} for row in outputs)
            return header | {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "data": LazyList(data)}
        if isinstance(body, protocol.PairsRequest):
            scores = [{"object": "score", "index": row.index, "score": float(row.data)} for row in outputs]
            return header | {"id": f"score-{uuid.uuid4().hex}", "object": "list", "data": scores}
        assert isinstance(body, protocol.RerankRequest)
        results = [
            {"index": output.index, "relevance_score": float(output.data)}
            | ({} if body.return_documents is False else {"document": {"text": self.texts[output.index]}})
            for output in sorted(outputs, key=lambda output: -float(output.data))[: body.top_n or None]
        ]
        return header | {"id": f"rerank-{uuid.uuid4().hex}", "results": LazyList(results, is_flat=True)}


def _numbered(token_id: int) -> bytes:
    return b"token_id:%d" % token_id


def _base64(vector: Tensor) -> str:
    return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()


def _tool_call(call: ToolCall, streaming: bool) -> Json:
    function = ({"name": call.name} if call.name else {}) | {"arguments": call.arguments}
    header = {"id": call.id, "type": "function"} if call.id else {}
    return ({"index": call.index} if streaming else {}) | header | {"function": function}


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
