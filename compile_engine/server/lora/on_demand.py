"""Loads the adapters that requests name from the adapter root, and keeps the most recently used in memory."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from compile_engine.engine.client import EngineClient
from compile_engine.errors import (
    AdapterChangingError,
    AdapterError,
    CompileEngineError,
    ErrorInfo,
    RequestError,
    blaming,
)
from compile_engine.hf.files.versions import FileVersions, calling_it
from compile_engine.outputs import AdapterInfo
from compile_engine.server.lora.adapter_root import AdapterRoot
from compile_engine.server.metrics import Metrics

WRITING_S = 10.0  # after a change, for how long a folder that cannot be loaded is taken to be half written
_MAX_READS = 3
_FAILURE_STANDS_S = 0.5


@dataclass
class _Resident:
    info: AdapterInfo  # by its identity, we know that nobody has loaded another adapter under the name since
    version: FileVersions | None  # None once later files have failed to load
    users: int = 0
    is_leaving: bool = False  # it takes no new requests, since another adapter waits for its place


class _Failure(NamedTuple):
    """Why a folder could not be loaded. It answers the requests that follow closely, without another read."""

    version: FileVersions
    error: ErrorInfo
    at: float

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.at < _FAILURE_STANDS_S


class OnDemandAdapters:
    """Only the server's event loop touches it. An adapter that a request holds is never evicted."""

    def __init__(self, client: EngineClient, root: AdapterRoot | None, metrics: Metrics) -> None:
        """Without a root, it does nothing."""
        self._client = client
        self.root = root
        self._metrics = metrics
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # least recently used first
        self._superseded: list[_Resident] = []  # earlier versions, which requests still hold
        self._failures: dict[str, _Failure] = {}
        self._loading = asyncio.Lock()  # first come, first served
        self._released = asyncio.Event()
        self._reading: str | None = None  # the engine may have this one's new weights before we have recorded them

    def manages(self, name: str) -> bool:
        return name == self._reading or self.is_resident(name)

    def is_resident(self, name: str) -> bool:
        if (
            name in self._residents
            and name != self._reading
            and self._client.adapters.get(name) is not self._residents[name].info
        ):
            del self._residents[name]
        return name in self._residents

    @asynccontextmanager
    async def holding(self, names: Collection[str]) -> AsyncIterator[None]:
        """While it is entered, those of the names that the root has are loaded, as their files now are."""
        held: list[_Resident] = []
        try:
            if self.root and (own := [name for name in names if self._is_ours(name)]):
                await self._hold(self.root, own, held)
            yield
        finally:
            for resident in held:
                resident.users -= 1
                self._released.set()

    def _is_ours(self, name: str) -> bool:
        return name not in self._client.info.names and (self.manages(name) or name not in self._client.adapters)

    async def _hold(self, root: AdapterRoot, names: list[str], held: list[_Resident]) -> None:
        """All are taken at once or under the lock, so two mixes never wait for each other's places."""
        if len(names) > self._client.info.max_cpu_loras:
            with blaming("adapters"):
                raise RequestError(f"A mix of {len(names)} on-demand adapters needs max_cpu_loras={len(names)}.")
        versions = await asyncio.to_thread(lambda: [root.version(name) for name in names])
        if not any(versions) and not any(map(self.is_resident, names)):
            return
        if all(map(self._is_current, names, versions)):
            held += map(self._use, names)
            return
        async with self._loading:
            for name in names:
                version = await asyncio.to_thread(root.version, name)
                if self._is_ours(name) and not self._is_current(name, version):
                    # A client that leaves must not leave a load half recorded.
                    await _to_its_end(asyncio.ensure_future(self._load(root, name, version)))
                held += [self._use(name)] if self.is_resident(name) else []

    def _is_current(self, name: str, version: FileVersions | None) -> bool:
        resident = self._residents[name] if self.is_resident(name) else None
        return resident is not None and version is not None and resident.version == version and not resident.is_leaving

    def _use(self, name: str) -> _Resident:
        self._residents.move_to_end(name)
        self._residents[name].users += 1
        return self._residents[name]

    async def _load(self, root: AdapterRoot, name: str, version: FileVersions | None) -> None:
        if version is None:  # the request gets a 404
            if self.is_resident(name):
                await self._evict(name)
            return
        self._failures = {other: failure for other, failure in self._failures.items() if failure.is_recent}
        if name in self._failures and self._failures[name].version == version:
            raise self._failures[name].error.exception()
        await self._make_room(name)
        started = time.monotonic()
        try:
            self._reading = name
            version = await asyncio.to_thread(self._read_settled, root, name, version)
        except CompileEngineError as error:
            self._failures[name] = _Failure(version, ErrorInfo(str(error), type(error)), time.monotonic())
            self._record(name, None)
            if name in self._residents and not self._residents[name].users:
                await self._evict(name)
            raise
        finally:
            self._reading = None
        self._metrics.count_load(time.monotonic() - started)
        self._record(name, version)

    def _record(self, name: str, version: FileVersions | None) -> None:
        """Notes that the engine's adapter of this name is ours, and was read from this version of its files."""
        info = self._client.adapters.get(name)
        if info is None:  # a call in Python has just removed it
            return
        earlier = self._residents.get(name)
        if earlier and earlier.info is info:
            earlier.version = version
            return
        if earlier and earlier.users:
            self._superseded.append(earlier)
        self._residents[name] = _Resident(info, version)

    def _read_settled(self, root: AdapterRoot, name: str, version: FileVersions) -> FileVersions:
        """Reads again if the files changed meanwhile, as when an upload replaces them. Returns the version read."""
        for _ in range(_MAX_READS):
            problem = None
            try:
                self._read(root, name, Path(version.location))
            except AdapterError as error:
                problem = str(error)
            latest = root.version(name) or version
            if latest != version:
                version = latest
            elif problem is None:
                return version
            elif _has_just_changed(version):
                raise AdapterChangingError(f"{problem} Its files have just changed, and may still be being written.")
            else:
                raise AdapterError(problem)
        raise AdapterChangingError(f"The files of the adapter {name!r} keep changing while they are read.")

    def _read(self, root: AdapterRoot, name: str, folder: Path) -> None:
        with suppress(OSError):  # which reading it will name
            if not root.holds(folder):
                raise AdapterError(f"The adapter {name!r} has a link that leads outside the adapter root.")
        with calling_it(name, str(folder)):  # a client knows the name, and not the server's paths
            self._client.add_adapter(name, folder, None)

    async def _make_room(self, incoming: str) -> None:
        """Waits until one more adapter fits. Replaced versions count for as long as requests hold them."""
        while True:
            self._superseded = [resident for resident in self._superseded if resident.users]
            names = [name for name in list(self._residents) if self.is_resident(name)]
            staying = [name for name in names if name != incoming or self._residents[name].users]
            if len(staying) + len(self._superseded) < self._client.info.max_cpu_loras:
                break
            if idle := next((name for name in staying if not self._residents[name].users), None):
                await self._evict(idle)
                continue
            if staying:  # steady requests for the oldest could otherwise keep it forever
                self._residents[staying[0]].is_leaving = True
            self._released.clear()
            await self._released.wait()
        for resident in self._residents.values():
            resident.is_leaving = False

    async def _evict(self, name: str) -> None:
        self._residents[name].is_leaving = True
        with suppress(AdapterError):  # a client has just unloaded it
            await asyncio.to_thread(self._client.remove_adapter, name)
        self._residents.pop(name, None)
        self._metrics.count_eviction()

    def close(self) -> None:
        """Once the event loop has ended. Left in the engine, they would pass for adapters that were loaded by name."""
        for name in filter(self.is_resident, list(self._residents)):
            with suppress(CompileEngineError):
                self._client.remove_adapter(name)


def _has_just_changed(version: FileVersions) -> bool:
    changed_s = max(stamp.ctime_ns for stamp in version.stamps.values()) / 1e9
    return abs(time.time() - changed_s) < WRITING_S  # a file server's clock may be ahead of ours


async def _to_its_end(task: "asyncio.Future[None]") -> None:
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
