"""Runs a request on an EngineClient for as long as its client is there: admission, SSE and disconnects."""

import asyncio
import json
import reprlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, NamedTuple

from fastapi import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from compile_engine.engine.client import EngineClient, Request, SequenceStats
from compile_engine.errors import CompileEngineError, ContextLengthError, ModelNotFoundError, RequestError, blaming
from compile_engine.server import limits
from compile_engine.server.api.builders import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    PoolingResponseBuilder,
    ResponseBuilder,
)
from compile_engine.server.api.errors import body_for, error_response, response_for, status_of
from compile_engine.server.api.json_writer import PIECE_BYTES, json_pieces
from compile_engine.server.api.messages_api import MessagesBuilder, MessagesRequest
from compile_engine.server.api.protocol import Body, ChatRequest, CompletionRequest, GenerationBody, InferenceBody
from compile_engine.server.api.responses_api import ResponsesBuilder, ResponsesRequest
from compile_engine.server.http.middleware import LOG_KEY
from compile_engine.server.lora.on_demand import OnDemandAdapters
from compile_engine.server.metrics import Metrics
from compile_engine.server.redaction import PathRedactor
from compile_engine.text.tokenizer import Tokenizer

_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]
_JSON_HEADERS = [(b"content-type", b"application/json")]
_RETRY_AFTER_S = 1
_AT_ONCE = 8  # outputs that are shaped before the event loop may turn to something else


class PreparedRequest(NamedTuple):
    """A request that the engine has accepted. Closing `outputs` cancels it."""

    model: str
    outputs: AsyncGenerator[Any, None]
    stats: Sequence[SequenceStats]
    builder: ResponseBuilder | PoolingResponseBuilder


def resolve_model(client: EngineClient, body: Body) -> tuple[str | None, Tokenizer | None]:
    """The adapter that a body names, or None for the base model, and its tokenizer. A mix has its first part's."""
    adapter = None if body.model in ("", *client.info.names) else body.model
    with blaming("adapters" if body.adapters else "model"):
        if body.adapters and adapter is not None:
            raise RequestError("With adapters, model must be the base model, or absent.")
        names: Iterable[str | None] = body.adapters or (adapter,)
        tokenizers = {name: _tokenizer(client, name) for name in names}
    name = next((name for name, weight in body.adapters.items() if weight), None) if body.adapters else adapter
    return name, tokenizers[name] if name in tokenizers else client.tokenizer(None)


def _tokenizer(client: EngineClient, adapter: str | None) -> Tokenizer | None:
    try:
        return client.tokenizer(adapter)
    except ModelNotFoundError:
        client.check_open()
        message = f"The model {reprlib.repr(adapter)} does not exist. The base model is {client.info.name!r}."
        raise ModelNotFoundError(message) from None


async def submit(client: EngineClient, body: InferenceBody) -> PreparedRequest:
    """The routes and batch jobs share it."""
    (adapter, tokenizer) = resolve_model(client, body)
    model = body.model or client.info.name
    request = await asyncio.to_thread(body.to_request, body.adapters or adapter)  # it may parse a large schema
    try:
        outputs, stats = await client.asubmit(request)
    except ContextLengthError as error:
        body.refuse_truncation(error)
        raise
    return PreparedRequest(model, outputs, stats, _builder(body, request, model, tokenizer, stats))


def _builder(
    body: InferenceBody, request: Request, model: str, tokenizer: Tokenizer | None, stats: Sequence[SequenceStats]
) -> ResponseBuilder | PoolingResponseBuilder:
    if isinstance(body, ChatRequest):
        return ChatResponseBuilder(model, body, tokenizer)
    if isinstance(body, CompletionRequest):
        echoed = request.prompts if body.echo else None
        return CompletionResponseBuilder(model, body, tokenizer, echoed, stats[0].skips_special_tokens)
    if isinstance(body, ResponsesRequest):
        return ResponsesBuilder(model, body)
    if isinstance(body, MessagesRequest):
        return MessagesBuilder(model, body)
    return PoolingResponseBuilder(model, body, request.prompts, sum(sequence.prompt_tokens for sequence in stats))


async def whole_response(prepared: PreparedRequest) -> bytes:
    return b"".join([piece async for piece in _response_pieces(prepared)])


response_json = whole_response


async def _response_pieces(prepared: PreparedRequest) -> AsyncIterator[bytes]:
    """Waits for all outputs, and then yields the response's JSON as `json_pieces` does."""
    async with aclosing(prepared.outputs) as outputs:
        ordered = sorted([output async for output in outputs], key=lambda output: output.index)
    builder = prepared.builder
    if isinstance(builder, ResponseBuilder) and len(ordered) <= _AT_ONCE and not any(map(builder.is_slow, ordered)):
        for piece in json_pieces(builder.whole(ordered)):
            yield piece
    else:
        body = await asyncio.to_thread(lambda: builder.whole(ordered))
        async for piece in _in_threads(json_pieces(body)):
            yield piece


async def _in_threads(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Makes each piece off the event loop. Spelling out a long scored prompt would stall other streams."""
    while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
        yield piece


async def _json_response(pieces: AsyncIterator[bytes]) -> ASGIApp:
    """Returns a response with its length, or a large one in chunks, each made when the client has taken the last."""
    ready: deque[bytes] = deque()
    size = 0
    async for piece in pieces:
        ready.append(piece)
        size += len(piece)
        if size > limits.MAX_HELD_REPLY_BYTES:
            headers = _JSON_HEADERS
            break
    else:
        if len(ready) == 1:
            return Response(ready[0], media_type="application/json")
        headers = [*_JSON_HEADERS, (b"content-length", b"%d" % size)]

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": [*headers]})
        while ready:
            await _send_part(send, ready.popleft())
        async for piece in pieces:
            await _send_part(send, piece)
        await send({"type": "http.response.body"})

    return respond


async def _send_part(send: Send, part: bytes) -> None:
    await send({"type": "http.response.body", "body": part, "more_body": True})


def _event_pieces(events: Iterable[dict[str, Any]], is_named: bool) -> Iterator[bytes]:
    """Yields server-sent events. One that is not large is one piece."""
    for event in events:
        start = f"event: {event['type']}\ndata: ".encode() if is_named else b"data: "
        for piece in json_pieces(event):
            end = b"\n\n" if len(piece) < PIECE_BYTES else b""
            yield start + piece + end
            start = b""


class AdmissionControl:
    """The inference routes. It bounds the sequences that are in the engine. Only the server's event loop touches it."""

    def __init__(
        self,
        client: EngineClient,
        metrics: Metrics,
        on_demand: OnDemandAdapters,
        max_queue: int,
        redactor: PathRedactor,
    ) -> None:
        self._client = client
        self._metrics = metrics
        self._on_demand = on_demand
        self._redactor = redactor
        self._capacity = client.info.max_num_seqs + max_queue
        # By task: a request's number of sequences, and their stats once the engine has accepted it.
        self._admitted: dict[Any, int] = {}
        self._stats: dict[Any, Sequence[SequenceStats]] = {}

    def route(self, kind: type[InferenceBody], attach: Callable[[Any], None] = lambda body: None) -> Any:
        """`attach` gives each body what it needs of the server."""

        async def endpoint(body: Any) -> Response:
            attach(body)
            try:
                return _ASGIResponse(partial(self._serve, body, body.num_sequences()))
            except RequestError as error:
                return response_for(error, 400, body)

        endpoint.__annotations__["body"] = kind
        return endpoint

    def _has_room(self, count: int) -> bool:
        if sum(self._admitted.values()) + count > self._capacity:
            # A finished request that waits only for its client to read takes no room in the engine.
            for task in [task for task, stats in self._stats.items() if all(one.finish_reason for one in stats)]:
                del self._admitted[task], self._stats[task]
        # A request that is larger than the queue gets in when it is alone, or it never would.
        return not self._admitted or sum(self._admitted.values()) + count <= self._capacity

    async def _serve(self, body: InferenceBody, count: int, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_room(count):
            refusal = error_response(429, "The queue is full. Try again shortly.")
            refusal.headers["retry-after"] = str(_RETRY_AFTER_S)
            return await refusal(scope, receive, send)
        work = asyncio.create_task(self._respond(body, scope, receive, send))
        self._admitted[work] = count
        # Starlette notices a disconnect only when it next sends, which for a queued request may be minutes away.
        watch = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._admitted.pop(work, None)
            self._stats.pop(work, None)
            work.cancel()
            watch.cancel()
            await asyncio.wait((work, watch))
        if not work.cancelled():
            work.result()

    async def _respond(self, body: InferenceBody, scope: Scope, receive: Receive, send: Send) -> None:
        prepared = None
        log = scope[LOG_KEY]
        held = AsyncExitStack()
        try:
            await held.enter_async_context(self._on_demand.holding(body.adapter_names))
            prepared = await submit(self._client, body)
            self._stats[asyncio.current_task()] = prepared.stats
            if isinstance(body, GenerationBody) and body.stream:
                return await self._stream(prepared, send)
            response = await _json_response(_response_pieces(prepared))
        except CompileEngineError as error:
            response = response_for(self._redactor.error(error), self._status(error), body)
        finally:
            await held.aclose()
            if prepared:
                await prepared.outputs.aclose()
                self._metrics.count_sequences(prepared.model, prepared.stats, log.started)
                prompt_tokens = sum(sequence.prompt_tokens for sequence in prepared.stats[:: body.num_choices])
                tokens = sum(len(sequence.token_times) for sequence in prepared.stats)
                log.work = f" model={json.dumps(prepared.model)} prompt_tokens={prompt_tokens} tokens={tokens}"
        await response(scope, receive, send)

    def _status(self, error: CompileEngineError) -> int:
        return 503 if self._client.unhealthy else status_of(error)

    async def _stream(self, prepared: PreparedRequest, send: Send) -> None:
        builder = prepared.builder
        sent = 0
        assert isinstance(builder, ResponseBuilder)

        async def send_events(events: Iterable[dict[str, Any]]) -> None:
            for piece in _event_pieces(events, builder.NAMES_EVENTS):
                await _send_part(send, piece)

        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        try:
            await send_events(builder.first_events())
            async for delta in prepared.outputs:
                if builder.is_slow(delta):
                    async for piece in _in_threads(_event_pieces(builder.events(delta), builder.NAMES_EVENTS)):
                        await _send_part(send, piece)
                else:
                    await send_events(builder.events(delta))
                if not (sent := sent + 1) % _AT_ONCE:  # under a backlog, nothing above would ever wait
                    await asyncio.sleep(0)
            await send_events(builder.last_events())
        except CompileEngineError as error:
            status = self._status(error)
            await send_events([builder.error_event(body_for(self._redactor.error(error), status), status)])
        await send({"type": "http.response.body", "body": b"" if builder.NAMES_EVENTS else b"data: [DONE]\n\n"})


class _ASGIResponse(Response):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
