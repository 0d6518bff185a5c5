"""Runs a request's generations for as long as its client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from compile_engine.errors import CompileEngineError
from compile_engine.receiving import areceive
from compile_engine.server.exchange import AnyRequest, Exchange, count_sequences, error_body, open_exchange, status_of
from compile_engine.server.metrics import Metrics
from compile_engine.server.problems import error_response, json_response
from compile_engine.server.replies import Reply
from compile_engine.server.schema import GenerationRequest
from compile_engine.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]
_RETRY_AFTER_S = 1


class Desk:
    """What a server's answers share. Only its event loop touches it."""

    def __init__(self, service: Service, metrics: Metrics, max_queue: int) -> None:
        self.service, self.metrics = service, metrics
        self.room = service.loop.scheduler.max_sequences + max_queue
        self.accepted = 0  # sequences of the requests that are under way


class Answer(Response):
    """Starlette notices a client's leaving only when it next sends, which for a queued request may be minutes away."""

    def __init__(self, desk: Desk, body: AnyRequest) -> None:
        super().__init__()
        self._desk, self._loop, self._request = desk, desk.service.loop, body
        self._generating = body if isinstance(body, GenerationRequest) else GenerationRequest()
        self._count = count_sequences(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A request that is larger than the queue gets in when it is alone, or it never would.
        if self._desk.accepted and self._desk.accepted + self._count > self._desk.room:
            refusal = error_response(429, "The queue is full. Try again shortly.")
            refusal.headers["retry-after"] = str(_RETRY_AFTER_S)
            await refusal(scope, receive, send)
            return
        self._desk.accepted += self._count
        work, watch = (
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.create_task(_disconnection(receive)),
        )
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._desk.accepted -= self._count
            work.cancel()
            watch.cancel()
            await asyncio.wait((work, watch))
        if not work.cancelled():
            work.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._loop.stopped:
                raise CompileEngineError(self._loop.stopped)
            exchange = await asyncio.to_thread(open_exchange, self._desk.service, self._request)
        except CompileEngineError as error:
            await error_response(self._status(error), str(error))(scope, receive, send)
            return
        try:
            await (
                self._stream(exchange, send) if self._generating.stream else self._whole(exchange, scope, receive, send)
            )
        finally:
            model, generations, _ = exchange
            self._desk.metrics.count_answers(model, generations, scope["notes"]["started"])
            prompts = sum(each.sequence.prompt_len for each in generations[:: self._generating.n or 1])
            scope["notes"].update(
                model=model, prompt_tokens=prompts, tokens=sum(len(each.token_times) for each in generations)
            )

    def _status(self, error: CompileEngineError) -> int:
        return 503 if self._loop.stopped else status_of(error)

    async def _whole(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(areceive(self._loop, exchange.generations, streaming=False)) as outputs:
                ordered = sorted([each async for each in outputs], key=lambda each: each.index)
            if ordered[0].logprobs is None and isinstance(exchange.reply, Reply):
                response = json_response(exchange.reply.whole(ordered))
            else:  # spelling out the tokens of a long scored prompt takes long enough to stall other streams
                response = await asyncio.to_thread(lambda: json_response(exchange.reply.whole(ordered)))
        except CompileEngineError as error:
            response = error_response(self._status(error), str(error))
        await response(scope, receive, send)

    async def _stream(self, exchange: Exchange, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with aclosing(self._events(exchange)) as events:
            async for event in events:
                data = f"data: {json.dumps(event, allow_nan=False)}\n\n".encode()
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self, exchange: Exchange) -> AsyncGenerator[Any, None]:
        usage, reply = {"usage": None} if self._generating.includes_usage else {}, exchange.reply
        assert isinstance(reply, Reply)
        try:
            async with aclosing(areceive(self._loop, exchange.generations, streaming=True)) as pieces:
                async for piece in pieces:
                    chunks = reply.chunks(piece)
                    for chunk in await asyncio.to_thread(list, chunks) if piece.prompt_logprobs else chunks:
                        yield chunk | usage
        except CompileEngineError as error:
            yield error_body(self._status(error), str(error))
        else:
            if usage:
                yield reply.usage_chunk()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
