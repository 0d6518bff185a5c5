"""What happens to every request before it is validated. Plain ASGI, since Starlette's helper copies each chunk."""

import asyncio
import hmac
import json
import logging
import re
import time
import traceback
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from compile_engine.errors import RequestError
from compile_engine.server import limits
from compile_engine.server.api.errors import anthropic_body, error_response
from compile_engine.server.http.event_loop import LOW_PRIORITY
from compile_engine.server.limits import MAX_BODY_BYTES
from compile_engine.server.metrics import Metrics
from compile_engine.text.json_limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, check_json_size, parse_json

logger = logging.getLogger("compile_engine.server")
_QUIET = ("/health", "/metrics")
CLIENT_LEFT = 499
LOG_KEY = "compile_engine.log"  # in the ASGI scope


@dataclass
class RequestLog:
    started: float
    status: int | None = None
    work: str = ""  # the model and the token counts


class RequestLogMiddleware:
    """Gives a request its id, and logs and counts it. Nothing that a client wrote is logged, but an id of safe form."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else uuid.uuid4().hex
        log = scope[LOG_KEY] = RequestLog(time.monotonic())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                log.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            # Without the message, which may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("%s: %s\n%s", request_id, type(error).__name__, frames)
            if log.status is None:
                response = error_response(500, f"The server failed. Its log has the id {request_id}.")
                await response(scope, receive, send_with_id)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            status = log.status or CLIENT_LEFT
            self._metrics.count_response(route, status)
            elapsed_ms = (time.monotonic() - log.started) * 1e3
            level = logging.DEBUG if route in _QUIET else logging.INFO
            logger.log(level, "%s %s %d %.0f ms%s", request_id, route, status, elapsed_ms, log.work)


class AnthropicMiddleware:
    """Gives the errors of the Messages API its shape, whichever layer they come from."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: dict[str, Any] = {}

        async def reshape(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["request-id"] = headers.get("x-request-id", "")
                if message["status"] >= 400:
                    return start.update(message)
            elif start:
                body = json.dumps(anthropic_body(json.loads(message["body"]), start["status"])).encode()
                MutableHeaders(scope=start)["content-length"] = str(len(body))
                await send(start)
                message = {**message, "body": body}
            await send(message)

        await self._app(scope, receive, reshape if scope["path"].startswith("/v1/messages") else send)


class PriorityMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        LOW_PRIORITY.set(is_low := scope["path"] != "/health")
        if is_low:
            await asyncio.sleep(0)  # its first step is already running
        await self._app(scope, receive, send)


class APIKeyMiddleware:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] != "/health":
            headers = Headers(scope=scope)
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(text.encode("latin-1"), key) for text in offered for key in self._keys):
                app = error_response(401, "The API key is missing or wrong.")
                app.headers["www-authenticate"] = "Bearer"
        await app(scope, receive, send)


class _Paced:
    """A request's `receive`, which raises HTTPException once the body is too large or too slow."""

    def __init__(self, scope: Scope, receive: Receive, limit: int) -> None:
        self._receive = receive
        self._limit = limit
        self._started = time.monotonic()
        self._size = 0
        self._announced = int(Headers(scope=scope).get("content-length", 0))

    async def __call__(self) -> Message:
        behind = max(time.monotonic() - self._started - self._size / limits.MIN_BODY_BYTES_PER_S, 0)
        if self._announced <= self._limit:
            try:
                async with asyncio.timeout(limits.BODY_PAUSE_S - behind):
                    message = await self._receive()
            except TimeoutError:
                problem = f"The body comes too slowly: {self._size} bytes have arrived."
                raise HTTPException(408, problem, {"connection": "close"}) from None
            self._size += len(message.get("body", b""))
            if self._size <= self._limit:
                return message
        raise HTTPException(413, f"The body is larger than {self._limit} bytes.")


class BodyLimitMiddleware:
    """Reads the whole body, but for an upload's, which its route writes to disk as it comes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "PUT" and scope["path"].startswith("/v1/adapters/"):
            with suppress(ClientDisconnect):
                await self._app(scope, _Paced(scope, receive, limits.MAX_UPLOAD_BYTES), send)
            return
        chunks = []
        more = True
        paced = _Paced(scope, receive, MAX_BODY_BYTES)
        while more:
            try:
                message = await paced()
            except HTTPException as error:
                refusal = error_response(error.status_code, error.detail)
                refusal.headers.update(error.headers or {})
                return await refusal(scope, receive, send)
            if message["type"] == "http.disconnect":
                return
            chunks.append(message["body"])
            more = message.get("more_body", False)
        pending = [{"type": "http.request", "body": (body := b"".join(chunks))}]
        chunks.clear()
        try:
            if len(body) >= MAX_JSON_CONTAINERS or body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH:
                await asyncio.to_thread(check_json_size, body)
        except RequestError as error:
            return await error_response(400, str(error))(scope, receive, send)

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        await self._app(scope, replay, send)


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        return json.loads(body) if len(body) < MAX_JSON_CONTAINERS else await asyncio.to_thread(parse_json, body)


class ParsingRoute(APIRoute):
    """Parses a large body off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_Request(request.scope, request.receive))

        return handler
