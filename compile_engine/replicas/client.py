"""The client of `data_parallel_size`: splits each request over the replicas."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from compile_engine.config import EngineConfig
from compile_engine.console import stage
from compile_engine.engine.client import (
    EngineClient,
    EngineSnapshot,
    Gauges,
    GenerationRequest,
    Output,
    Request,
    Submission,
)
from compile_engine.engine.core import CLOSED, FORKED, OWN_THREAD
from compile_engine.engine.step_profiler import StepProfiler
from compile_engine.engine.streams import Deliver, areceive, receive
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
from compile_engine.frontend.lora_registry import check_adapter_name, unknown_adapter
from compile_engine.lora.files.tokenizer import LoRATokenizers
from compile_engine.outputs import AdapterInfo, Stats
from compile_engine.replicas.actor import Message, shift_times
from compile_engine.replicas.lora_snapshot import LoRASnapshot
from compile_engine.replicas.portable_model import PreparedModel, prepare_model
from compile_engine.replicas.supervisor import NONE_READY, ReplicaHandle, ReplicaSupervisor
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
_MAX_PROMPTS_PER_PART = 256
_THREAD = "compile_engine replicas"


class ReplicaClient(EngineClient):
    def __init__(self, model: Any, config: EngineConfig) -> None:
        self._closed = False
        count = config.parallel.data_parallel_size
        self._adapters: dict[str, tuple[AdapterInfo, Tokenizer | None]] = {}
        self._changing = threading.Lock()
        self._one_version = asyncio.Lock()
        self._process = os.getpid()
        self._calls = set[concurrent.futures.Future[Any]]()
        with contextlib.ExitStack() as stack, stage("Starting the replicas"):
            prepared = prepare_model(model, config)
            stack.enter_context(joined(config.parallel.ray_address))
            needs, threads = _resources(config)
            self.supervisor = ReplicaSupervisor(count, needs, (*_portable(prepared), threads), config.lora.max_loras)
            stack.callback(self.supervisor.close)
            self._loop = stack.enter_context(_running_loop())
            info, warned = self.wait(self.supervisor.start())
            _warn(warned)
            self.info = info._replace(max_num_seqs=info.max_num_seqs * count, replicas=count)
            self._tokenizer = prepared.tokenizer
            self._lora_tokenizers = LoRATokenizers(self._tokenizer)
            self._stack = stack.pop_all()

    def submit(self, request: Request) -> Generator[Output, None, None]:
        outputs = receive(*self._start_and_cancel(request))
        next(outputs)
        return outputs

    async def asubmit(self, request: Request) -> Submission:
        outputs = areceive(*self._start_and_cancel(request))
        return Submission(outputs, await anext(outputs))

    def _start_and_cancel(self, request: Request) -> tuple[Callable[[Deliver], None], Callable[[], None]]:
        """The first output is the request's stats, once every part of it has been accepted."""
        futures: list[concurrent.futures.Future[None]] = []

        def start(deliver: Deliver) -> None:
            def finish(future: concurrent.futures.Future[None]) -> None:
                error = CompileEngineError(CLOSED) if future.cancelled() else future.exception()
                deliver(ErrorInfo.of(error, "A request to a replica failed") if error else None)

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
                for own, latest in zip(accepted.stats, stats, strict=False):
                    vars(own).update(vars(latest))
                deliver(outputs)

        async with contextlib.AsyncExitStack() as stack:
            streams = [self.supervisor.run(*part) for part in _split(request, self.info.replicas)]
            for stream in streams:
                stack.push_async_callback(stream.aclose)
            # All parts must find the same version of an adapter that is being replaced.
            is_split = len(streams) > 1 and any(adapter is not None for adapter in request.adapters)
            async with self._one_version if is_split else contextlib.nullcontext():
                accepted = await _all_or_none(stream.asend(None) for stream in streams)
            # Each part of a rerank has the query, which counts once.
            deliver([[one for i, part in enumerate(accepted) for one in part.stats if not (i and one.is_query)]])
            await _all_or_none(map(relay, streams, accepted))

    @property
    def adapters(self) -> dict[str, AdapterInfo]:
        return {name: info for name, (info, _) in self._adapters.items()}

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
                raise AdapterError(unknown_adapter(name, self._adapters))
            self._set_adapter(name, None)

    def _set_adapter(self, name: str, reference: Any, location: str = "", tokenizer: Tokenizer | None = None) -> None:
        warned: list[str] = []

        async def change() -> None:
            async with self._one_version:
                infos, warned[:] = await self.supervisor.set_adapter(name, reference)
            adapters = {key: held for key, held in self._adapters.items() if key in infos}
            if name in infos:  # a replica knows only the copy that it was sent
                adapters[name] = dataclasses.replace(infos[name], source=location or None), tokenizer
            self._adapters = adapters

        async def shielded() -> None:
            """Ctrl-C must not leave the replicas with different adapters."""
            await asyncio.shield(change())

        self.wait(shielded())
        _warn(warned)

    def tokenizer(self, adapter: str | None) -> Tokenizer | None:
        adapters = self._adapters
        if adapter is not None and adapter not in adapters:
            raise ModelNotFoundError(unknown_adapter(adapter, adapters))
        return self._tokenizer if adapter is None else adapters[adapter][1]

    def reset_prefix_cache(self) -> None:
        self.wait(self.supervisor.call_all(LocalClient.reset_prefix_cache))

    def stats(self) -> Stats:
        stats = self.wait(self.supervisor.ask_all(ReplicaHandle.stats))
        sums = {field.name: sum(vars(one)[field.name] for one in stats) for field in dataclasses.fields(Stats)}
        return Stats(**sums | self.supervisor.counts())

    def gauges(self) -> Gauges:
        sums = Gauges(*map(sum, zip(*(replica.gauges for replica in self.supervisor.replicas), strict=True)))
        return sums._replace(**self.supervisor.counts())

    def snapshot(self) -> EngineSnapshot:
        for snapshot in self.wait(self.supervisor.call_all(LocalClient.snapshot)):
            return snapshot
        raise CompileEngineError(NONE_READY)

    def profiling(self, profiler: StepProfiler) -> NoReturn:
        raise RequestError("profile() follows the steps of one engine. Load without data_parallel_size to use it.")

    @property
    def compile_state(self) -> str:
        return "compiled" if self.info.is_compiled else "uncompiled"

    @property
    def stopped(self) -> str | None:
        return CLOSED if self._closed else None if os.getpid() == self._process else FORKED

    @property
    def unhealthy(self) -> str | None:
        return self.stopped or (None if any(replica.ready for replica in self.supervisor.replicas) else NONE_READY)

    def close(self) -> None:
        if os.getpid() == self._process:  # a forked child must leave its parent's replicas alone
            self._closed = True
            self._stack.close()
            for call in self._calls.copy():  # those that came too late for the event loop to cancel them
                call.cancel()

    def _schedule(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        reason = self.stopped or (OWN_THREAD if threading.current_thread().name == _THREAD else None)
        with contextlib.suppress(RuntimeError):  # the event loop has just been closed
            if not reason:
                self._calls.add(call := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
                call.add_done_callback(self._calls.discard)
                if self._closed:
                    call.cancel()
                return call
        coroutine.close()
        raise CompileEngineError(reason or CLOSED)

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs it in the supervisor's event loop."""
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


def _split(request: Request, replicas: int) -> Iterator[tuple[Request, str | None, int]]:
    """Parts with one adapter each, and each one's number of sequences."""
    by_adapter = defaultdict(list)
    count = len(request.prompts)
    for index, adapter in enumerate(request.adapters):
        by_adapter[adapter if isinstance(adapter, str | None) else repr(adapter)].append(index)
    size = min(-(-count // replicas), _MAX_PROMPTS_PER_PART)
    if isinstance(request, GenerationRequest) and request.sampling.get("logits_processors"):
        raise RequestError("logits_processors is not supported with replicas, which would run copies of them.")
    choices = request.sampling.get("n") if isinstance(request, GenerationRequest) else 1
    for adapter, all_indices in by_adapter.items():
        for indices in (all_indices[start : start + size] for start in range(0, len(all_indices), size)):
            prompts, adapters = ([whole[i] for i in indices] for whole in (request.prompts, request.adapters))
            part = dataclasses.replace(
                request, prompts=prompts, adapters=adapters, indices=indices if count > 1 else ()
            )
            if isinstance(part, GenerationRequest):  # with no other part's steering vectors
                own = {name: {index: values[index] for index in indices} for name, values in part.per_prompt.items()}
                sampling = {**part.sampling, "steer": None} if "steer" in own else part.sampling
                part = dataclasses.replace(part, sampling=sampling, per_prompt=own, share=len(indices) / count)
            yield part, adapter, len(indices) * (choices if type(choices) is int and choices > 0 else 1)


async def _all_or_none(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _resources(config: EngineConfig) -> tuple[dict[str, float], int]:
    """What each replica reserves, and its threads. Ranks on Ray reserve their own devices."""
    parallel = config.parallel
    ranks = 0 if parallel.distributed_executor_backend == "ray" else parallel.ranks
    needs = resources(parallel.data_parallel_size, ranks * wants_gpus(config.device.device))
    threads = max(int(needs["CPU"]) // (1 if ranks else parallel.ranks), 1)
    return needs | {"CPU": needs["CPU"] * bool(ranks)}, threads


def _portable(prepared: PreparedModel) -> tuple[Any, EngineConfig]:
    """The model and the options of one replica, which has another working folder and may be on another machine."""
    config = prepared.config
    device = config.device.device
    own = config.replace(
        device=device_in_cluster(device) if config.parallel.distributed_executor_backend == "ray" else device,
        ray_address=None,
        adapters=None,
        dump_dir=None,
    )
    try:
        ray.cloudpickle.dumps(own)
        return ray.put(prepared.portable), own
    except (TypeError, ValueError) as error:
        raise RequestError(f"The model or an option cannot be sent to a replica: {first_line(error)}") from None


@contextlib.contextmanager
def _running_loop() -> Iterator[asyncio.AbstractEventLoop]:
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
