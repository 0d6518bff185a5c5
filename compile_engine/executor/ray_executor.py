"""This executor runs its workers as Ray actors, on one machine or several."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from compile_engine.errors import CompileEngineError, first_line
from compile_engine.executor.ray_cluster import joined, ray, resources
from compile_engine.executor.remote import RankDiedError, RemoteExecutor
from compile_engine.executor.worker_process import Placement, WorkerProcess

_PLACING_S = 60
_DYING_S = 2
_POLL_S = 0.1


class _Actor(WorkerProcess):
    _cpu_clock: int | None = None  # of the thread that is in a call

    def handle(self, message: bytes) -> bytes:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            return super().handle(message)
        finally:
            self._cpu_clock = None

    def activity(self) -> int | None:
        clock = self._cpu_clock  # once, since the other thread clears it
        return time.clock_gettime_ns(clock) if clock else None

    def host(self) -> str:
        return ray.util.get_node_ip_address()

    def live(self) -> None:
        """This never returns, so waiting for it is waiting for the actor's death."""
        threading.Event().wait()


def _do_nothing(process: WorkerProcess) -> None:
    pass


class RayExecutor(RemoteExecutor):
    """Ray ends the actors when this process does."""

    def __init__(self, ranks: int, address: str | None) -> None:
        super().__init__(ranks)
        self._address = address
        self._actors: list[Any] = []
        self._lives: list[Any] = []
        self._stack = contextlib.ExitStack()
        self._closing = threading.Event()
        self._probing = threading.RLock()

    def _launch(self, device: str) -> list[Placement]:
        self._stack.enter_context(joined(self._address))
        device = "cpu" if device == "cpu" else "cuda:0"  # Ray shows each actor its own GPU
        needs = resources(self.ranks, int(device != "cpu"))
        options = {"num_cpus": needs["CPU"], "num_gpus": needs["GPU"], "max_concurrency": 3}
        for placement in self._placement_options(needs):
            self._actors.append(ray.remote(_Actor).options(**options, **placement).remote())
            self._stack.callback(ray.kill, self._actors[-1])
        self._lives = [actor.live.remote() for actor in self._actors]
        try:
            hosts = ray.get([actor.host.remote() for actor in self._actors])
        except ray.exceptions.RayError as error:
            raise CompileEngineError(f"A rank did not start. Is compile_engine on every machine? {error}") from None
        listen = partial(WorkerProcess.listen, host=hosts[0])
        rendezvous = self.call([listen] + [_do_nothing] * (self.ranks - 1))[0]
        threads = max(int(needs["CPU"]), 1)
        return [Placement(rendezvous, host, device, threads) for host in hosts]

    def _placement_options(self, needs: dict[str, float]) -> list[dict[str, Any]]:
        """Places the ranks on as few machines as possible, since they all-reduce twice a layer."""
        bundle = {name: amount for name, amount in needs.items() if amount}
        if not bundle:
            return [{}] * self.ranks
        # Named after the replica that it is for, if any, so that its supervisor can remove it.
        context = ray.get_runtime_context()
        actor_name = context.get_actor_name() if context.get_actor_id() else None
        name = actor_name if actor_name and actor_name.startswith("compile_engine-") else ""
        group = ray.util.placement_group([bundle] * self.ranks, "PACK", name)
        self._stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(_PLACING_S):
            raise CompileEngineError(f"Ray found no place for {self.ranks} ranks with {bundle} in {_PLACING_S} s.")
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        return [{"scheduling_strategy": strategy(group, rank)} for rank in range(self.ranks)]

    def _exchange(self, messages: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
        pending = {actor.handle.remote(messages[rank]): rank for rank, actor in enumerate(self._actors)}
        while pending:
            (ready,), _ = ray.wait(list(pending))
            rank = pending.pop(ready)
            try:
                response = ray.get(ready)
            except ray.exceptions.RayError as error:
                raise RankDiedError(f"Rank {rank} died: {first_line(error)}") from None
            yield rank, response

    def _death(self, seconds: float = _DYING_S) -> str | None:
        for life in ray.wait(self._lives, timeout=seconds)[0]:
            try:
                ray.get(life)
            except ray.exceptions.RayError as error:
                return f"Rank {self._lives.index(life)} died: {first_line(error)}"
        return None

    def watch(self, on_death: Callable[[str], None]) -> None:
        def run() -> None:
            while not self._closing.wait(_POLL_S):
                if reason := self._death(0):
                    on_death(reason)
                    return

        watcher = threading.Thread(target=run, name="compile_engine ranks", daemon=True)
        watcher.start()
        self._stack.callback(watcher.join)

    def activity(self) -> object:
        """A rank that does not answer counts as idle."""
        with contextlib.suppress(ray.exceptions.RayError), self._probing:
            if not self._closing.is_set():  # a call would start Ray again
                asked = [actor.activity.remote() for actor in self._actors]
                ready, _ = ray.wait(asked, num_returns=len(asked), timeout=_POLL_S * 5)
                return ray.get(ready) or "silent"
        return "gone"

    def interrupt(self) -> None:
        with self._probing:
            if not self._closing.is_set():
                for actor in self._actors:
                    ray.kill(actor)

    def close(self) -> None:
        with self._probing:
            self._closing.set()
        self._stack.close()
