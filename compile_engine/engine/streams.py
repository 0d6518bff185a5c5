"""Carries a request's outputs from the thread that makes them to a caller's thread or event loop."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from compile_engine.errors import ErrorInfo, capture_error, unwrap

# Some outputs. A request's last event is an error, or else None.
Event = Sequence[Any] | ErrorInfo | None
# Runs in the engine's thread, and must not block or raise.
Deliver = Callable[[Event], None]


class Deferred(NamedTuple):
    """In an event, it stands for the outputs that the receiver's thread gets by calling `make`."""

    make: Callable[[], Sequence[Any]]


def _outputs(event: Sequence[Any]) -> Iterator[Any]:
    for item in event:
        yield from unwrap(capture_error(item.make, "The request failed")) if isinstance(item, Deferred) else (item,)


def receive(
    start: Callable[[Deliver], None],
    cancel: Callable[[], None],
    wait: Callable[[queue.SimpleQueue[Event]], Event] = queue.SimpleQueue.get,
) -> Generator[Any, None, None]:
    """Starts the request at the first `next`. Leaving early cancels it."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    event: Event = ()
    try:
        start(events.put)
        while (event := wait(events)) is not None:
            if isinstance(event, ErrorInfo):
                raise event.exception()
            yield from _outputs(event)
    finally:
        if event is not None:
            cancel()


async def areceive(start: Callable[[Deliver], None], cancel: Callable[[], None]) -> AsyncGenerator[Any, None]:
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
            for output in _outputs(event):
                yield output
    finally:
        if event is not None:
            cancel()
