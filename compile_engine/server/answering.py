"""Runs a request's generations for as long as its client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from compile_engine.errors import CompileEngineError
from compile_engine.generation import Generation
from compile_engine.loop import EngineLoop
from compile_engine.receiving import areceive
from compile_engine.server.problems import error_body, error_response, json_response
from compile_engine.server.replies import Reply
from compile_engine.server.schema import GenerationRequest

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer(Response):
    """Starlette notices a client's leaving only when it next sends, which for a queued request may be minutes away."""

    def __init__(
        self, loop: EngineLoop, generations: Sequence[Generation], body: GenerationRequest, reply: Reply
    ) -> None:
        super().__init__()
        self._loop, self._generations, self._request, self._reply = loop, generations, body, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._stream(send) if self._request.stream else self._whole(scope, receive, send))
        watch = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            watch.cancel()
            await asyncio.wait((work, watch))
        if not work.cancelled():
            work.result()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(areceive(self._loop, self._generations, streaming=False)) as outputs:
                ordered = sorted([each async for each in outputs], key=lambda each: each.index)
            # Spelling out the tokens of a long scored prompt takes long enough to stall other streams.
            response = await asyncio.to_thread(lambda: json_response(self._reply.whole(ordered)))
        except CompileEngineError as error:
            response = error_response(500, str(error))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with aclosing(self._events()) as events:
            async for event in events:
                data = f"data: {json.dumps(event, allow_nan=False)}\n\n".encode()
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncGenerator[Any, None]:
        usage = {"usage": None} if self._request.includes_usage else {}
        try:
            async with aclosing(areceive(self._loop, self._generations, streaming=True)) as pieces:
                async for piece in pieces:
                    for chunk in self._reply.chunks(piece):
                        yield chunk | usage
        except CompileEngineError as error:
            yield error_body(500, str(error))
        else:
            if usage:
                yield self._reply.usage_chunk()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
