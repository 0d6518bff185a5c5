"""This module starts the replicas, checks their health, replaces them, and keeps their adapters alike.

All of it runs in one event loop.
"""

import asyncio
import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

from compile_engine.engine.client import Gauges, TokenizeRequest
from compile_engine.engine.thread import CLOSED
from compile_engine.errors import CompileEngineError, ErrorInfo, first_line, unwrap
from compile_engine.executor.ray_cluster import ray
from compile_engine.frontend.local import LocalClient
from compile_engine.outputs import Stats
from compile_engine.replicas.actor import AdaptersSet, Loaded, Message, Replica, ReplicaLostError
from compile_engine.replicas.router import Router
from compile_engine.replicas.splitting import RequestPart

logger = logging.getLogger("compile_engine")
T = TypeVar("T")
_ATTEMPTS = 3  # so that a request which kills its replica does not go on for ever
_HEARTBEAT_S = 0.5
_HEARTBEAT_TIMEOUT_S = 60
_RESTART_S = 2
_WAIT_S = 120  # for any replica to be ready
_MAX_CONCURRENCY = 1 << 20  # a replica's engine has its own queue, so Ray must hold no call back
_COUNTERS = ("preemptions", "prefix_hit_tokens", "draft_tokens", "accepted_draft_tokens")
NONE_READY = "No replica is ready. Those that died are being replaced."


class ReplicaHandle:
    """A handle stands for one life of one replica. The replica's replacement gets a new handle."""

    def __init__(self, number: int, resources: Mapping[str, float], inherited: Counter[str]) -> None:
        """Starts the actor.

        Its counters go on from `inherited`, the counts of the replica's earlier lives.
        """
        self.number = number
        self.ready = False
        self.gauges = Gauges()
        self.counts = inherited
        self._inherited = inherited
        self._name = f"compile_engine-{uuid.uuid4().hex}"
        self._lost_reason: str | None = None
        actor_class = ray.remote(Replica).options(
            num_cpus=resources["CPU"], num_gpus=resources["GPU"], name=self._name, max_concurrency=_MAX_CONCURRENCY
        )
        self.actor: Any = actor_class.remote()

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
        """Raises ReplicaLostError for each way in which the replica can be gone."""
        try:
            yield
        except ray.exceptions.RayTaskError as error:  # an argument or a result could not be pickled
            raise CompileEngineError(f"A replica failed: {first_line(error.cause)}") from None
        except (ray.exceptions.RayError, ReplicaLostError) as error:
            self.retire(first_line(error))
            raise ReplicaLostError(self._lost_reason) from None

    def retire(self, reason: str) -> None:
        """Kills the replica, which ends all calls that wait for it."""
        if self._lost_reason is not None:
            return
        if self.ready and reason != CLOSED:
            logger.warning("Replica %d is out of service: %s", self.number, reason)
        self.ready = False
        self._lost_reason = reason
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

    async def start(self) -> Loaded:
        """Waits until all replicas are ready, and returns the first one's answer."""
        try:
            loaded, *_ = await asyncio.gather(*map(self._set_up, self.replicas))
        except ReplicaLostError as error:
            raise CompileEngineError(f"A replica did not start. Is compile_engine on every machine? {error}") from None
        self._monitors = [asyncio.create_task(self._monitor(replica.number)) for replica in self.replicas]
        return loaded

    def close(self) -> None:
        """Kills all replicas. Call it once the supervisor's event loop has ended."""
        for replica in self.replicas:
            replica.retire(CLOSED)

    async def _set_up(self, replica: ReplicaHandle) -> Loaded:
        loaded: Loaded = await replica.result(replica.actor.load.remote(*self._load_args))
        async with self._changing:
            await replica.result(replica.actor.set_adapters.remote(self._adapters))
            self._router.forget(replica.number)
            replica.ready = True
        self._became_ready.set()
        return loaded

    async def _monitor(self, number: int) -> None:
        """Checks one replica's heartbeat for ever, and replaces the replica whenever it is out of service."""
        while True:
            replica = self.replicas[number]
            try:
                if not replica.ready:
                    replica = ReplicaHandle(number, self._resources, replica.counts)
                    self.replicas[number] = replica
                    await self._set_up(replica)
                    logger.warning("Replica %d is back in service.", number)
                async with asyncio.timeout(_HEARTBEAT_TIMEOUT_S):
                    await replica.heartbeat()
                await asyncio.sleep(_HEARTBEAT_S)
            except Exception as error:
                level = logging.DEBUG if isinstance(error, ReplicaLostError) else logging.ERROR
                logger.log(level, "A replica: %r", error)
                replica.retire(first_line(error))
                await asyncio.sleep(_RESTART_S)

    async def _ready(self) -> list[ReplicaHandle]:
        """Returns the replicas that are in service, and waits for one if there is none."""
        try:
            async with asyncio.timeout(_WAIT_S):
                while not any(replica.ready for replica in self.replicas):
                    self._became_ready.clear()
                    await self._became_ready.wait()
        except TimeoutError:
            raise CompileEngineError(NONE_READY) from None
        return [replica for replica in self.replicas if replica.ready]

    async def _choose(self, adapter: str | None) -> ReplicaHandle:
        numbers = [replica.number for replica in await self._ready()]
        return self.replicas[self._router.choose(numbers, adapter)]

    async def run(self, part: RequestPart) -> AsyncGenerator[Message, None]:
        """Runs a part of a request on one replica.

        If that is lost before any output, the part goes to another.
        """
        has_output = False
        for attempt in range(1, _ATTEMPTS + 1):
            replica = await self._choose(part.adapter)
            stream = replica.actor.run.remote(part.request)
            try:
                with self._router.carrying(replica.number, part.adapter, part.num_sequences), replica.watching():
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

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        """Has one replica tokenize a prompt. If that is lost, another is asked."""
        for _ in range(_ATTEMPTS):
            replica = await self._choose(None)
            with contextlib.suppress(ReplicaLostError):
                return await replica.result(replica.actor.tokenize.remote(request))
        raise CompileEngineError(NONE_READY)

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

    async def set_adapter(self, name: str, reference: Any) -> AdaptersSet:
        """Gives all replicas an adapter's snapshot, or removes the adapter if `reference` is None."""
        for _ in range(_ATTEMPTS):
            await self._ready()  # without the lock, which a replica needs to come back
            async with self._changing:
                wanted = self._adapters | {name: reference}
                if reference is None:
                    del wanted[name]
                for replica in self.replicas:
                    if replica.ready:
                        with contextlib.suppress(ReplicaLostError):
                            return await self._set_adapters(replica, wanted)
        raise CompileEngineError(NONE_READY)

    async def _set_adapters(self, first: ReplicaHandle, adapters: dict[str, Any]) -> AdaptersSet:
        """Changes one replica's adapters before the others', so that a bad adapter changes nothing."""
        answer: AdaptersSet = await first.result(first.actor.set_adapters.remote(adapters))
        others = [replica for replica in self.replicas if replica.ready and replica is not first]
        await asyncio.gather(*(_follow(replica, adapters) for replica in others))
        self._adapters = adapters
        return answer


async def _follow(replica: ReplicaHandle, adapters: Mapping[str, Any]) -> None:
    try:
        await replica.result(replica.actor.set_adapters.remote(adapters))
    except CompileEngineError as error:  # its replacement catches up
        replica.retire(str(error))
