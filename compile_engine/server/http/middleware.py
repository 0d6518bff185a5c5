"""This module has the layers that a request passes before it is validated, outermost first.

They are plain ASGI, since Starlette's base class for middleware copies each chunk.
"""

import asyncio
import hmac
import ipaddress
import json
import logging
import re
import time
import traceback
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from compile_engine.errors import RequestError
from compile_engine.server import limits
from compile_engine.server.api.errors import anthropic_body, error_response, http_error_response
from compile_engine.server.http.event_loop import LOW_PRIORITY
from compile_engine.server.http.logs import logger
from compile_engine.server.metrics import Metrics
from compile_engine.server.settings import ServerSettings
from compile_engine.text.json_limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, check_json_size, parse_json

LOG_KEY = "compile_engine.log"  # the key of a request's RequestLog in the ASGI scope
_QUIET_ROUTES = ("/health", "/metrics")
_CLIENT_LEFT_STATUS = 499
_SAFE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class AnthropicMiddleware:
    """Gives the errors of the Messages API Anthropic's shape, whichever layer they come from."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith("/v1/messages"):
            await self._app(scope, receive, send)
            return

        # The start of an error response is held back until the new body's length is known.
        error_start: dict[str, Any] = {}

        async def send_reshaped(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["request-id"] = headers.get("x-request-id", "")
                if message["status"] >= 400:
                    error_start.update(message)
                    return
            elif error_start:
                error = anthropic_body(json.loads(message["body"]), error_start["status"])
                body = json.dumps(error).encode()
                MutableHeaders(scope=error_start)["content-length"] = str(len(body))
                await send(error_start)
                message = {**message, "body": body}
            await send(message)

        await self._app(scope, receive, send_reshaped)


@dataclass
class RequestLog:
    started_at: float
    status: int | None = None
    usage: str = ""  # the model and the token counts, as the end of the log line


class RequestLogMiddleware:
    """Gives a request its id, and logs and counts it.

    Nothing that a client wrote is logged, except for a request id of a safe form.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not _SAFE_REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        log = RequestLog(started_at=time.monotonic())
        scope[LOG_KEY] = log

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                log.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            # The error's message is left out, since it may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("%s: %s\n%s", request_id, type(error).__name__, frames)
            if log.status is None:
                problem = f"The server failed. Its log has the id {request_id}."
                await error_response(500, problem)(scope, receive, send_with_id)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            status = log.status or _CLIENT_LEFT_STATUS
            self._metrics.count_response(route, status)
            elapsed_ms = (time.monotonic() - log.started_at) * 1e3
            level = logging.DEBUG if route in _QUIET_ROUTES else logging.INFO
            logger.log(level, "%s %s %d %.0f ms%s", request_id, route, status, elapsed_ms, log.usage)


class PriorityMiddleware:
    """Runs every route but /health at the event loop's low priority."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_low_priority = scope["path"] != "/health"
        LOW_PRIORITY.set(is_low_priority)
        if is_low_priority:
            await asyncio.sleep(0)  # the task is already running, and must queue again
        await self._app(scope, receive, send)


class APIKeyMiddleware:
    """Answers 401 to a request for anything but /health that has none of the server's keys."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" or self._has_valid_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        refusal = error_response(401, "The API key is missing or wrong.")
        refusal.headers["www-authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    def _has_valid_key(self, headers: Headers) -> bool:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        bearer_token = credentials if scheme.lower() == "bearer" else ""
        for offered in (bearer_token, headers.get("x-api-key", "")):
            if any(hmac.compare_digest(offered.encode("latin-1"), key) for key in self._keys):
                return True
        return False


class _Authority(NamedTuple):
    name: str  # empty if the text was not valid
    port: int | None


class SameOriginMiddleware:
    """Answers 403 if a request's `Host` or `Origin` is neither the server's own nor allowed.

    This keeps web pages from driving a server that relies on loopback for its protection. A browser
    lets any page send requests to localhost, marked with the page's `Origin`. After DNS rebinding
    the page may read the replies too, and then its own name stands in `Host`.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host_header = headers.get("host")
        origin = headers.get("origin")
        host = _parse_authority(f"//{host_header or ''}")
        app = self._app
        if host_header is not None and not self._accepts_host(host):
            message = "The Host header is not this server's own. Add the name to allowed_hosts, or set an API key."
            app = error_response(403, message, "host_not_allowed")
        elif origin is not None and not self._accepts_origin(origin, host):
            message = "Pages of another origin may not call this server. Add the origin to allowed_origins."
            app = error_response(403, message, "origin_not_allowed")
        await app(scope, receive, send)

    def _accepts_host(self, host: _Authority) -> bool:
        """Checks only the name, since a tunnel has a port of its own."""
        allowed = self._settings.allowed_hosts
        return self._is_this_machine(host.name) or host.name in allowed or "*" in allowed

    def _accepts_origin(self, origin: str, host: _Authority) -> bool:
        allowed = self._settings.allowed_origins
        if origin in allowed or "*" in allowed:
            return True
        page = _parse_authority(origin)
        if not page.name:
            return False
        if self._is_this_machine(page.name):  # a page on another port is another program's
            return page == host or page.port == self._settings.port
        return page == host or page.name in self._settings.allowed_hosts

    def _is_this_machine(self, name: str) -> bool:
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name in ("localhost", self._settings.host.lower())
        return address.is_loopback or address.is_unspecified


def _parse_authority(url: str) -> _Authority:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return _Authority("", None)
    if parts.path or "@" in parts.netloc:
        return _Authority("", None)
    return _Authority(parts.hostname or "", port)


class BodyLimitMiddleware:
    """Reads a request's whole body, and refuses one that is too large, too slow or too nested.

    An upload is only limited and not read, since its route writes it to disk as it comes.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "PUT" and scope["path"].startswith("/v1/adapters/"):
            limited_receive = _LimitedReceive(scope, receive, limits.MAX_UPLOAD_BYTES)
            with suppress(ClientDisconnect):
                await self._app(scope, limited_receive, send)
            return

        try:
            body = await _read_body(_LimitedReceive(scope, receive, limits.MAX_BODY_BYTES))
            if _may_exceed_json_limits(body):
                await asyncio.to_thread(check_json_size, body)
        except ClientDisconnect:
            return
        except HTTPException as error:
            await http_error_response(error)(scope, receive, send)
            return
        except RequestError as error:
            await error_response(400, str(error))(scope, receive, send)
            return

        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            if unread:
                return unread.pop()
            return await receive()

        await self._app(scope, replay, send)


class _LimitedReceive:
    """This is a request's `receive`. It raises HTTPException once the body is too large or slow."""

    def __init__(self, scope: Scope, receive: Receive, max_bytes: int) -> None:
        self._receive = receive
        self._max_bytes = max_bytes
        self._started_at = time.monotonic()
        self._received_bytes = 0
        self._announced_bytes = int(Headers(scope=scope).get("content-length", 0))

    async def __call__(self) -> Message:
        self._check_size(self._announced_bytes)
        elapsed_s = time.monotonic() - self._started_at
        earned_s = self._received_bytes / limits.MIN_BODY_BYTES_PER_S
        behind_s = max(elapsed_s - earned_s, 0)
        try:
            async with asyncio.timeout(limits.BODY_PAUSE_S - behind_s):
                message = await self._receive()
        except TimeoutError:
            problem = f"The body comes too slowly: {self._received_bytes} bytes have arrived."
            raise HTTPException(408, problem, {"connection": "close"}) from None
        self._received_bytes += len(message.get("body", b""))
        self._check_size(self._received_bytes)
        return message

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise HTTPException(413, f"The body is larger than {self._max_bytes} bytes.")


async def _read_body(receive: Receive) -> bytes:
    chunks = []
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message["body"])
        if not message.get("more_body", False):
            return b"".join(chunks)


def _may_exceed_json_limits(body: bytes) -> bool:
    if len(body) >= MAX_JSON_CONTAINERS:
        return True
    return body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH


class ParsingRoute(APIRoute):
    """Parses a large body off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_ParsingRequest(request.scope, request.receive))

        return handler


class _ParsingRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        if len(body) < MAX_JSON_CONTAINERS:
            return json.loads(body)
        return await asyncio.to_thread(parse_json, body)
