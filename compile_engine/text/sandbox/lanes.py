"""Keeps a slow template or grammar from occupying the threads in which an event loop prepares all other requests."""

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from compile_engine.text.sandbox.template import has_untrusted_template, is_long_chat
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
_THREADS_PER_TEMPLATE = 2
_THREADS_FOR_GRAMMARS = 64  # they mostly wait for other processes
_all_templates = threading.Semaphore(8)  # each thread may have a sandbox process, so this bounds their memory
_lanes: weakref.WeakKeyDictionary[Tokenizer, ThreadPoolExecutor] = weakref.WeakKeyDictionary()


async def in_lane(
    tokenizers: Iterable[Tokenizer | None], work: Callable[[], T], chats: Iterable[Any] = (), has_grammar: bool = False
) -> T:
    """Runs `work` in a thread. `chats` are the lists of messages that it renders.

    If it uses an adapter's own template, it queues with that template's requests alone. Long chats have a queue too,
    and so have requests with a grammar.
    """
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()
    if tokenizer := next(filter(has_untrusted_template, tokenizers), None):
        if tokenizer not in _lanes:
            _lanes[tokenizer] = ThreadPoolExecutor(_THREADS_PER_TEMPLATE, "compile_engine template")
        return await loop.run_in_executor(_lanes[tokenizer], context.run, _in_turn, work)
    if any(map(is_long_chat, chats)):
        return await loop.run_in_executor(_shared_lane("long chats", _THREADS_PER_TEMPLATE), context.run, work)
    if has_grammar:
        return await loop.run_in_executor(_shared_lane("grammars", _THREADS_FOR_GRAMMARS), context.run, work)
    return await asyncio.to_thread(work)


@cache
def _shared_lane(name: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"compile_engine {name}")


os.register_at_fork(after_in_child=_shared_lane.cache_clear)  # or work would wait forever for the parent's threads


def _in_turn(work: Callable[[], T]) -> T:
    with _all_templates:
        return work()
