"""This module is the engine's side of a grammar that runs in other processes.

`worker.py` is their program.
"""

import itertools
import socket
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

from compile_engine.errors import CompileEngineError, RequestError, unwrap
from compile_engine.text.matching.limits import (
    BLOCKING_BUDGET_S,
    COMPILE_LIMITS,
    MAX_HELD_BYTES,
    TOKEN_BUDGET_S,
    compile_in_turn,
)
from compile_engine.text.matching.local import GrammarSource
from compile_engine.text.matching.masks import has_bit
from compile_engine.text.matching.runners import RunnerClient
from compile_engine.text.matching.tokens import TokenSource
from compile_engine.text.matching.worker import Compiled, Position, Runner
from compile_engine.text.sandbox.processes import LimitExceededError, Limits, start_program

_MAX_IDLE_RUNNERS = 4  # Each grammar keeps this many, since their lexers are warm.
_QUICK_COMPILE_S = 0.02


@contextmanager
def _starting_a_process() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, LimitExceededError) as error:
        cause = getattr(error, "strerror", None) or "it exited"
        raise CompileEngineError(f"Cannot start a process for the grammar: {cause}.") from None


def _fork(parent: Connection) -> Connection:
    """Has a process fork, and returns the connection to its child.

    The request is one message, so threads need no lock.
    """
    with _starting_a_process():
        near_end, far_end = socket.socketpair()
        with near_end, far_end:
            send_handle(parent, far_end.fileno(), None)
            return Connection(near_end.detach())


def _has_exited(idle: Connection) -> bool:
    # A process that has no call to answer becomes readable only when it exits.
    return idle.poll()


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


class VocabularyProcess:
    """A VocabularyProcess holds a token table for the grammars' processes to inherit.

    It starts when the first grammar needs it.
    """

    def __init__(self, tokens: TokenSource) -> None:
        self._tokens = tokens
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        # This has the memory of each grammar's process.
        self._held_bytes = weakref.WeakKeyDictionary[Connection, int]()

    def hold(self, process: Connection, memory_bytes: int) -> None:
        """Counts the memory of a grammar's process for as long as its connection lives, or refuses the grammar."""
        with self._lock:
            if sum(self._held_bytes.values()) + memory_bytes > MAX_HELD_BYTES:
                raise RequestError(
                    f"The grammars of the unfinished requests take more than {MAX_HELD_BYTES >> 20} MiB. "
                    "Send fewer different ones at a time."
                )
            self._held_bytes[process] = memory_bytes

    def fork(self) -> Connection:
        with self._lock:
            if self._connection is None or _has_exited(self._connection):
                with _starting_a_process():
                    process, connection = start_program("compile_engine.text.matching")
                    weakref.finalize(self, _stop, process, connection)
                    connection.send(self._tokens)
                    connection.recv()
                self._connection = connection
            return _fork(self._connection)


class IsolatedGrammar:
    """An IsolatedGrammar is compiled, in a separate process.

    All requests with that grammar share it.
    """

    def __init__(self, vocabulary: VocabularyProcess, source: GrammarSource, label: str) -> None:
        self.end_tokens = source.end_tokens
        self._vocabulary = vocabulary
        self._source = source
        self._label = label
        self._idle: deque[RunnerClient] = deque(maxlen=_MAX_IDLE_RUNNERS)
        connection, compiled = compile_in_turn(self._compile, label)
        vocabulary.hold(connection, compiled.memory_bytes)
        self.start = compiled.start
        self._compile_s = compiled.cpu_s
        self._connection: Connection | None = connection

    @property
    def is_spoiled(self) -> bool:
        connection = self._connection
        return connection is None or _has_exited(connection)

    def copy(self) -> "IsolatedMatcher":
        """Returns a matcher at the start, for a new request. Its own copies share a runner."""
        return IsolatedMatcher(_Request(self), self.start)

    def retire(self) -> None:
        """Keeps no process for the requests that still wait, if each of them can quickly compile the grammar again."""
        self._idle = deque(maxlen=0)
        if self._compile_s < _QUICK_COMPILE_S:
            self._connection = None

    def take_runner(self) -> RunnerClient:
        with suppress(IndexError):
            while True:
                runner = self._idle.pop()
                if runner.is_reusable:
                    return runner
        connection = self._connection
        if connection is None:
            with _starting_a_process():
                connection, _ = self._compile(COMPILE_LIMITS._replace(cpu_s=BLOCKING_BUDGET_S))
        return RunnerClient(_fork(connection))

    def give_back(self, runner: RunnerClient) -> None:
        if runner.is_reusable:
            self._idle.append(runner)

    def _compile(self, limits: Limits) -> tuple[Connection, Compiled]:
        connection = self._vocabulary.fork()
        try:
            connection.send((self._source, self._label, limits))
            return connection, unwrap(connection.recv())
        except (EOFError, OSError):
            raise LimitExceededError from None


class _Lease:
    """A _Lease keeps a runner for one request, for as long as one of its matchers has a state there."""

    def __init__(self, grammar: IsolatedGrammar) -> None:
        self.runner = grammar.take_runner()
        weakref.finalize(self, grammar.give_back, self.runner)


class _Request:
    """A _Request is shared by the matchers of one request.

    While all are at the start, as in the queue, it has no runner.
    """

    def __init__(self, grammar: IsolatedGrammar) -> None:
        self.grammar = grammar
        self._lease: Callable[[], _Lease | None] = lambda: None

    def lease(self) -> _Lease:
        lease = self._lease() or _Lease(self.grammar)
        self._lease = weakref.ref(lease)
        return lease


class IsolatedMatcher:
    """An IsolatedMatcher is one completion's state in an isolated grammar.

    It offers what a `LocalMatcher` does, but its `accept` waits for the runner. So the engine first
    calls `send`, and calls `accept` once `is_ready` is true.
    """

    _numbers = itertools.count()

    def __init__(self, request: _Request, position: Position) -> None:
        self._request = request
        self._number = next(self._numbers)
        self._lease: _Lease | None = None
        self._has_sent = False
        # These come after the tokens that were sent, and are not yet accepted.
        self._next_positions: list[Position] = []
        self._move_to(position)

    def _move_to(self, position: Position) -> None:
        self.may_end = position.may_end
        self.is_complete = position.is_complete
        self._allowed = position.allowed

    def __del__(self) -> None:
        if self._lease:
            self._lease.runner.dropped.append(self._number)

    @property
    def runner(self) -> RunnerClient:
        if self._lease is None:
            self._lease = self._request.lease()
        return self._lease.runner

    def copy(self) -> "IsolatedMatcher":
        return IsolatedMatcher(self._request, self._request.grammar.start)

    def after(self, text: str) -> "IsolatedMatcher | None":
        moved = self.copy()
        if not text:
            return moved
        if moved.runner.is_busy:  # The step must not wait for another choice.
            moved = self._request.grammar.copy()
        position = moved.runner.call(Runner.after, moved._number, text)
        if position is None:
            return None
        moved._move_to(position)
        return moved

    @property
    def allowed(self) -> bytes:
        if self._allowed is None:  # That happens only in the step that called `after`.
            self._allowed = self.runner.call(Runner.mask, self._number)
        return self._allowed

    def allows(self, token_id: int) -> bool:
        return has_bit(self.allowed, token_id)

    def send(self, token_ids: list[int]) -> bool:
        """Queues a step's tokens for the runner, unless they end or leave the grammar.

        It returns whether it queued them.
        """
        if not token_ids or min(token_ids) < 0 or not self.allows(token_ids[0]):
            return False
        if self.may_end and token_ids[0] in self._request.grammar.end_tokens:
            return False
        # If no runner can start, `accept` tells this request alone.
        with suppress(CompileEngineError):
            self._queue(token_ids)
        return self._has_sent

    def _queue(self, token_ids: list[int]) -> None:
        self.runner.queued[self._number] = token_ids
        self._has_sent = True

    @property
    def is_ready(self) -> bool:
        return not self._has_sent or self._number in self.runner.positions or self.runner.failure is not None

    def accept(self, token_id: int) -> None:
        if not self._has_sent and not self._next_positions:
            if not self.allows(token_id):
                raise RequestError("The grammar cannot be enforced: other options forbid all of its tokens.")
            self._queue([token_id])
        if self._has_sent:
            while not self.is_ready:
                wait_for([self], TOKEN_BUDGET_S)
            if self.runner.failure:
                raise self.runner.failure.exception()
            self._next_positions = self.runner.positions.pop(self._number)
            self._has_sent = False
        self._move_to(self._next_positions.pop(0))

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        if self._lease is None or not self.allows(drafts[0]):
            return []
        return self.runner.draft_masks(self._number, list(drafts))


def wait_for(matchers: Sequence[IsolatedMatcher], seconds: float) -> bool:
    """Has the matchers' runners work at once, waits for at most `seconds`, and returns whether all are ready."""
    runners = dict.fromkeys(matcher.runner for matcher in matchers)
    for runner in runners:
        runner.send_queued()
    deadline = time.monotonic() + seconds
    for runner in runners:
        runner.wait(deadline)
    return all(matcher.is_ready for matcher in matchers)
