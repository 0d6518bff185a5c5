"""Keeps web pages from driving a server that relies on loopback for its protection.

A browser lets any page send requests to localhost, marked with the page's `Origin`. After DNS rebinding the page may
read the replies too, and then its own name stands in `Host`.
"""

import ipaddress
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from compile_engine.server.api.errors import error_response
from compile_engine.server.settings import ServerSettings


class _Authority(NamedTuple):
    name: str  # empty if the text was not valid
    port: int | None


class SameOriginMiddleware:
    """Answers 403 to a request whose `Host` or `Origin` is neither the server's own nor allowed by its settings."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host")
        origin = headers.get("origin")
        app = self._app
        if host is not None and not self._accepts_host(_authority(f"//{host}")):
            message = "The Host header is not this server's own. Add the name to allowed_hosts, or set an API key."
            app = error_response(403, message, "host_not_allowed")
        elif origin is not None and not self._accepts_origin(origin, _authority(f"//{host or ''}")):
            message = "Pages of another origin may not call this server. Add the origin to allowed_origins."
            app = error_response(403, message, "origin_not_allowed")
        await app(scope, receive, send)

    def _accepts_host(self, host: _Authority) -> bool:
        """Any port will do, since a tunnel has one of its own."""
        allowed = self._settings.allowed_hosts
        return self._is_this_machine(host.name) or host.name in allowed or "*" in allowed

    def _accepts_origin(self, origin: str, host: _Authority) -> bool:
        allowed = self._settings.allowed_origins
        if origin in allowed or "*" in allowed:
            return True
        page = _authority(origin)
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


def _authority(url: str) -> _Authority:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return _Authority("", None)
    if parts.path or "@" in parts.netloc:
        return _Authority("", None)
    return _Authority(parts.hostname or "", port)
