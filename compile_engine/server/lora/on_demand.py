"""This module loads adapters from the adapter root when requests name them.

The most recently used stay in memory.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from compile_engine.engine.client import EngineClient
from compile_engine.errors import AdapterChangingError, AdapterError, CompileEngineError, ErrorInfo, RequestError
from compile_engine.hf.files.versions import FileVersions, calling_it
from compile_engine.outputs import AdapterInfo
from compile_engine.server.lora.adapter_root import AdapterRoot
from compile_engine.server.metrics import Metrics
from compile_engine.validation import blaming

# For this long after a change, a folder that cannot be loaded is taken to be half written.
WRITING_S = 10.0
_MAX_READS = 3
_FAILURE_CACHE_S = 0.5


@dataclass
class _Resident:
    """A resident is an on-demand adapter that is in the engine's memory."""

    # While the engine has this very object, nobody has loaded another adapter under the name.
    info: AdapterInfo
    version: FileVersions | None  # None once later files have failed to load
    num_users: int = 0
    is_leaving: bool = False  # it takes no new requests, since another adapter waits for its place


class _Failure(NamedTuple):
    """A failed load also answers the requests that follow it closely, without another read."""

    version: FileVersions
    error: ErrorInfo
    failed_at: float

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.failed_at < _FAILURE_CACHE_S


class OnDemandAdapters:
    """Loads and evicts the adapters of a root. It never evicts one that a request holds.

    Only the server's event loop touches it.
    """

    def __init__(self, client: EngineClient, root: AdapterRoot, metrics: Metrics) -> None:
        self._client = client
        self.root = root
        self._metrics = metrics
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # least recently used first
        self._superseded: list[_Resident] = []  # earlier versions, which requests still hold
        self._failures: dict[str, _Failure] = {}
        self._load_lock = asyncio.Lock()  # first come, first served
        self._released = asyncio.Event()
        # The engine may have this adapter's new weights before they are recorded here.
        self._name_being_read: str | None = None

    def manages(self, name: str) -> bool:
        return name == self._name_being_read or self._is_resident(name)

    def _is_resident(self, name: str) -> bool:
        """Says whether the name is a resident's. It forgets one that a call has replaced or removed."""
        resident = self._residents.get(name)
        if resident is None:
            return False
        if name == self._name_being_read or self._client.adapters.get(name) is resident.info:
            return True
        del self._residents[name]
        return False

    @asynccontextmanager
    async def holding(self, names: Collection[str]) -> AsyncIterator[None]:
        """Keeps the named adapters of the root loaded, in the version that their files now have."""
        held: list[_Resident] = []
        try:
            on_demand_names = [name for name in names if self._may_load(name)]
            if on_demand_names:
                await self._hold(on_demand_names, held)
            yield
        finally:
            for resident in held:
                resident.num_users -= 1
                self._released.set()

    def _may_load(self, name: str) -> bool:
        """Says whether the name is neither the model's nor that of an adapter loaded by name."""
        if name in self._client.info.names:
            return False
        return self.manages(name) or name not in self._client.adapters

    async def _hold(self, names: list[str], held: list[_Resident]) -> None:
        """Appends each adapter to `held` as it is taken, so that the caller can release it.

        All are taken at once or under the lock, so two mixes never wait for each other's places.
        """
        if len(names) > self._client.info.max_cpu_loras:
            message = f"A mix of {len(names)} on-demand adapters needs max_cpu_loras={len(names)}."
            with blaming("adapters"):
                raise RequestError(message)
        versions = await asyncio.to_thread(lambda: [self.root.version(name) for name in names])
        if not any(versions) and not any(self._is_resident(name) for name in names):
            return
        if all(map(self._is_current, names, versions)):
            for name in names:
                held.append(self._use(name))
            return

        async with self._load_lock:
            for name in names:
                version = await asyncio.to_thread(self.root.version, name)
                if self._may_load(name) and not self._is_current(name, version):
                    # A client that leaves must not leave a load half recorded.
                    await _finish_even_if_cancelled(asyncio.ensure_future(self._load(name, version)))
                if self._is_resident(name):
                    held.append(self._use(name))

    def _is_current(self, name: str, version: FileVersions | None) -> bool:
        if not self._is_resident(name) or version is None:
            return False
        resident = self._residents[name]
        return resident.version == version and not resident.is_leaving

    def _use(self, name: str) -> _Resident:
        self._residents.move_to_end(name)
        resident = self._residents[name]
        resident.num_users += 1
        return resident

    async def _load(self, name: str, version: FileVersions | None) -> None:
        if version is None:  # the folder is gone, and the request gets a 404
            if self._is_resident(name):
                await self._evict(name)
            return
        self._raise_recent_failure(name, version)
        await self._make_room(name)

        started_at = time.monotonic()
        try:
            self._name_being_read = name
            loaded_version = await asyncio.to_thread(self._read_until_unchanged, name, version)
        except CompileEngineError as error:
            error_info = ErrorInfo(str(error), type(error))
            self._failures[name] = _Failure(version, error_info, failed_at=time.monotonic())
            self._record(name, version=None)
            if name in self._residents and not self._residents[name].num_users:
                await self._evict(name)
            raise
        finally:
            self._name_being_read = None
        self._metrics.count_load(time.monotonic() - started_at)
        self._record(name, loaded_version)

    def _raise_recent_failure(self, name: str, version: FileVersions) -> None:
        self._failures = {key: failure for key, failure in self._failures.items() if failure.is_recent}
        failure = self._failures.get(name)
        if failure and failure.version == version:
            raise failure.error.exception()

    def _record(self, name: str, version: FileVersions | None) -> None:
        """Notes that the engine's adapter of this name is a resident, read from this version."""
        info = self._client.adapters.get(name)
        if info is None:  # a call in Python has just removed it
            return
        earlier = self._residents.get(name)
        if earlier and earlier.info is info:
            earlier.version = version
            return
        if earlier and earlier.num_users:
            self._superseded.append(earlier)
        self._residents[name] = _Resident(info, version)

    def _read_until_unchanged(self, name: str, version: FileVersions) -> FileVersions:
        """Loads the adapter into the engine, and returns the version that it read.

        It reads again if another process changed the files meanwhile.
        """
        for _ in range(_MAX_READS):
            problem = None
            with self.root.replacement_lock:
                version = self.root.version(name) or version
                try:
                    self._read(name, Path(version.location))
                except AdapterError as error:
                    problem = str(error)
                latest = self.root.version(name) or version
            if latest != version:
                version = latest
                continue
            if problem is None:
                return version
            if _has_just_changed(version):
                raise AdapterChangingError(f"{problem} Its files have just changed, and may still be being written.")
            raise AdapterError(problem)
        raise AdapterChangingError(f"The files of the adapter {name!r} keep changing while they are read.")

    def _read(self, name: str, folder: Path) -> None:
        with suppress(OSError):  # reading the adapter meets the same error, and names it
            if not self.root.contains(folder):
                raise AdapterError(f"The adapter {name!r} has a link that leads outside the adapter root.")
        with calling_it(name, str(folder)):  # a client knows the name, and not the server's paths
            self._client.add_adapter(name, folder, None)

    async def _make_room(self, incoming: str) -> None:
        """Waits until one more adapter fits. A replaced version counts while requests hold it."""
        while True:
            self._superseded = [resident for resident in self._superseded if resident.num_users]
            staying = self._names_staying_beside(incoming)
            if len(staying) + len(self._superseded) < self._client.info.max_cpu_loras:
                break
            idle = next((name for name in staying if not self._residents[name].num_users), None)
            if idle:
                await self._evict(idle)
                continue
            if staying:  # steady requests for the oldest could otherwise keep it forever
                self._residents[staying[0]].is_leaving = True
            self._released.clear()
            await self._released.wait()
        for resident in self._residents.values():
            resident.is_leaving = False

    def _names_staying_beside(self, incoming: str) -> list[str]:
        """Lists the residents, oldest first, but for an unused version that `incoming` replaces."""
        names = self._resident_names()
        return [name for name in names if name != incoming or self._residents[name].num_users]

    def _resident_names(self) -> list[str]:
        return [name for name in list(self._residents) if self._is_resident(name)]

    async def _evict(self, name: str) -> None:
        self._residents[name].is_leaving = True
        with suppress(AdapterError):  # a client has just unloaded it
            await asyncio.to_thread(self._client.remove_adapter, name)
        self._residents.pop(name, None)
        self._metrics.count_eviction()

    def close(self) -> None:
        """Removes all residents from the engine. Call it once the event loop has ended.

        Left in the engine, they would pass for adapters that were loaded by name.
        """
        for name in list(self._residents):
            if self._is_resident(name):
                with suppress(CompileEngineError):
                    self._client.remove_adapter(name)


def _has_just_changed(version: FileVersions) -> bool:
    changed_at_s = max(stamp.ctime_ns for stamp in version.stamps.values()) / 1e9
    return abs(time.time() - changed_at_s) < WRITING_S  # a file server's clock may be ahead of ours


async def _finish_even_if_cancelled(task: "asyncio.Future[None]") -> None:
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
