"""This module has one replica, which is an ordinary engine inside a Ray actor."""

import asyncio
import time
import warnings
from array import array
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from compile_engine.config import EngineConfig
from compile_engine.engine.client import (
    Gauges,
    GenerationRequest,
    ModelInfo,
    Output,
    Request,
    SequenceStats,
    TokenizeRequest,
)
from compile_engine.errors import CompileEngineError, ErrorInfo, capture_error
from compile_engine.frontend.local import LocalClient
from compile_engine.outputs import AdapterInfo
from compile_engine.replicas.lora_snapshot import LoRASnapshot
from compile_engine.replicas.portable_model import PortableModel
from compile_engine.text.chat.conversation import Conversation

T = TypeVar("T")
_STOPPING_S = 0.5  # a failed step reaches its requests just before the engine stops


class ReplicaLostError(CompileEngineError):
    """A replica's process has died, or its engine has stopped."""


class Message(NamedTuple):
    """A request's first message says that it was accepted.

    That message and the last have its stats.
    """

    outputs: Sequence[Output]
    stats: Sequence[SequenceStats] = ()  # with times counted from the sending, since the machines' clocks differ


class Loaded(NamedTuple):
    """A replica answers `load` with this record."""

    info: ModelInfo
    warnings: list[str]


class AdaptersSet(NamedTuple):
    """A replica answers `set_adapters` with this record."""

    adapters: dict[str, AdapterInfo]
    warnings: list[str]


class Replica:
    """This class is the Ray actor.

    It returns errors as ErrorInfo, since Ray would wrap them in types of its own.
    """

    _client: LocalClient

    def __init__(self) -> None:
        self._versions: dict[str, Any] = {}  # the reference to each adapter's snapshot

    async def load(self, model: PortableModel, config: EngineConfig, threads: int) -> Loaded | ErrorInfo:
        def start() -> Loaded:
            torch.set_num_threads(threads)
            with _noting_warnings() as warned:
                self._client = model.start(config)
                self._client.capture_graphs()
            return Loaded(self._client.info, warned)

        return await asyncio.to_thread(capture_error, start, "A replica failed")

    async def call(self, function: Callable[[LocalClient], T]) -> T | ErrorInfo:
        try:
            return await asyncio.to_thread(function, self._client)
        except Exception as error:
            return await self._error_info(error)

    async def tokenize(self, request: TokenizeRequest) -> list[int] | ErrorInfo:
        chats = [request.prompt.messages] if isinstance(request.prompt, Conversation) else []
        try:
            return await self._client.in_thread([request.adapter], partial(self._client.tokenize, request), chats)
        except Exception as error:
            return await self._error_info(error)

    async def heartbeat(self) -> Gauges | ErrorInfo:
        if reason := self._client.unhealthy:
            return ErrorInfo(reason, ReplicaLostError)
        return self._client.gauges()

    async def set_adapters(self, adapters: Mapping[str, Any]) -> AdaptersSet | ErrorInfo:
        """Adds and removes adapters until the replica has exactly these, which are references to snapshots."""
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
        return AdaptersSet(self._client.adapters, warned)

    def _add(self, name: str, snapshot: LoRASnapshot) -> list[str]:
        """Adds an adapter, and returns its warnings, with the user's location in place of the temporary one."""
        with snapshot.opened() as checkpoint, _noting_warnings() as warned:
            self._client.add_adapter(name, checkpoint, snapshot.rope_parameters)
        return [message.replace(checkpoint.location, snapshot.saved.location) for message in warned]

    async def run(self, request: Request) -> AsyncGenerator[Message | ErrorInfo, None]:
        """Runs a request.

        Unless it is streamed, all outputs come in the last message, so that it can be retried.
        """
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
        may_be_stopping = info.kind is CompileEngineError
        await asyncio.sleep(_STOPPING_S if may_be_stopping else 0)
        if reason := self._client.stopped:
            return ErrorInfo(reason, ReplicaLostError)
        return info


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Collects warnings for the user's process to give, since a replica's output goes to Ray's log files."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is UserWarning]


def shift_times(stats: Sequence[SequenceStats], seconds: float) -> None:
    for sequence in stats:
        sequence.token_times = array("d", (token_time + seconds for token_time in sequence.token_times))
