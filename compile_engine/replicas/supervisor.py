"""Starts the replicas, checks their health, replaces them, and keeps their adapters alike. In one event loop."""

import asyncio
import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

from compile_engine.engine.client import Gauges, ModelInfo, Request
from compile_engine.engine.core import CLOSED
from compile_engine.errors import CompileEngineError, ErrorInfo, first_line, unwrap
from compile_engine.executor.ray_cluster import ray
from compile_engine.frontend.local import LocalClient
from compile_engine.outputs import AdapterInfo, Stats
from compile_engine.replicas.actor import Message, Replica, ReplicaLostError
from compile_engine.replicas.router import Router

logger = logging.getLogger("compile_engine")
T = TypeVar("T")
_ATTEMPTS = 3  # so that a request which kills its replica does not go on for ever
_HEARTBEAT_S = 0.5
_HEARTBEAT_TIMEOUT_S = 60
_RESTART_S = 2
_WAIT_S = 120
_COUNTERS = ("preemptions", "prefix_hit_tokens")
NONE_READY = "No replica is ready. Those that died are being replaced."


class ReplicaHandle:
    """One life of one replica. Its replacement gets a new handle."""

    def __init__(self, number: int, resources: Mapping[str, float], inherited: Counter[str]) -> None:
        """Its counters go on from `inherited`, the counts of its earlier lives."""
        self.number = number
        self.ready = False
        self.gauges = Gauges()
        self.counts = inherited
        self._inherited = inherited
        self._name = f"compile_engine-{uuid.uuid4().hex}"
        self._lost: str | None = None
        options = {"num_cpus": resources["CPU"], "num_gpus": resources["GPU"], "name": self._name}
        self.actor: Any = ray.remote(Replica).options(**options, max_concurrency=1 << 20).remote()  # it has the queue

    async def result(self, call: Awaitable[T | ErrorInfo]) -> T:
        with self.watching():
            return unwrap(await call)

    async def heartbeat(self) -> None:
        self.gauges = await self.result(self.actor.heartbeat.remote())
        self._note_counts(self.gauges)

    async def stats(self) -> Stats:
        stats: Stats = await self.result(self.actor.call.remote(LocalClient.stats))
        self._note_counts(stats)
        return stats

    def _note_counts(self, report: Gauges | Stats) -> None:
        """Keeps the higher of each count, since reports may overtake each other."""
        reported = Counter({name: getattr(report, name) for name in _COUNTERS})
        self.counts = self.counts | (self._inherited + reported)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raises ReplicaLostError for each way in which it can be gone."""
        try:
            yield
        except ray.exceptions.RayTaskError as error:  # an argument or a result could not be pickled
            raise CompileEngineError(f"A replica failed: {first_line(error.cause)}") from None
        except (ray.exceptions.RayError, ReplicaLostError) as error:
            self.retire(first_line(error))
            raise ReplicaLostError(self._lost) from None

    def retire(self, reason: str) -> None:
        """Kills it, which ends all calls that wait for it."""
        if self._lost is not None:
            return
        if self.ready and reason != CLOSED:
            logger.warning("Replica %d is out of service: %s", self.number, reason)
        self.ready = False
        self._lost = reason
        self.gauges = Gauges()
        ray.kill(self.actor)
        with contextlib.suppress(ValueError):  # if its ranks are on Ray, their placement group has its name
            ray.util.remove_placement_group(ray.util.get_placement_group(self._name))


class ReplicaSupervisor:
    def __init__(self, count: int, resources: Mapping[str, float], load_args: tuple[Any, ...], max_loras: int) -> None:
        self._resources = resources
        self._load_args = load_args
        self._router = Router(count, max_loras)
        self.replicas = [ReplicaHandle(number, resources, Counter()) for number in range(count)]
        self._adapters: dict[str, Any] = {}  # references to snapshots
        self._changing = asyncio.Lock()
        self._became_ready = asyncio.Event()

    async def start(self) -> tuple[ModelInfo, list[str]]:
        """With a replica's warnings."""
        try:
            info, *_ = await asyncio.gather(*map(self._set_up, self.replicas))
        except ReplicaLostError as error:
            raise CompileEngineError(f"A replica did not start. Is compile_engine on every machine? {error}") from None
        self._monitors = [asyncio.create_task(self._monitor(replica.number)) for replica in self.replicas]
        return info

    def close(self) -> None:
        """Once its event loop has ended."""
        for replica in self.replicas:
            replica.retire(CLOSED)

    async def _set_up(self, replica: ReplicaHandle) -> tuple[ModelInfo, list[str]]:
        info: tuple[ModelInfo, list[str]] = await replica.result(replica.actor.load.remote(*self._load_args))
        async with self._changing:
            await replica.result(replica.actor.set_adapters.remote(self._adapters))
            self._router.forget(replica.number)
            replica.ready = True
        self._became_ready.set()
        return info

    async def _monitor(self, number: int) -> None:
        while True:
            replica = self.replicas[number]
            try:
                if not replica.ready:
                    replica = self.replicas[number] = ReplicaHandle(number, self._resources, replica.counts)
                    await self._set_up(replica)
                    logger.warning("Replica %d is back in service.", number)
                async with asyncio.timeout(_HEARTBEAT_TIMEOUT_S):
                    await replica.heartbeat()
                await asyncio.sleep(_HEARTBEAT_S)
            except Exception as error:
                logger.log(
                    logging.DEBUG if isinstance(error, ReplicaLostError) else logging.ERROR, "A replica: %r", error
                )
                replica.retire(first_line(error))
                await asyncio.sleep(_RESTART_S)

    async def _ready(self) -> list[ReplicaHandle]:
        try:
            async with asyncio.timeout(_WAIT_S):
                while not any(replica.ready for replica in self.replicas):
                    self._became_ready.clear()
                    await self._became_ready.wait()
        except TimeoutError:
            raise CompileEngineError(NONE_READY) from None
        return [replica for replica in self.replicas if replica.ready]

    async def run(self, request: Request, adapter: str | None, sequences: int) -> AsyncGenerator[Message, None]:
        """If its replica is lost before it has given any output, the request goes to another."""
        has_output = False
        for attempt in range(1, _ATTEMPTS + 1):
            replica = self.replicas[self._router.choose((ready.number for ready in await self._ready()), adapter)]
            stream = replica.actor.run.remote(request)
            try:
                with self._router.carrying(replica.number, adapter, sequences), replica.watching():
                    async for reference in stream:
                        message = unwrap(await reference)
                        has_output |= bool(message.outputs)
                        yield message
                return
            except ReplicaLostError as error:
                if has_output or attempt == _ATTEMPTS:
                    raise CompileEngineError(f"Replica {replica.number} died during the request: {error}") from None
            except (asyncio.CancelledError, GeneratorExit):
                ray.cancel(stream)
                raise

    def counts(self) -> dict[str, int]:
        """Sums each counter over all replicas, dead ones included, so that it never goes back."""
        return {name: sum(replica.counts[name] for replica in self.replicas) for name in _COUNTERS}

    async def call_all(self, function: Callable[[LocalClient], T]) -> list[T]:
        """Runs the function on the engine of each replica that is in service."""
        return await self.ask_all(lambda replica: replica.result(replica.actor.call.remote(function)))

    async def ask_all(self, ask: Callable[[ReplicaHandle], Awaitable[T]]) -> list[T]:
        """Returns the answers of the replicas that are in service, and stay so."""
        results = await asyncio.gather(*map(ask, await self._ready()), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, ReplicaLostError):
                raise result
        return [result for result in results if not isinstance(result, BaseException)]

    async def set_adapter(self, name: str, reference: Any) -> tuple[Mapping[str, AdapterInfo], list[str]]:
        """Or removes it, for None. One replica tries it first, so a bad one changes nothing."""
        for _ in range(_ATTEMPTS):
            await self._ready()  # without the lock, which a replica needs to come back
            async with self._changing:
                wanted = {key: held for key, held in (self._adapters | {name: reference}).items() if held is not None}
                for first in (replica for replica in self.replicas if replica.ready):
                    with contextlib.suppress(ReplicaLostError):
                        infos: Any = await first.result(first.actor.set_adapters.remote(wanted))
                        others = (other for other in self.replicas if other.ready and other is not first)
                        await asyncio.gather(*(_follow(other, wanted) for other in others))
                        self._adapters = wanted
                        return infos
        raise CompileEngineError(NONE_READY)


async def _follow(replica: ReplicaHandle, adapters: Mapping[str, Any]) -> None:
    try:
        await replica.result(replica.actor.set_adapters.remote(adapters))
    except CompileEngineError as error:  # its replacement catches up
        replica.retire(str(error))
