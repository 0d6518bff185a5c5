"""This program follows isolated grammars, while the operating system limits their CPU time and memory.

    the vocabulary's process ─fork─▶ a grammar's process ─fork─▶ a runner, for one request at a time

A fork costs a few milliseconds, and shares the token table or the compiled grammar. A process that
passes a limit is killed, and takes only its own request along. Each process exits when the engine
closes its socket.
"""

import gc
import os
import pickle
import resource
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import psutil

from compile_engine.errors import ErrorInfo, RequestError
from compile_engine.text.gbnf.lark import gbnf_to_lark
from compile_engine.text.gbnf.reader import is_gbnf
from compile_engine.text.matching.limits import BLOCKING_BUDGET_S, TOKEN_BUDGET_S
from compile_engine.text.matching.local import GrammarSource, LocalMatcher, compile_lark
from compile_engine.text.matching.tokens import TokenSource, base_table, regrouped
from compile_engine.text.sandbox.worker import obey_limits, within

_STACK_BYTES = 64 << 20  # llguidance follows rules by recursion, with about 3 KiB for each.
# The parser may make this many items for one mask. Where each character is a lexeme, it needs
# millions.
_MAX_MASK_ITEMS = 10_000_000
_SLOW_S = 0.05
_SLOW_NICENESS = 10


class Position(NamedTuple):
    """A Position is what the engine needs to know of a matcher."""

    may_end: bool
    is_complete: bool
    allowed: bytes | None  # It is None if the mask has not been computed.

    @classmethod
    def of(cls, matcher: LocalMatcher) -> "Position":
        return cls(matcher.may_end, matcher.is_complete, matcher.allowed)

    @classmethod
    def without_mask(cls, matcher: LocalMatcher) -> "Position":
        return cls(matcher.may_end, matcher.is_complete, allowed=None)


class Compiled(NamedTuple):
    """A grammar's process answers with this record once it has compiled."""

    start: Position
    cpu_s: float
    memory_bytes: int  # This is roughly what it does not share with the vocabulary's process.


class Runner:
    """A Runner holds the matchers of one request, by number.

    An unknown number is at the grammar's start.
    """

    def __init__(self, start: LocalMatcher, connection: Connection) -> None:
        self._start = start
        self._connection = connection
        self._matchers: dict[int, LocalMatcher] = {}
        self._is_slow = False

    def serve(self) -> None:
        """Answers each call with its result, and with whether any call so far was slow."""
        while True:
            method, arguments, dropped = self._connection.recv()
            for number in dropped:
                self._matchers.pop(number, None)
            try:
                result = method(self, *arguments)
            except RequestError as error:
                result = ErrorInfo(str(error), RequestError)
            answer = pickle.dumps((result, self._is_slow))
            self._connection.send_bytes(answer)  # This is quicker than `send`.

    def accept(self, tokens: dict[int, Sequence[int]]) -> dict[int, list[Position]]:
        """Returns each matcher's position after each of its tokens, up to one that ends the completion."""
        results = {}
        for number, token_ids in tokens.items():
            with self._budget(TOKEN_BUDGET_S):
                matcher = self._matcher(number)
                positions: list[Position] = []
                for token_id in token_ids:
                    if positions and (matcher.is_complete or matcher.ends_with(token_id)):
                        break
                    matcher.accept(token_id)
                    positions.append(Position.without_mask(matcher))
                results[number] = [*positions[:-1], Position.of(matcher)]
        return results

    def after(self, number: int, text: str) -> Position | None:
        with self._budget(BLOCKING_BUDGET_S):
            matcher = self._start.after(text)
        if matcher is None:
            return None
        self._matchers[number] = matcher
        return Position.without_mask(matcher)

    def mask(self, number: int) -> bytes:
        with self._budget(BLOCKING_BUDGET_S):
            return self._matcher(number).allowed

    def draft_masks(self, number: int, drafts: Sequence[int]) -> list[bytes]:
        matcher = self._matcher(number)
        with self._budget(TOKEN_BUDGET_S * len(drafts)):
            return matcher.draft_masks(drafts)

    def _matcher(self, number: int) -> LocalMatcher:
        if number not in self._matchers:
            self._matchers[number] = self._start.copy()
        return self._matchers[number]

    @contextmanager
    def _budget(self, cpu_s: float) -> Iterator[None]:
        """Kills this process if the body takes longer.

        Once it has been slow, it yields the CPU to the engine.
        """
        if self._is_slow and self._connection.poll():
            # Only an abort arrives in the middle of a call.
            raise EOFError
        started = time.thread_time()
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if not self._is_slow and time.thread_time() - started > _SLOW_S:
            self._is_slow = True
            os.nice(_SLOW_NICENESS)


def compile_grammar(source: GrammarSource, table: Any, vocab_size: int, label: str) -> LocalMatcher:
    """Does what `compile_lark` does, but the text and its parts may be in GBNF."""
    named_tokens: set[int] = set()

    def as_lark(text: str) -> str:
        if not is_gbnf(text):
            return text
        translation = gbnf_to_lark(text, partial(_tokenize, table), vocab_size, source.end_tokens)
        for first, last in translation.named_tokens:
            named_tokens.update(range(first, last + 1))
        return translation.lark

    parts = tuple((name, as_lark(text)) for name, text in source.parts)
    translated = source._replace(text=as_lark(source.text), parts=parts)
    grammar_table = regrouped(table, as_special=named_tokens)
    return compile_lark(translated, grammar_table, label, max_mask_items=_MAX_MASK_ITEMS)


def _tokenize(table: Any, text: str) -> list[int]:
    return table.tokenize_str(text, parse_special=True)


def _fork_on_request(connection: Connection) -> Connection:
    """Forks for each socket that arrives. It returns only in the children, each with its socket."""
    gc.freeze()  # Otherwise a collection in the child would copy the pages of all objects.
    with suppress(EOFError, ConnectionError):
        while True:
            child_connection = Connection(recv_handle(connection))
            # If the system has too many processes, only this request fails.
            with suppress(BlockingIOError):
                if os.fork() == 0:
                    connection.close()
                    return child_connection
            child_connection.close()
    # With SIGCHLD ignored, this waits for all children. An orphan might never be reaped in a
    # container.
    with suppress(ChildProcessError):
        os.wait()
    os._exit(0)


def main() -> None:
    obey_limits()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _, hard_stack_limit = resource.getrlimit(resource.RLIMIT_STACK)
    with suppress(ValueError, OSError):  # The system allows less.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, hard_stack_limit))
    connection = Connection(int(sys.argv[1]))
    tokens: TokenSource = connection.recv()
    table = regrouped(base_table(tokens), tokens.as_text)
    connection.send(None)
    _serve_grammar(_fork_on_request(connection), table, tokens.size)


def _serve_grammar(connection: Connection, table: Any, vocab_size: int) -> None:
    """Runs in a grammar's process.

    It compiles the grammar, and then forks a runner for each request.
    """
    source, label, limits = connection.recv()
    started = time.thread_time()
    shared_bytes = psutil.Process().memory_info().rss
    with within(limits):
        try:
            start = compile_grammar(source, table, vocab_size, label)
        except RequestError as error:
            connection.send(ErrorInfo(str(error), RequestError))
            return
        signal.setitimer(signal.ITIMER_PROF, 0)  # The limit on memory stays, for the runners.
        memory_bytes = psutil.Process().memory_info().rss - shared_bytes
        compiled = Compiled(
            start=Position.of(start),
            cpu_s=time.thread_time() - started,
            memory_bytes=memory_bytes,
        )
        connection.send(compiled)
        Runner(start, _fork_on_request(connection)).serve()
