"""Lanes are thread pools for the requests that may be slow to prepare.

They keep a slow template or grammar from occupying the threads in which an event loop prepares all
other requests. `EngineClient.in_thread` chooses the lane.
"""

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
_THREADS_PER_TEMPLATE = 2
_THREADS_FOR_GRAMMARS = 64  # They mostly wait for other processes.

# Each running template may have a sandbox process, so this bounds their memory.
_running_templates = threading.Semaphore(8)
_template_lanes: weakref.WeakKeyDictionary[Tokenizer, ThreadPoolExecutor] = weakref.WeakKeyDictionary()


async def in_template_lane(tokenizer: Tokenizer, work: Callable[[], T]) -> T:
    """Runs work that uses an adapter's own template.

    It queues only behind that template's requests.
    """
    if tokenizer not in _template_lanes:
        _template_lanes[tokenizer] = ThreadPoolExecutor(_THREADS_PER_TEMPLATE, "compile_engine template")
    return await _run_in(_template_lanes[tokenizer], partial(_run_template, work))


async def in_long_chat_lane(work: Callable[[], T]) -> T:
    return await _run_in(_shared_lane("long chats", _THREADS_PER_TEMPLATE), work)


async def in_grammar_lane(work: Callable[[], T]) -> T:
    return await _run_in(_shared_lane("grammars", _THREADS_FOR_GRAMMARS), work)


async def _run_in(lane: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(lane, context.run, work)


def _run_template(work: Callable[[], T]) -> T:
    with _running_templates:
        return work()


@cache
def _shared_lane(name: str, num_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_threads, f"compile_engine {name}")


# In a forked child, work would otherwise wait forever for the parent's threads.
os.register_at_fork(after_in_child=_shared_lane.cache_clear)
