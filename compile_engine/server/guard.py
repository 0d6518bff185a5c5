"""What is checked before a request's body is parsed."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from compile_engine.server.problems import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._key = app, api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if not hmac.compare_digest(key.encode("latin-1"), self._key) or scheme.lower() != "bearer":
                app = error_response(401, "The API key is missing or wrong.")
        await app(scope, receive, send)
