"""A server in a thread of its own."""

import contextlib
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

import uvicorn

from compile_engine.errors import CompileEngineError, RequestError
from compile_engine.metadata.sampling import checked_number
from compile_engine.server.app import create_app
from compile_engine.service import Service

_DRAIN_S = 30

# By port. This keeps a server, and through it its engine, alive while nobody holds the handle.
_running: dict[int, "Server"] = {}


class Server:
    """It is listening at `url`, to which OpenAI clients add "/v1"."""

    def __init__(
        self, service: Service, host: str, port: int, api_key: str | None, adapter_root: Any, owner: object
    ) -> None:
        if api_key is not None and not (isinstance(api_key, str) and api_key):
            raise RequestError("api_key must be a non-empty string, or None for no key.")
        root = None if adapter_root is None else Path(adapter_root).expanduser().resolve()
        if root and not (adapter_root and root.is_dir()):
            raise RequestError(f"adapter_root {str(adapter_root)!r} is not a folder.")
        if checked_number("port", port, True, 0, 65535, "from 0 to 65535") in _running:
            _running[port].stop()  # a notebook's cell is being run again
        listener = _listen(host, port)
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._name, self._owner = service.name, owner
        config = uvicorn.Config(create_app(service, api_key, root), log_config=None, lifespan="off", ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="compile_engine http", daemon=True
        )
        _running[self.port] = self
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                self.stop()
                listener.close()
                raise CompileEngineError(f"The server at {self.url} failed to start.")
            time.sleep(0.005)

    def stop(self) -> None:
        """Closes the port and ends the requests that are under way. The engine goes on."""
        self._shut_down(grace_s=0)

    def _shut_down(self, grace_s: int) -> None:
        self._server.config.timeout_graceful_shutdown = grace_s
        self._server.should_exit = True
        self._thread.join()
        if _running.get(self.port) is self:
            del _running[self.port]
        self._owner = None

    def run_until_signal(self) -> None:
        """Ctrl-C stops at once. SIGTERM first lets the requests that are under way finish."""
        print(f"Serving {self._name} at {self.url}/v1 (Ctrl-C to stop)", file=sys.stderr, flush=True)
        terminated = []
        with contextlib.ExitStack() as stack:
            stack.callback(self.stop)
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))
                stack.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
            with contextlib.suppress(KeyboardInterrupt):
                while self._thread.is_alive() and not terminated:
                    time.sleep(0.2)
                self._shut_down(_DRAIN_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server for {self._name!r} {'at ' + self.url if self._thread.is_alive() else '(stopped)'}>"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise CompileEngineError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another port."
        ) from None
    # Connections inherit it. Without it, a token can wait 40 ms for the acknowledgement of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
