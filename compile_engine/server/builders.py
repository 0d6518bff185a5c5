"""Outputs in the shapes of OpenAI's completions, chat completions and embeddings, and of reranking."""

import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from compile_engine.engine.client import PoolingOutput
from compile_engine.outputs import Completion, ToolCall
from compile_engine.server import protocol
from compile_engine.server.protocol import InferenceBody
from compile_engine.text.tokenizer import Detokenizer, Tokenizer

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is the value that OpenAI uses


class ResponseBuilder(ABC):
    """The response to one generation request. It takes whole completions, or their deltas in order."""

    NAMES_EVENTS: ClassVar[bool] = False  # its events have a `type`, and no [DONE] follows them

    def __init__(self, n: int = 1) -> None:
        self._n = n
        self._started: set[int] = set()
        self._tokens: Counter[str] = Counter()

    @abstractmethod
    def whole(self, outputs: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def events(self, delta: Completion) -> Iterator[Json]: ...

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
        self._tokenizer, self._options = tokenizer, body.stream_options or protocol.StreamOptions()

    def whole(self, outputs: Sequence[Completion]) -> Json:
        choices = [self._choice(output, self._count(output), streaming=False) for output in outputs]
        return self._header | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def events(self, delta: Completion) -> Iterator[Json]:
        first = self._count(delta)
        if first or delta.text or delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason:
            chunk = self._header | {
                "object": self.CHUNK_OBJECT,
                "choices": [self._choice(delta, first, streaming=True)],
            }
            if self._options.include_usage:
                chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
            yield chunk

    def last_events(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._header | {"object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _choice(self, output: Completion, first: bool, streaming: bool) -> Json: ...

    def _usage(self) -> Json:
        prompt, completion = self._tokens["prompt"], self._tokens["completion"]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._tokens["cached"]},
            "completion_tokens_details": {"reasoning_tokens": self._tokens["reasoning"]},
        }

    def _bytes(self, token_id: int) -> bytes:
        return self._tokenizer.token_bytes(token_id) if self._tokenizer else b"token_id:%d" % token_id

    def _token(self, token_id: int) -> str:
        """As OpenAI spells it, so that parts of characters stay distinct."""
        raw = self._bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class ChatResponseBuilder(_ChoicesBuilder):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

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
            content = [
                self._entry(token_id, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top.items()]}
                for token_id, logprob, top in zip(output.token_ids, output.logprobs, output.top_logprobs, strict=True)
            ]
            logprobs = {"content": content, "refusal": None}
        key = "delta" if streaming else "message"
        return {"index": output.index, key: message, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._token(token_id), "logprob": _finite(logprob), "bytes": list(self._bytes(token_id))}


class CompletionResponseBuilder(_ChoicesBuilder):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: protocol.GenerationBody, tokenizer: Tokenizer | None, echoed: Sequence[Any] | None
    ) -> None:
        super().__init__(model, body, tokenizer)
        self._echoed = echoed
        self._offsets: Counter[int] = Counter()
        self._decoders: dict[int, Detokenizer] = {}

    def _choice(self, output: Completion, first: bool, streaming: bool) -> Json:
        echo = first and self._echoed is not None
        text = (self._prompt_text(output) if echo else "") + output.text
        logprobs = None if output.logprobs is None else self._logprobs(output, first, echo)
        return {"index": output.index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _prompt_text(self, output: Completion) -> str:
        prompt = (self._echoed or [])[output.index // self._n]
        if isinstance(prompt, str):
            return prompt
        return self._tokenizer.decode(output.prompt_token_ids) if self._tokenizer else ""

    def _logprobs(self, output: Completion, first: bool, echo: bool) -> Json:
        token_ids = [*(output.prompt_token_ids if echo else ()), *output.token_ids]
        values = [*(output.prompt_logprobs or ()), *(output.logprobs or ())]
        tops = [*(output.prompt_top_logprobs or ()), *(output.top_logprobs or ())]
        if first and self._tokenizer:
            self._decoders[output.index] = Detokenizer(self._tokenizer, () if echo else output.prompt_token_ids)
        return {
            "tokens": [self._token(token_id) for token_id in token_ids],
            "token_logprobs": [None if value is None else _finite(value) for value in values],
            "top_logprobs": [self._top(*entry) for entry in zip(tops, token_ids, values, strict=True)],
            "text_offset": [self._advance(output.index, token_id) for token_id in token_ids],
        }

    def _top(self, top: Mapping[int, float] | None, token_id: int, logprob: float | None) -> Json | None:
        """The best tokens and the chosen one. Of two tokens with one spelling, the better stays."""
        if top is None or logprob is None:
            return None
        entries: Json = {}
        for candidate, value in {**top, token_id: logprob}.items():
            entries.setdefault(self._token(candidate), _finite(value))
        return entries

    def _advance(self, index: int, token_id: int) -> int:
        offset = self._offsets[index]
        if index in self._decoders:
            self._offsets[index] += len(self._decoders[index].push(token_id))
        return offset


@dataclass
class PoolingResponseBuilder:
    model: str
    body: InferenceBody
    texts: Sequence[Any]
    prompt_tokens: int

    def whole(self, outputs: Sequence[PoolingOutput]) -> Json:
        body, tokens = self.body, self.prompt_tokens
        header: Json = {"model": self.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        if isinstance(body, protocol.EmbeddingRequest):
            encode = _base64 if body.encoding_format == "base64" else Tensor.tolist
            data = [{"object": "embedding", "index": row.index, "embedding": encode(row.data)} for row in outputs]
            return header | {"object": "list", "data": data}
        if isinstance(body, protocol.ClassificationRequest):
            data = [{"index": row.index, **vars(row.data), "num_classes": len(row.data.probs)} for row in outputs]
            return header | {"id": f"classify-{uuid.uuid4().hex}", "object": "list", "data": data}
        if isinstance(body, protocol.PairsRequest):
            scores = [{"object": "score", "index": row.index, "score": float(row.data)} for row in outputs]
            return header | {"id": f"score-{uuid.uuid4().hex}", "object": "list", "data": scores}
        assert isinstance(body, protocol.RerankRequest)
        results = [
            {"index": output.index, "relevance_score": float(output.data)}
            | ({} if body.return_documents is False else {"document": {"text": self.texts[output.index]}})
            for output in sorted(outputs, key=lambda output: -float(output.data))[: body.top_n or None]
        ]
        return header | {"id": f"rerank-{uuid.uuid4().hex}", "results": results}


def _base64(vector: Tensor) -> str:
    return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()


def _tool_call(call: ToolCall, streaming: bool) -> Json:
    function = ({"name": call.name} if call.name else {}) | {"arguments": call.arguments}
    header = {"id": call.id, "type": "function"} if call.id else {}
    return ({"index": call.index} if streaming else {}) | header | {"function": function}


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)
