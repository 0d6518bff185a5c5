"""Loads the adapters that requests name from the adapter root, and keeps the most recently used in memory."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compile_engine.engine.client import EngineClient
from compile_engine.errors import AdapterError, CompileEngineError, RequestError, blaming
from compile_engine.lora.checkpoint import CONFIG
from compile_engine.outputs import AdapterInfo
from compile_engine.server.adapter_root import AdapterRoot
from compile_engine.server.metrics import Metrics

logger = logging.getLogger("compile_engine.server")
_MAX_READS = 3


@dataclass
class _Resident:
    info: AdapterInfo  # by its identity, we know that nobody has loaded another adapter under the name since
    version: Any  # of the files that were last tried, whether or not they could be read
    users: int = 0
    is_leaving: bool = False  # it takes no new requests, since another adapter waits for its place


class OnDemandAdapters:
    """Only the server's event loop touches it. An adapter that a request holds is never evicted."""

    def __init__(self, client: EngineClient, root: AdapterRoot | None, metrics: Metrics) -> None:
        """Without a root, it does nothing."""
        self._client, self.root, self._metrics = client, root, metrics
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # least recently used first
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

    def _is_current(self, name: str, version: Any) -> bool:
        resident = self._residents[name] if self.is_resident(name) else None
        return resident is not None and resident.version == version and not resident.is_leaving

    def _use(self, name: str) -> _Resident:
        self._residents.move_to_end(name)
        self._residents[name].users += 1
        return self._residents[name]

    async def _load(self, root: AdapterRoot, name: str, version: Any) -> None:
        if version is None:  # the request gets a 404
            return await self._evict(name) if self.is_resident(name) else None
        if not self.is_resident(name):
            if not any(file == CONFIG or file.startswith("adapter_model.") for file, *_ in version[1]):
                return None
            await self._make_room()
        started, self._reading = time.monotonic(), name
        try:
            version = await asyncio.to_thread(self._read_settled, root, name, version)
        except AdapterError as error:
            if self.is_resident(name):
                self._residents[name].version = version
                logger.warning("An adapter's new files cannot be read, so its earlier weights stay.")
                raise AdapterError(
                    f"{error} Until its files change again, {name!r} keeps its earlier weights."
                ) from None
            raise
        finally:
            self._reading = None
        self._metrics.count_load(time.monotonic() - started)
        if info := self._client.adapters.get(name):  # unless a call in Python has just removed it
            resident = self._residents.setdefault(name, _Resident(info, version))
            resident.info, resident.version = info, version
        return None

    def _read_settled(self, root: AdapterRoot, name: str, version: Any) -> Any:
        """Reads again if the files changed meanwhile, as when an upload replaces them. Returns the version read."""
        for _ in range(_MAX_READS - 1):
            try:
                self._read(root, name, version[0])
            except AdapterError:
                if root.version(name) in (version, None):
                    raise
            else:
                if root.version(name) in (version, None):
                    return version
            version = root.version(name) or version
        self._read(root, name, version[0])
        return version

    def _read(self, root: AdapterRoot, name: str, folder: Path) -> None:
        with suppress(OSError):  # which reading it will name
            if not root.holds(folder):
                raise AdapterError(f"The adapter {name!r} has a link that leads outside the adapter root.")
        try:
            self._client.add_adapter(name, folder, None)
        except AdapterError as error:  # a client knows the name, and not the server's paths
            raise AdapterError(str(error).replace(str(folder), name)) from None

    async def _make_room(self) -> None:
        while len(names := [*filter(self.is_resident, list(self._residents))]) >= self._client.info.max_cpu_loras:
            if idle := next((name for name in names if not self._residents[name].users), None):
                await self._evict(idle)
            else:  # steady requests for the oldest could otherwise keep it forever
                self._residents[names[0]].is_leaving = True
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


async def _to_its_end(task: "asyncio.Future[None]") -> None:
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
