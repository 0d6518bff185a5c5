"""Keeps a slow template from occupying the threads in which an event loop prepares all other requests."""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from compile_engine.text.sandbox.template import has_untrusted_template
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
_THREADS_PER_TEMPLATE = 2
_all_templates = threading.Semaphore(8)  # each thread may have a sandbox process, so this bounds their memory
_lanes: weakref.WeakKeyDictionary[Tokenizer, ThreadPoolExecutor] = weakref.WeakKeyDictionary()


async def in_lane(tokenizers: Iterable[Tokenizer | None], work: Callable[[], T]) -> T:
    """Runs `work` in a thread. If it uses an adapter's own template, it queues with that template's requests alone."""
    tokenizer = next(filter(has_untrusted_template, tokenizers), None)
    if tokenizer is None:
        return await asyncio.to_thread(work)
    if tokenizer not in _lanes:
        _lanes[tokenizer] = ThreadPoolExecutor(_THREADS_PER_TEMPLATE, "compile_engine template")
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(_lanes[tokenizer], context.run, _in_turn, work)


def _in_turn(work: Callable[[], T]) -> T:
    with _all_templates:
        return work()
