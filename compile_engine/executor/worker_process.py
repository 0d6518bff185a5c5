"""A worker process is the far end of a remote executor, and runs its pickled calls. This module is also its program."""

import datetime
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
import torch
from torch import distributed

from compile_engine.cache.store import Cache
from compile_engine.compiler.loader import WorkerConfig
from compile_engine.errors import capture_error
from compile_engine.executor.worker import Worker
from compile_engine.runner.communicator import Communicator

# The ranks read their weights at different speeds before the rendezvous. A rank that dies is noticed at once.
_TIMEOUT = datetime.timedelta(minutes=30)


class Rendezvous(NamedTuple):
    """The ranks find each other here: in a file, or at the first rank's port."""

    file: str = ""
    host: str = "127.0.0.1"
    port: int = 0


class Placement(NamedTuple):
    """A placement says where one rank runs."""

    rendezvous: Rendezvous
    host: str
    device: str
    threads: int


class WorkerProcess:
    worker: Worker

    def handle(self, message: bytes) -> bytes:
        """Calls a pickled function with this object, and returns its pickled result or ErrorInfo."""
        return pickle.dumps(capture_error(lambda: pickle.loads(message)(self), "A worker failed"))

    def listen(self, host: str) -> Rendezvous:
        """Listens for the other ranks on this address alone. Left to itself, torch would listen on all."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return Rendezvous(host=host, port=self._listener.getsockname()[1])

    def start(self, config: WorkerConfig, placement: Placement) -> None:
        torch.set_num_threads(placement.threads)
        device = torch.device(placement.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if config.communicator.world_size > 1:
            self._join(config.communicator, placement, device)
        self.worker = Worker(config, Cache())

    def _join(self, communicator: Communicator, placement: Placement, device: torch.device) -> None:
        # Otherwise they would take the address of the machine's name, even for ranks that all run here.
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == placement.host for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        rendezvous = placement.rendezvous
        rank = communicator.rank
        world_size = communicator.world_size
        store: distributed.Store
        if rendezvous.file:
            store = distributed.FileStore(rendezvous.file, world_size)
        else:
            store = distributed.TCPStore(
                rendezvous.host,
                rendezvous.port,
                world_size,
                is_master=rank == 0,
                timeout=_TIMEOUT,
                master_listen_fd=self._listener.detach() if rank == 0 else None,
            )
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function with the worker. A tensor comes back on the host, since the engine may have no device."""
        result = function(self.worker, *args, **kwargs)
        return result.cpu() if isinstance(result, torch.Tensor) else result


def main(channel: int, lifeline: int) -> None:
    def leave_with_the_engine() -> None:
        os.read(lifeline, 1)  # nothing is ever written, so this returns when the engine's process is gone
        os.killpg(0, signal.SIGKILL)  # with any compiler that it has started

    # A service manager sends it to every process, and the engine needs its ranks to drain. Compilers would inherit
    # SIG_IGN.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    threading.Thread(target=leave_with_the_engine, daemon=True).start()
    connection = Connection(channel)
    process = WorkerProcess()
    try:
        while True:
            connection.send_bytes(process.handle(connection.recv_bytes()))
    except (EOFError, OSError):
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
