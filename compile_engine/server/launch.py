"""A server in a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import gc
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
from compile_engine.server.app import create_app
from compile_engine.server.http.deadlines import Deadlines
from compile_engine.server.http.event_loop import PriorityLoop
from compile_engine.server.http.logs import LogQueue, logging_to_stderr
from compile_engine.server.limits import DRAIN_S, KEEP_ALIVE_S
from compile_engine.server.settings import ServerSettings
from compile_engine.text.output_format import prepare_for_grammars

_SWEEP_S = 0.25
_SWITCH_INTERVAL_S = 0.0002

# By port. This keeps a server, and through it its engine, alive while nobody holds the handle.
_running: dict[int, "Server"] = {}


class Server:
    """It is listening at `url`, to which OpenAI clients add "/v1"."""

    def __init__(self, client: EngineClient, settings: ServerSettings, owner: object) -> None:
        host = settings.host
        port = settings.port
        if port in _running:
            _running[port].stop()  # a notebook's cell is being run again
        listener = _listen(host, port)
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._name = client.info.name
        self._owner = owner
        self._client = client
        if client.info.replicas == 1 and (tokenizer := client.tokenizer(None)):
            prepare_for_grammars(tokenizer, client.info.vocab_size, client.info.end_tokens)
        if settings.adapter_root:
            client.prepare_for_adapters()
        on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        app = create_app(client, dataclasses.replace(settings, port=self.port), on_loopback)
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
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()  # cancelled by `stop`
        self._thread = threading.Thread(target=self._run, args=(listener,), name="compile_engine http", daemon=True)
        _running[self.port] = self
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                self.stop()
                listener.close()
                raise CompileEngineError(f"The server at {self.url} failed to start.")
            time.sleep(0.005)

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            deadlines = Deadlines(self._server.server_state.connections)
            asyncio.get_running_loop().set_exception_handler(deadlines.handle_loop_error)
            serving = asyncio.create_task(self._server.serve([listener]))
            stopping = asyncio.wrap_future(self._stopping)
            while not serving.done() and not stopping.done():
                await asyncio.wait((serving, stopping), timeout=_SWEEP_S, return_when=asyncio.FIRST_COMPLETED)
                deadlines.enforce()
            stopping.cancel()
            # Requests end as they do when their clients leave. uvicorn would cancel them, and log each as a fault.
            while not serving.done():
                await asyncio.wait([serving], timeout=0.1)
                for connection in list(self._server.server_state.connections):
                    connection.transport.abort()
            if tasks := self._server.server_state.tasks:
                await asyncio.wait(tasks, timeout=5)

        with contextlib.closing(LogQueue()), asyncio.Runner(loop_factory=PriorityLoop) as runner:
            runner.run(serve())
        self._on_demand.close()

    def stop(self) -> None:
        """Closes the port and ends the requests that are under way. The engine goes on."""
        self._server.should_exit = self._server.force_exit = True
        self._stopping.cancel()
        self._thread.join()
        if _running.get(self.port) is self:
            del _running[self.port]
        self._owner = None

    def run_until_signal(self) -> None:
        """Ctrl-C stops at once. SIGTERM closes the port, and lets the requests that are under way finish."""
        terminated: list[float] = []
        summary = f"{self._client.info.summary}, {self._client.compile_state}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(logging_to_stderr())
            stack.enter_context(_short_pauses())
            stack.callback(self._client.stop_compiling)
            stack.callback(self.stop)
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, lambda *_: terminated.append(time.monotonic()))
                stack.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
            with contextlib.suppress(KeyboardInterrupt):
                with contextlib.suppress(OSError):  # a log on a full disk
                    print(
                        f"Serving {self._name} at {self.url}/v1 (Ctrl-C to stop): {summary}",
                        file=sys.stderr,
                        flush=True,
                    )
                while self._thread.is_alive() and len(terminated) < 2:
                    if terminated and time.monotonic() > terminated[0] + DRAIN_S:
                        break
                    self._server.should_exit |= bool(terminated)
                    time.sleep(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server for {self._name!r} {'at ' + self.url if self._thread.is_alive() else '(stopped)'}>"


@contextlib.contextmanager
def _short_pauses() -> Iterator[None]:
    """For a process that only serves. A full garbage collection over torch and transformers takes a fifth of a second.

    The event loop gives up the GIL at each socket call, and then waits a whole switch interval for any busy thread.
    """
    importlib.import_module("networkx")  # or the first schema with references does, and doubles what is not frozen
    with contextlib.ExitStack() as stack:
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_INTERVAL_S))
        yield


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another port."
        raise CompileEngineError(message) from None
    # Connections inherit it. Without it, a token can wait 40 ms for the acknowledgment of the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
