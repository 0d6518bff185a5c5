"""This module has the client for `data_parallel_size`, which spreads each request over the replicas."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import threading
import time
import warnings
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from compile_engine.config import EngineConfig
from compile_engine.console import stage
from compile_engine.engine.client import (
    EngineClient,
    EngineSnapshot,
    Gauges,
    Output,
    QueryStats,
    Request,
    SequenceStats,
    Submission,
    TokenizeRequest,
)
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.engine.streams import Deliver, areceive, receive
from compile_engine.engine.thread import CLOSED, FORKED, OWN_THREAD
from compile_engine.errors import (
    AdapterError,
    CompileEngineError,
    ErrorInfo,
    HubUnavailableError,
    ModelNotFoundError,
    RequestError,
    first_line,
)
from compile_engine.executor.ray_cluster import device_in_cluster, joined, ray, resources, wants_gpus
from compile_engine.frontend.local import LocalClient
from compile_engine.frontend.lora_registry import check_adapter_name, unknown_adapter_message
from compile_engine.lora.files.tokenizer import LoRATokenizers
from compile_engine.outputs import AdapterInfo, Stats
from compile_engine.replicas.actor import Message, shift_times
from compile_engine.replicas.lora_snapshot import LoRASnapshot
from compile_engine.replicas.portable_model import PreparedModel, prepare_model
from compile_engine.replicas.splitting import split_request
from compile_engine.replicas.supervisor import NONE_READY, ReplicaHandle, ReplicaSupervisor
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
_THREAD = "compile_engine replicas"


class _Adapter(NamedTuple):
    info: AdapterInfo
    tokenizer: Tokenizer | None


class ReplicaClient(EngineClient):
    """This client sends requests to the replicas, through a supervisor that runs in an event loop of its own."""

    def __init__(self, model: Any, config: EngineConfig) -> None:
        self._closed = False
        count = config.parallel.data_parallel_size
        self._adapters: dict[str, _Adapter] = {}
        self._changing = threading.Lock()
        self._one_version = asyncio.Lock()
        self._process = os.getpid()
        self._calls = set[concurrent.futures.Future[Any]]()
        with contextlib.ExitStack() as stack, stage("Starting the replicas"):
            prepared = prepare_model(model, config)
            stack.enter_context(joined(config.parallel.ray_address))
            reserved, threads = _replica_resources(config)
            load_args = _load_args(prepared, threads)
            self.supervisor = ReplicaSupervisor(count, reserved, load_args, config.lora.max_loras)
            stack.callback(self.supervisor.close)
            self._loop = stack.enter_context(_running_loop())
            info, warned = self.wait(self.supervisor.start())
            _warn(warned)
            self.info = dataclasses.replace(info, max_num_seqs=info.max_num_seqs * count, replicas=count)
            self._tokenizer = prepared.tokenizer
            self._lora_tokenizers = LoRATokenizers(self._tokenizer)
            self._stack = stack.pop_all()

    def submit(self, request: Request) -> Generator[Output, None, None]:
        outputs = receive(*self._start_and_cancel(request))
        next(outputs)  # the stats, which say that the request is valid
        return outputs

    async def asubmit(self, request: Request) -> Submission:
        outputs = areceive(*self._start_and_cancel(request))
        return Submission(outputs, await anext(outputs))

    def _start_and_cancel(self, request: Request) -> tuple[Callable[[Deliver], None], Callable[[], None]]:
        """Returns the functions that start and cancel a request.

        The request's first output is its stats, which come once every part of it has been accepted.
        """
        futures: list[concurrent.futures.Future[None]] = []

        def start(deliver: Deliver) -> None:
            def finish(future: concurrent.futures.Future[None]) -> None:
                if future.cancelled():
                    deliver(ErrorInfo(CLOSED))
                elif error := future.exception():
                    deliver(ErrorInfo.of(error, "A request to a replica failed"))
                else:
                    deliver(None)

            futures.append(self._schedule(self._run(request, deliver)))
            futures[0].add_done_callback(finish)

        def cancel() -> None:
            for future in futures:
                future.cancel()

        return start, cancel

    async def _run(self, request: Request, deliver: Deliver) -> None:
        async def relay(stream: AsyncGenerator[Message, None], accepted: Message) -> None:
            async for outputs, stats in stream:
                shift_times(stats, time.monotonic())
                # The caller holds the stats of the first message, so those are updated in place.
                for callers_stats, latest in zip(accepted.stats, stats, strict=False):
                    vars(callers_stats).update(vars(latest))
                deliver(outputs)

        async with contextlib.AsyncExitStack() as stack:
            streams = [self.supervisor.run(part) for part in split_request(request, self.info.replicas)]
            for stream in streams:
                stack.push_async_callback(stream.aclose)
            # All parts must find the same version of an adapter that is being replaced.
            is_split = len(streams) > 1 and any(adapter is not None for adapter in request.adapters)
            async with self._one_version if is_split else contextlib.nullcontext():
                accepted = await _all_or_none(stream.asend(None) for stream in streams)
            deliver([_joined_stats(accepted)])
            await _all_or_none(map(relay, streams, accepted))

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        if reason := self.unhealthy:  # at once, or each call would hold a thread until a replica is back
            raise CompileEngineError(reason)
        return self.wait(self.supervisor.tokenize(request))

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        return {name: adapter.info for name, adapter in self._adapters.items()}

    def add_adapter(self, name: str, source: Any, rope_parameters: Mapping[str, Any] | None) -> None:
        self.check_open()
        check_adapter_name(name, self.info.names)
        with self._changing:
            snapshot = LoRASnapshot.of(source, name, rope_parameters)
            try:
                with snapshot.opened() as checkpoint, warnings.catch_warnings(action="ignore"):  # a replica warns too
                    tokenizer = self._lora_tokenizers.open(checkpoint.location)
            except (OSError, HubUnavailableError) as error:
                raise AdapterError(f"Cannot read the adapter {name!r}: {first_line(error)}") from None
            self._set_adapter(name, ray.put(snapshot), snapshot.saved.location, tokenizer)

    def remove_adapter(self, name: str) -> None:
        self.check_open()
        with self._changing:
            if not isinstance(name, str) or name not in self._adapters:
                raise AdapterError(unknown_adapter_message(name, self._adapters))
            self._set_adapter(name, None)

    def _set_adapter(self, name: str, reference: Any, location: str = "", tokenizer: Tokenizer | None = None) -> None:
        """Gives all replicas a reference to an adapter's snapshot, or removes the adapter if that is None."""

        async def change() -> list[str]:
            async with self._one_version:
                infos, warned = await self.supervisor.set_adapter(name, reference)
            adapters = {key: adapter for key, adapter in self._adapters.items() if key in infos}
            if name in infos:
                # A replica knows only the location of the copy that it was sent.
                info = dataclasses.replace(infos[name], source=location or None)
                adapters[name] = _Adapter(info, tokenizer)
            self._adapters = adapters
            return warned

        async def shielded() -> list[str]:
            # Ctrl-C must not leave the replicas with different adapters.
            return await asyncio.shield(change())

        _warn(self.wait(shielded()))

    def tokenizer(self, adapter: str | None) -> Tokenizer | None:
        if adapter is None:
            return self._tokenizer
        adapters = self._adapters
        if adapter not in adapters:
            raise ModelNotFoundError(unknown_adapter_message(adapter, adapters))
        return adapters[adapter].tokenizer

    def reset_prefix_cache(self) -> None:
        self.wait(self.supervisor.call_all(LocalClient.reset_prefix_cache))

    def stats(self) -> Stats:
        reports = self.wait(self.supervisor.ask_all(ReplicaHandle.stats))
        sums = {}
        for field in dataclasses.fields(Stats):
            sums[field.name] = sum(getattr(report, field.name) for report in reports)
        return Stats(**sums | self.supervisor.counts())

    def gauges(self) -> Gauges:
        reports = [replica.gauges for replica in self.supervisor.replicas]
        sums = Gauges(*map(sum, zip(*reports, strict=True)))
        return sums._replace(**self.supervisor.counts())

    def snapshot(self) -> EngineSnapshot:
        snapshots = self.wait(self.supervisor.call_all(LocalClient.snapshot))
        if not snapshots:
            raise CompileEngineError(NONE_READY)
        return snapshots[0]

    def profiling(self, profiler: StepProfiler) -> NoReturn:
        raise RequestError("profile() follows the steps of one engine. Load without data_parallel_size to use it.")

    @property
    def compile_state(self) -> str:
        return "compiled" if self.info.is_compiled else "uncompiled"

    @property
    def stopped(self) -> str | None:
        if self._closed:
            return CLOSED
        if os.getpid() != self._process:
            return FORKED
        return None

    @property
    def unhealthy(self) -> str | None:
        if reason := self.stopped:
            return reason
        if not any(replica.ready for replica in self.supervisor.replicas):
            return NONE_READY
        return None

    def close(self) -> None:
        if os.getpid() == self._process:  # a forked child must leave its parent's replicas alone
            self._closed = True
            self._stack.close()
            for call in self._calls.copy():  # those that came too late for the event loop to cancel them
                call.cancel()

    def _schedule(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Starts a coroutine in the supervisor's event loop. Closing the client cancels it."""
        reason = self.stopped
        if not reason and threading.current_thread().name == _THREAD:
            reason = OWN_THREAD
        if not reason:
            with contextlib.suppress(RuntimeError):  # the event loop has just been closed
                call = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
                if self._closed:
                    call.cancel()
                return call
        coroutine.close()
        raise CompileEngineError(reason or CLOSED)

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine in the supervisor's event loop, and returns its result."""
        future = self._schedule(coroutine)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise CompileEngineError(CLOSED) from None
        finally:
            future.cancel()


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=2)


def _joined_stats(accepted: Sequence[Message]) -> list[SequenceStats]:
    """Returns the stats of all parts of a request.

    Each part of a rerank has the query, which counts only once.
    """
    joined_stats = []
    for number, message in enumerate(accepted):
        for stats in message.stats:
            if number == 0 or not isinstance(stats, QueryStats):
                joined_stats.append(stats)
    return joined_stats


async def _all_or_none(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Returns the results of all coroutines. If one fails, the others are cancelled and awaited."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _replica_resources(config: EngineConfig) -> tuple[dict[str, float], int]:
    """Returns the resources that each replica reserves from Ray, and its number of threads."""
    parallel = config.parallel
    uses_gpus = wants_gpus(config.device.device)
    if parallel.distributed_executor_backend == "ray":
        # The ranks are actors too. They reserve their own devices, and divide the replica's CPUs.
        share = resources(parallel.data_parallel_size, 0)
        return share | {"CPU": 0.0}, max(int(share["CPU"]) // parallel.ranks, 1)
    share = resources(parallel.data_parallel_size, parallel.ranks if uses_gpus else 0)
    return share, max(int(share["CPU"]), 1)


def _load_args(prepared: PreparedModel, threads: int) -> tuple[Any, EngineConfig, int]:
    """Returns the arguments of `Replica.load`.

    A replica has another working folder, and may be on another machine.
    """
    device = prepared.config.device.device
    if prepared.config.parallel.distributed_executor_backend == "ray":
        device = device_in_cluster(device)
    config = prepared.config.replace(device=device, ray_address=None, adapters=None, dump_dir=None)
    try:
        ray.cloudpickle.dumps(config)
        return ray.put(prepared.portable), config, threads
    except (TypeError, ValueError) as error:
        raise RequestError(f"The model or an option cannot be sent to a replica: {first_line(error)}") from None


@contextlib.contextmanager
def _running_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Yields an event loop that runs in a new thread until the context closes."""
    started: concurrent.futures.Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = concurrent.futures.Future()

    async def run() -> None:
        stop = asyncio.Event()
        started.set_result((asyncio.get_running_loop(), stop))
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=(run(),), name=_THREAD, daemon=True)
    thread.start()
    loop, stop = started.result()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        if thread is not threading.current_thread():
            thread.join()
