"""This module carries a request's outputs from the thread that makes them to a caller's thread or event loop."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from compile_engine.errors import ErrorInfo

# An event is a batch of outputs. A request's last event is an error, or None if it has succeeded.
Event = Sequence[Any] | ErrorInfo | None
# This function runs in the engine's thread, and must not block or raise.
Deliver = Callable[[Event], None]


class Deferred(NamedTuple):
    """A deferred item of an event stands for the outputs that the receiver's thread gets by calling `make`."""

    make: Callable[[], Sequence[Any]]


def resolve_outputs(items: Sequence[Any]) -> Iterator[Any]:
    """Yields the outputs of an event, and makes those that were deferred."""
    for item in items:
        if not isinstance(item, Deferred):
            yield item
            continue
        try:
            outputs = item.make()
        except Exception as error:
            raise ErrorInfo.of(error, "The request failed").exception() from None
        yield from outputs


def receive(
    start: Callable[[Deliver], None],
    cancel: Callable[[], None],
    wait: Callable[[queue.SimpleQueue[Event]], Event] = queue.SimpleQueue.get,
) -> Generator[Any, None, None]:
    """Yields a request's outputs.

    The request starts at the first `next`, and leaving early cancels it.
    """
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    event: Event = ()
    try:
        start(events.put)
        while (event := wait(events)) is not None:
            if isinstance(event, ErrorInfo):
                raise event.exception()
            yield from resolve_outputs(event)
    finally:
        if event is not None:
            cancel()


async def areceive(start: Callable[[Deliver], None], cancel: Callable[[], None]) -> AsyncGenerator[Any, None]:
    """Yields a request's outputs in an event loop, as `receive` does in a thread."""
    events: asyncio.Queue[Event] = asyncio.Queue()
    event: Event = ()
    loop = asyncio.get_running_loop()

    def deliver(event: Event) -> None:
        try:
            loop.call_soon_threadsafe(events.put_nowait, event)
        except RuntimeError:  # the event loop was closed, so nobody is listening
            cancel()

    try:
        start(deliver)
        while (event := await events.get()) is not None:
            if isinstance(event, ErrorInfo):
                raise event.exception()
            for output in resolve_outputs(event):
                yield output
    finally:
        if event is not None:
            cancel()
