"""This module runs a request on an EngineClient for as long as its client is connected.

`AdmissionControl` admits the request, `submit` hands it to the engine, and the outputs go back as
server-sent events or as one JSON body.
"""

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

from compile_engine.engine.client import CompletionStats, EngineClient, Request, SequenceStats
from compile_engine.errors import CompileEngineError, ContextLengthError, ModelNotFoundError, RequestError
from compile_engine.outputs import Completion
from compile_engine.server import limits
from compile_engine.server.api.builders import ChatResponseBuilder, ResponseBuilder
from compile_engine.server.api.completion_builder import CompletionResponseBuilder
from compile_engine.server.api.errors import body_for, error_response, response_for, status_of
from compile_engine.server.api.json_writer import PIECE_BYTES, Json, encode_json, json_pieces
from compile_engine.server.api.messages_api import MessagesBuilder, MessagesRequest
from compile_engine.server.api.pooling_api import PoolingBody, PoolingResponseBuilder
from compile_engine.server.api.protocol import Body, ChatRequest, CompletionRequest, GenerationBody, InferenceBody
from compile_engine.server.api.responses_api import ResponsesRequest
from compile_engine.server.api.responses_builder import ResponsesBuilder
from compile_engine.server.http.middleware import LOG_KEY, RequestLog
from compile_engine.server.lora.on_demand import OnDemandAdapters
from compile_engine.server.metrics import Metrics
from compile_engine.server.redaction import PathRedactor
from compile_engine.text.tokenizer import Tokenizer
from compile_engine.validation import blaming

_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]
_RETRY_AFTER_S = 1
_OUTPUTS_PER_TURN = 8  # this many are shaped before the event loop may turn to something else


class PreparedRequest(NamedTuple):
    """This is a request that the engine has accepted. Closing `outputs` cancels it."""

    model: str
    outputs: AsyncGenerator[Any, None]
    stats: Sequence[SequenceStats]
    builder: ResponseBuilder | PoolingResponseBuilder


class AdmissionControl:
    """Serves the routes that run the model, and bounds the sequences that are in the engine.

    Only the server's event loop touches it.
    """

    def __init__(
        self,
        client: EngineClient,
        metrics: Metrics,
        on_demand: OnDemandAdapters | None,
        max_queue: int,
        redactor: PathRedactor,
    ) -> None:
        self._client = client
        self._metrics = metrics
        self._on_demand = on_demand
        self._redactor = redactor
        self._capacity = client.info.max_num_seqs + max_queue
        # Both are keyed by a request's task. Its stats come once the engine has accepted it.
        self._num_sequences: dict[Any, int] = {}
        self._stats: dict[Any, Sequence[SequenceStats]] = {}

    def route(self, body_type: type[InferenceBody], attach: Callable[[Any], None] | None = None) -> Any:
        """Returns an endpoint for FastAPI. `attach` gives each body what it needs of the server."""

        async def endpoint(body: Any) -> Response:
            if attach:
                attach(body)
            try:
                num_sequences = body.num_sequences()
            except RequestError as error:
                return response_for(error, 400, body)
            return _ASGIResponse(partial(self._serve, body, num_sequences))

        endpoint.__annotations__["body"] = body_type
        return endpoint

    async def _serve(self, body: InferenceBody, num_sequences: int, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_room(num_sequences):
            refusal = error_response(429, "The queue is full. Try again shortly.")
            refusal.headers["retry-after"] = str(_RETRY_AFTER_S)
            await refusal(scope, receive, send)
            return

        responding = asyncio.create_task(self._respond(body, scope, receive, send))
        self._num_sequences[responding] = num_sequences
        # Starlette notices a disconnect only when it next sends, which for a queued request may be
        # minutes away.
        watching = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait((responding, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._release(responding)
            responding.cancel()
            watching.cancel()
            await asyncio.wait((responding, watching))
        if not responding.cancelled():
            responding.result()

    def _has_room(self, num_sequences: int) -> bool:
        if self._fits(num_sequences):
            return True
        # A finished request that waits only for its client to read takes no room in the engine.
        for task, stats in list(self._stats.items()):
            if all(sequence.finish_reason for sequence in stats):
                self._release(task)
        # A request that is larger than the queue gets in when it is alone, or it never would.
        return not self._num_sequences or self._fits(num_sequences)

    def _fits(self, num_sequences: int) -> bool:
        return sum(self._num_sequences.values()) + num_sequences <= self._capacity

    def _release(self, task: Any) -> None:
        self._num_sequences.pop(task, None)
        self._stats.pop(task, None)

    async def _respond(self, body: InferenceBody, scope: Scope, receive: Receive, send: Send) -> None:
        prepared = None
        held_adapters = AsyncExitStack()
        try:
            if self._on_demand:
                await held_adapters.enter_async_context(self._on_demand.holding(body.adapter_names))
            prepared = await submit(self._client, body)
            self._stats[asyncio.current_task()] = prepared.stats
            if isinstance(body, GenerationBody) and body.stream:
                await self._stream(prepared, send)
                return
            response = await _json_response(_response_pieces(prepared))
        except CompileEngineError as error:
            response = response_for(self._redactor.error(error), self._status(error), body)
        finally:
            await held_adapters.aclose()
            if prepared:
                await prepared.outputs.aclose()
                self._record_usage(prepared, body.num_choices, scope[LOG_KEY])
        await response(scope, receive, send)

    async def _stream(self, prepared: PreparedRequest, send: Send) -> None:
        builder = prepared.builder
        assert isinstance(builder, ResponseBuilder)
        stream = _EventStream(builder, send)
        await stream.start()
        try:
            await stream.send_events(builder.first_events())
            async for delta in prepared.outputs:
                await stream.send_delta(delta)
            await stream.send_events(builder.last_events())
        except CompileEngineError as error:
            status = self._status(error)
            error_body = body_for(self._redactor.error(error), status)
            await stream.send_events([builder.error_event(error_body, status)])
        await stream.end()

    def _status(self, error: CompileEngineError) -> int:
        return 503 if self._client.unhealthy else status_of(error)

    def _record_usage(self, prepared: PreparedRequest, num_choices: int, log: RequestLog) -> None:
        self._metrics.count_sequences(prepared.model, prepared.stats, log.started_at)
        first_choices = prepared.stats[::num_choices]
        prompt_tokens = sum(sequence.prompt_tokens for sequence in first_choices)
        generated_tokens = sum(len(sequence.token_times) for sequence in prepared.stats)
        model = json.dumps(prepared.model)
        log.usage = f" model={model} prompt_tokens={prompt_tokens} tokens={generated_tokens}"


class _ASGIResponse(Response):
    """Hands the connection to an ASGI application, where FastAPI expects a response."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def submit(client: EngineClient, body: InferenceBody) -> PreparedRequest:
    """Hands the body of a route or of a batch job's line to the engine."""
    adapter, tokenizer = resolve_model(client, body)
    model = body.model or client.info.name
    # This runs in a thread because it may parse a large schema.
    request = await asyncio.to_thread(body.to_request, body.adapters or adapter)
    try:
        outputs, stats = await client.asubmit(request)
    except ContextLengthError as error:
        body.refuse_truncation(error)
        raise
    builder = _response_builder(body, request, model, tokenizer, stats)
    return PreparedRequest(model=model, outputs=outputs, stats=stats, builder=builder)


class ResolvedModel(NamedTuple):
    adapter: str | None  # None for the base model
    tokenizer: Tokenizer | None


def resolve_model(client: EngineClient, body: Body) -> ResolvedModel:
    """Looks up the model that a body names. Any name but the base model's is an adapter's.

    For a mix, it returns the first adapter whose weight is not zero.
    """
    adapter = None if body.model in ("", *client.info.names) else body.model
    if not body.adapters:
        with blaming("model"):
            return ResolvedModel(adapter, _tokenizer_of(client, adapter))

    with blaming("adapters"):
        if adapter is not None:
            raise RequestError("With adapters, model must be the base model, or absent.")
        tokenizers = {name: _tokenizer_of(client, name) for name in body.adapters}
    for name, weight in body.adapters.items():
        if weight:
            return ResolvedModel(name, tokenizers[name])
    return ResolvedModel(None, client.tokenizer(None))


def _tokenizer_of(client: EngineClient, adapter: str | None) -> Tokenizer | None:
    try:
        return client.tokenizer(adapter)
    except ModelNotFoundError:
        client.check_open()
        message = f"The model {reprlib.repr(adapter)} does not exist. The base model is {client.info.name!r}."
        raise ModelNotFoundError(message) from None


def _response_builder(
    body: InferenceBody,
    request: Request,
    model: str,
    tokenizer: Tokenizer | None,
    stats: Sequence[SequenceStats],
) -> ResponseBuilder | PoolingResponseBuilder:
    if isinstance(body, ChatRequest):
        return ChatResponseBuilder(model, body, tokenizer)
    if isinstance(body, CompletionRequest):
        assert isinstance(stats[0], CompletionStats)
        return CompletionResponseBuilder(
            model=model,
            body=body,
            tokenizer=tokenizer,
            echoed_prompts=request.prompts if body.echo else None,
            skips_special_tokens=stats[0].skips_special_tokens,
        )
    if isinstance(body, ResponsesRequest):
        return ResponsesBuilder(model, body)
    if isinstance(body, MessagesRequest):
        return MessagesBuilder(model, body)
    assert isinstance(body, PoolingBody)
    prompt_tokens = sum(sequence.prompt_tokens for sequence in stats)
    return PoolingResponseBuilder(model, body, request.prompts, prompt_tokens)


class _EventStream:
    """Sends one response as server-sent events."""

    def __init__(self, builder: ResponseBuilder, send: Send) -> None:
        self._builder = builder
        self._send = send
        self._num_deltas = 0

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})

    async def send_events(self, events: Iterable[Json]) -> None:
        """Sends events that hold no lazy list, each in one piece."""
        for event in events:
            await _send_piece(self._send, self._prefix(event) + encode_json(event).encode() + b"\n\n")

    async def send_delta(self, delta: Completion) -> None:
        is_slow = self._builder.is_slow(delta)
        events = self._builder.events(delta)
        if is_slow:
            async for piece in _made_in_threads(self._pieces(events)):
                await _send_piece(self._send, piece)
        elif delta.logprobs is not None:  # only log-probabilities come as lazy lists
            for piece in self._pieces(events):
                await _send_piece(self._send, piece)
        else:
            await self.send_events(events)

        self._num_deltas += 1
        if self._num_deltas % _OUTPUTS_PER_TURN == 0:
            await asyncio.sleep(0)  # under a backlog, nothing else here would ever wait

    async def end(self) -> None:
        last_piece = b"" if self._builder.HAS_NAMED_EVENTS else b"data: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": last_piece})

    def _pieces(self, events: Iterable[Json]) -> Iterator[bytes]:
        """Yields events that may hold lazy lists. An event that is not large is one piece."""
        for event in events:
            prefix = self._prefix(event)
            for piece in json_pieces(event):
                is_last = len(piece) < PIECE_BYTES
                suffix = b"\n\n" if is_last else b""
                yield prefix + piece + suffix
                prefix = b""

    def _prefix(self, event: Json) -> bytes:
        if self._builder.HAS_NAMED_EVENTS:
            return f"event: {event['type']}\ndata: ".encode()
        return b"data: "


async def response_json(prepared: PreparedRequest) -> bytes:
    """Waits for all outputs, and returns the response's JSON."""
    return b"".join([piece async for piece in _response_pieces(prepared)])


async def _response_pieces(prepared: PreparedRequest) -> AsyncIterator[bytes]:
    """Waits for all outputs, and then yields the response's JSON as `json_pieces` does."""
    async with aclosing(prepared.outputs):
        outputs = [output async for output in prepared.outputs]
    outputs.sort(key=lambda output: output.index)

    builder = prepared.builder
    is_quick = (
        isinstance(builder, ResponseBuilder)
        and len(outputs) <= _OUTPUTS_PER_TURN
        and not any(builder.is_slow(output) for output in outputs)
    )
    if is_quick:
        for piece in json_pieces(builder.response(outputs)):
            yield piece
    else:
        response = await asyncio.to_thread(builder.response, outputs)
        async for piece in _made_in_threads(json_pieces(response)):
            yield piece


async def _json_response(pieces: AsyncIterator[bytes]) -> ASGIApp:
    """Returns a response with a Content-Length, or a chunked one if it is too large to hold.

    Each later chunk of a large response is made when the client has taken the one before it.
    """
    held_pieces: deque[bytes] = deque()
    held_bytes = 0
    async for piece in pieces:
        held_pieces.append(piece)
        held_bytes += len(piece)
        if held_bytes > limits.MAX_HELD_REPLY_BYTES:
            break

    headers = [(b"content-type", b"application/json")]
    if held_bytes <= limits.MAX_HELD_REPLY_BYTES:
        if len(held_pieces) == 1:
            return Response(held_pieces[0], media_type="application/json")
        headers.append((b"content-length", b"%d" % held_bytes))

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while held_pieces:
            await _send_piece(send, held_pieces.popleft())
        async for piece in pieces:
            await _send_piece(send, piece)
        await send({"type": "http.response.body"})

    return respond


async def _made_in_threads(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Makes each piece off the event loop, where a long scored prompt would stall other streams."""
    while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
        yield piece


async def _send_piece(send: Send, piece: bytes) -> None:
    await send({"type": "http.response.body", "body": piece, "more_body": True})
