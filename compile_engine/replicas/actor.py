"""One replica: an ordinary engine inside a Ray actor."""

import asyncio
import time
import warnings
from array import array
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from compile_engine.config import EngineConfig
from compile_engine.engine.client import Gauges, GenerationRequest, ModelInfo, Output, Request, SequenceStats
from compile_engine.errors import CompileEngineError, ErrorInfo, capture_error
from compile_engine.frontend.local import LocalClient
from compile_engine.outputs import AdapterInfo
from compile_engine.replicas.lora_snapshot import LoRASnapshot
from compile_engine.replicas.portable_model import PortableModel

T = TypeVar("T")
_STOPPING_S = 0.5  # a failed step reaches its requests just before the engine stops


class ReplicaLostError(CompileEngineError):
    """Its process has died, or its engine has stopped."""


class Message(NamedTuple):
    """A request's first message says that it was accepted. That one and the last have its stats."""

    outputs: Sequence[Output]
    stats: Sequence[SequenceStats] = ()  # with times counted from the sending, since the machines' clocks differ


class Replica:
    """Errors are returned as ErrorInfo, since Ray would wrap them in types of its own."""

    _client: LocalClient

    def __init__(self) -> None:
        self._versions: dict[str, Any] = {}  # of its adapters

    async def load(
        self, model: PortableModel, config: EngineConfig, threads: int
    ) -> tuple[ModelInfo, list[str]] | ErrorInfo:
        def start() -> tuple[ModelInfo, list[str]]:
            torch.set_num_threads(threads)
            with _noting_warnings() as warned:
                self._client = model.start(config)
                self._client.capture_graphs()
            return self._client.info, warned

        return await asyncio.to_thread(capture_error, start, "A replica failed")

    async def call(self, function: Callable[[LocalClient], T]) -> T | ErrorInfo:
        try:
            return await asyncio.to_thread(function, self._client)
        except Exception as error:
            return await self._error_info(error)

    async def heartbeat(self) -> Gauges | ErrorInfo:
        reason = self._client.unhealthy
        return ErrorInfo(reason, ReplicaLostError) if reason else self._client.gauges()

    async def set_adapters(self, adapters: Mapping[str, Any]) -> tuple[dict[str, AdapterInfo], list[str]] | ErrorInfo:
        """Makes its adapters these, which are references to snapshots."""
        warned = []
        try:
            for name, reference in adapters.items():
                if self._versions.get(name) != reference:
                    warned += await asyncio.to_thread(self._add, name, await reference)
                    self._versions[name] = reference
            for name in self._versions.keys() - adapters.keys():
                self._client.remove_adapter(name)
                del self._versions[name]
        except Exception as error:
            return await self._error_info(error)
        return self._client.adapters, warned

    def _add(self, name: str, snapshot: LoRASnapshot) -> list[str]:
        with snapshot.opened() as checkpoint, _noting_warnings() as warned:
            self._client.add_adapter(name, checkpoint, snapshot.rope_parameters)
        return [message.replace(checkpoint.location, snapshot.saved.location) for message in warned]

    async def run(self, request: Request) -> AsyncGenerator[Message | ErrorInfo, None]:
        """Unless it is streamed, all outputs come in the last message, so that the request can be retried."""
        held: list[Output] = []
        try:
            outputs, stats = await self._client.asubmit(request)
            yield Message((), stats)
            async with aclosing(outputs):
                async for output in outputs:
                    if isinstance(request, GenerationRequest) and request.stream:
                        yield Message([output])
                    else:
                        held.append(output)
            shift_times(stats, -time.monotonic())
            yield Message(held, stats)
        except Exception as error:
            yield await self._error_info(error)

    async def _error_info(self, error: Exception) -> ErrorInfo:
        info = ErrorInfo.of(error, "A replica failed")
        await asyncio.sleep(_STOPPING_S if info.kind is CompileEngineError else 0)
        return ErrorInfo(self._client.stopped, ReplicaLostError) if self._client.stopped else info


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """For the user's process to give, since a replica's output goes to Ray's log files."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is UserWarning]


def shift_times(stats: Sequence[SequenceStats], seconds: float) -> None:
    for sequence in stats:
        sequence.token_times = array("d", (at + seconds for at in sequence.token_times))
