"""Keeps a slow template or grammar from occupying the threads in which an event loop prepares all other requests."""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from compile_engine.text.sandbox.template import has_untrusted_template, is_long_chat
from compile_engine.text.tokenizer import Tokenizer

T = TypeVar("T")
_THREADS_PER_TEMPLATE = 2
_long_chats = ThreadPoolExecutor(_THREADS_PER_TEMPLATE, "compile_engine long chats")  # it starts none until it is used
_with_grammars = ThreadPoolExecutor(64, "compile_engine grammars")  # they mostly wait for other processes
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
        return await loop.run_in_executor(_long_chats, context.run, work)
    if has_grammar:
        return await loop.run_in_executor(_with_grammars, context.run, work)
    return await asyncio.to_thread(work)


def _in_turn(work: Callable[[], T]) -> T:
    with _all_templates:
        return work()
