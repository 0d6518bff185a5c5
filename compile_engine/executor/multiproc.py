"""This executor runs its workers in processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch

from compile_engine.errors import RequestError
from compile_engine.executor import numa
from compile_engine.executor.remote import RankDiedError, RemoteExecutor
from compile_engine.executor.worker_process import Placement, Rendezvous
from compile_engine.runner.threads import thread_count

_DYING_S = 0.5


class MultiprocExecutor(RemoteExecutor):
    """The processes end when this one does. multiprocessing is not used: it would run the user's script in each."""

    def __init__(self, ranks: int) -> None:
        super().__init__(ranks)
        self._folder = tempfile.TemporaryDirectory(prefix="compile_engine-ranks-")
        self._closing = False
        self._watcher: threading.Thread | None = None
        self._connections: list[Connection] = []
        self._lifelines: list[socket.socket] = []
        self.processes: list[subprocess.Popen[bytes]] = []

    def _launch(self, device: str) -> list[Placement]:
        first = torch.device(device)
        devices = ["cpu"] * self.ranks
        nodes = numa.cpus_by_node()
        if first.type == "cuda":
            nodes = []  # a GPU's rank would belong on the node that its card is wired to
            devices = [f"cuda:{first.index + rank}" for rank in range(self.ranks)]
            if first.index + self.ranks > torch.cuda.device_count():
                raise RequestError(f"{self.ranks} ranks need {devices[-1]}, which is not there.")
        threads = max(thread_count() // self.ranks, 1)
        for cpus in numa.cpus_by_rank(self.ranks, nodes):
            with numa.running_on(cpus):
                self._spawn(threads)
        rendezvous = Rendezvous(file=os.path.join(self._folder.name, "store"))
        return [Placement(rendezvous, rendezvous.host, rank_device, threads) for rank_device in devices]

    def _spawn(self, threads: int) -> None:
        channel, far_channel = socket.socketpair()
        lifeline, far_lifeline = socket.socketpair()
        self._connections.append(Connection(channel.detach()))
        self._lifelines.append(lifeline)
        with far_channel, far_lifeline:
            ends = (far_channel.fileno(), far_lifeline.fileno())
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(threads), "TQDM_DISABLE": "1"}
            command = [sys.executable, "-P", "-m", "compile_engine.executor.worker_process", *map(str, ends)]
            # In a session of its own, since Ctrl-C is for the engine's process to handle.
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=ends, start_new_session=True, env=env)
            self.processes.append(child)

    def _exchange(self, messages: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
        try:
            for connection, message in zip(self._connections, messages, strict=True):
                connection.send_bytes(message)
            pending: dict[Any, int] = {connection: rank for rank, connection in enumerate(self._connections)}
            while pending:
                for ready in wait(list(pending)):
                    rank = pending.pop(ready)
                    yield rank, self._connections[rank].recv_bytes()
        except (EOFError, OSError):
            raise RankDiedError(self._death() or "The connection to a rank was lost.") from None

    def _death(self) -> str | None:
        deadline = time.monotonic() + _DYING_S
        while time.monotonic() < deadline:
            for rank, process in enumerate(self.processes):
                if (status := process.poll()) is not None:
                    cause = f"status {status}" if status >= 0 else signal.Signals(-status).name
                    hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
                    return f"Rank {rank} (process {process.pid}) died with {cause}.{hint}"
            time.sleep(0.01)
        return None

    def watch(self, on_death: Callable[[str], None]) -> None:
        def run() -> None:
            wait(self._lifelines)
            if not self._closing and (reason := self._death()):
                on_death(reason)

        self._watcher = threading.Thread(target=run, name="compile_engine ranks", daemon=True)
        self._watcher.start()

    def activity(self) -> object:
        """Returns the counters of each rank's main thread alone, since gloo's wakes even when nothing happens."""
        with suppress(psutil.Error):
            return [_main_thread_counters(psutil.Process(process.pid)) for process in self.processes]
        return None

    def interrupt(self) -> None:
        self._closing = True
        for process in self.processes:
            with suppress(ProcessLookupError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started

    def close(self) -> None:
        """Kills the ranks. They hold nothing that is worth an orderly end, and may be blocked in a collective."""
        self.interrupt()
        for process in self.processes:
            process.wait()
        if self._watcher:
            self._watcher.join()
        for connection, lifeline in zip(self._connections, self._lifelines, strict=True):
            connection.close()
            lifeline.close()
        self._folder.cleanup()


def _main_thread_counters(process: psutil.Process) -> object:
    main_thread = min(process.threads(), key=lambda thread: thread.id != process.pid)
    return process.num_ctx_switches(), main_thread
