"""This module starts and stops a server, which runs in a thread of its own."""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import ipaddress
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self

import uvicorn

from compile_engine.engine.client import EngineClient
from compile_engine.errors import CompileEngineError
from compile_engine.process_tuning import limit_malloc_arenas, old_objects_frozen, without_collections
from compile_engine.server.app import create_app
from compile_engine.server.http.event_loop import run_server
from compile_engine.server.http.logs import LogQueue, logging_to_stderr
from compile_engine.server.limits import DRAIN_S, KEEP_ALIVE_S
from compile_engine.server.settings import ServerSettings
from compile_engine.text.output_format import prepare_for_grammars

_SWITCH_INTERVAL_S = 0.0002
# A new server prepares for grammars once it has been idle for so long, or else after the longer time.
_IDLE_S = 0.5
_PREPARE_WITHIN_S = 10

# This keeps a server, and through it its engine, alive while nobody holds the handle.
_servers_by_port: dict[int, "Server"] = {}


class Server:
    """A running server listens at `url`, to which OpenAI clients add "/v1"."""

    def __init__(self, client: EngineClient, settings: ServerSettings, owner: object) -> None:
        """Starts the server, which keeps `owner` alive until it is stopped."""
        if settings.port in _servers_by_port:
            _servers_by_port[settings.port].stop()  # a notebook's cell is being run again
        listener = _listen(settings.host, settings.port)
        address = listener.getsockname()
        self.port: int = address[1]
        url_host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.url = f"http://{url_host}:{self.port}"
        self._name = client.info.name
        self._owner = owner
        self._client = client

        if settings.adapter_root:
            client.prepare_for_adapters()
        with without_collections():
            app = create_app(
                client,
                dataclasses.replace(settings, port=self.port),
                on_loopback=ipaddress.ip_address(address[0]).is_loopback,
            )
        self._on_demand = app.state.on_demand
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            lifespan="off",
            http="h11",
            ws="none",
        )
        self._server = uvicorn.Server(config)
        self._stop_future: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=self._run,
            args=(listener,),
            name="compile_engine http",
            daemon=True,
        )
        self._is_stopping = threading.Event()
        self._preparing = threading.Thread(target=self._prepare_when_idle, name="compile_engine tables", daemon=True)
        _servers_by_port[self.port] = self
        self._thread.start()
        self._wait_until_started(listener)
        self._preparing.start()

    def _wait_until_started(self, listener: socket.socket) -> None:
        while not self._server.started:
            if not self._thread.is_alive():
                self.stop()
                listener.close()
                raise CompileEngineError(f"The server at {self.url} failed to start.")
            time.sleep(0.005)

    def _run(self, listener: socket.socket) -> None:
        with contextlib.closing(LogQueue()):
            run_server(self._server, listener, self._stop_future)
        if self._on_demand:
            self._on_demand.close()

    def _prepare_when_idle(self) -> None:
        """Does in the first quiet moment what would otherwise pause all streams at the first grammar."""
        deadline = time.monotonic() + _PREPARE_WITHIN_S
        while not self._is_stopping.wait(_IDLE_S):
            if not self._server.server_state.tasks or time.monotonic() > deadline:
                with contextlib.suppress(CompileEngineError), without_collections():  # the engine may have been closed
                    _prepare_for_grammars(self._client)
                return

    def stop(self) -> None:
        """Closes the port and ends the requests that are under way. The engine goes on."""
        self._server.should_exit = True
        self._server.force_exit = True
        self._stop_future.cancel()
        self._is_stopping.set()
        self._thread.join()
        if self._preparing.is_alive():
            self._preparing.join()
        if _servers_by_port.get(self.port) is self:
            del _servers_by_port[self.port]
        self._owner = None

    def run_until_signal(self) -> None:
        """Blocks until Ctrl-C or SIGTERM, and then stops the server.

        Ctrl-C stops it at once. SIGTERM closes the port, and lets the requests under way finish.
        """
        sigterm_times: list[float] = []

        def record_sigterm(*_: object) -> None:
            sigterm_times.append(time.monotonic())

        summary = f"{self._client.info.summary}, {self._client.compile_state}"
        banner = f"Serving {self._name} at {self.url}/v1 (Ctrl-C to stop): {summary}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(logging_to_stderr())
            stack.enter_context(_tuned_for_serving())
            stack.callback(self._client.stop_compiling)
            stack.callback(self.stop)
            if threading.current_thread() is threading.main_thread():
                previous_handler = signal.signal(signal.SIGTERM, record_sigterm)
                stack.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
            with contextlib.suppress(KeyboardInterrupt):
                with contextlib.suppress(OSError):  # a log on a full disk
                    print(banner, file=sys.stderr, flush=True)
                self._wait_until_drained(sigterm_times)

    def _wait_until_drained(self, sigterm_times: list[float]) -> None:
        """Returns when uvicorn has exited, at a second SIGTERM, or DRAIN_S after the first."""
        while self._thread.is_alive() and len(sigterm_times) < 2:
            if sigterm_times:
                if time.monotonic() > sigterm_times[0] + DRAIN_S:
                    return
                self._server.should_exit = True
            time.sleep(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = f"at {self.url}" if self._thread.is_alive() else "(stopped)"
        return f"<Server for {self._name!r} {state}>"


def _prepare_for_grammars(client: EngineClient) -> None:
    importlib.import_module("networkx")  # which the first schema with references needs
    info = client.info
    if info.replicas == 1 and (tokenizer := client.tokenizer(None)):
        prepare_for_grammars(tokenizer, info.vocab_size, info.end_tokens)


@contextlib.contextmanager
def _tuned_for_serving() -> Iterator[None]:
    """Tunes the allocator, the garbage collector and the GIL for a process that only serves.

    The event loop gives up the GIL at each socket call, and then waits a whole switch interval for
    any busy thread.
    """
    limit_malloc_arenas()
    with old_objects_frozen(), contextlib.ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL_S))
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another port."
        raise CompileEngineError(message) from None
    # Connections inherit this option. Without it, a token can wait 40 ms for the acknowledgment
    # of the token before it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
