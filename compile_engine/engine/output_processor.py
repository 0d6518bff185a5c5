"""From a step's results to each request's outputs, and to the next step's token masks. In the engine's thread."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compile_engine.engine.client import Output, SequenceStats
from compile_engine.engine.streams import Deferred, Deliver
from compile_engine.errors import ErrorInfo
from compile_engine.metadata.plan import Chunk, ChunkResult
from compile_engine.scheduler.scheduler import SchedulerOutput
from compile_engine.scheduler.sequence import SequenceState, SequenceUpdate
from compile_engine.text.grammar.matcher import GrammarMatcher
from compile_engine.text.matching.isolated import IsolatedMatcher, wait_for
from compile_engine.text.matching.local import fill_masks

# How long a step waits for the masks of isolated grammars, in all and for each, and if its request is the only one.
_PATIENCE_S = 0.02
_PATIENCE_PER_MASK_S = 0.00025
_LONE_PATIENCE_S = 2
MASK_POLL_S = 0.002  # the longest that a command waits while the engine is idle but for masks


class RequestState(ABC):
    """The output side of one sequence. It is made in the caller's thread, and never writes to the sequence."""

    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        self.stats = SequenceStats(sequence.prompt_len)

    @abstractmethod
    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        """Sets `stats.finish_reason` when it is done. Raises NotFiniteError if the model's output was not finite."""

    @abstractmethod
    def take_outputs(self) -> Sequence[Output | Deferred]:
        """Those that are ready."""

    @property
    def matchers(self) -> Sequence[GrammarMatcher]:
        """Of the grammars that hold its next token."""
        return ()

    def token_mask(self) -> bytes | None:
        return None


@dataclass(frozen=True, eq=False)
class RequestGroup:
    """The sequences of one request. If one fails, all end."""

    states: Sequence[RequestState]
    deliver: Deliver
    caller_waits: bool


class Processed(NamedTuple):
    updates: list[SequenceUpdate]  # for each sequence
    outputs: dict[RequestGroup, list[Output | Deferred]]
    failures: dict[RequestGroup, ErrorInfo]  # of the requests that have no outputs for that reason


class _Parked(NamedTuple):
    """A step's result, which waits for the runners of these matchers."""

    chunk: Chunk
    result: ChunkResult
    matchers: list[IsolatedMatcher]


class OutputProcessor:
    """A sequence whose next mask is late is parked: it leaves the scheduler, and comes back as after a preemption."""

    def __init__(self, count_commands: Callable[[], int]) -> None:
        self.groups: Counter[RequestGroup] = Counter()  # with the number of their unfinished sequences
        self.parked: dict[SequenceState, _Parked] = {}
        self._live: dict[SequenceState, tuple[RequestState, RequestGroup]] = {}
        self._count_commands = count_commands

    def add(self, group: RequestGroup) -> None:
        if not group.states:
            group.deliver(None)
        for state in group.states:
            self._live[state.sequence] = (state, group)
            self.groups[group] += 1

    def remove(self, sequence: SequenceState) -> None:
        self.parked.pop(sequence, None)
        if sequence in self._live:
            _, group = self._live.pop(sequence)
            self.groups[group] -= 1
            if not self.groups[group]:
                del self.groups[group]

    def __contains__(self, sequence: SequenceState) -> bool:
        """Says whether the sequence still wants the results of a step."""
        return sequence in self._live and sequence not in self.parked

    def group_of(self, sequence: SequenceState) -> RequestGroup:
        return self._live[sequence][1]

    def process(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> Processed:
        """A sequence that this parks gets no tokens for now. The caller takes it out of the scheduler."""
        sent: list[IsolatedMatcher] = []
        for sequence, chunk, result in zip(step.sequences, step.plan.chunks, results, strict=True):
            if matchers := self._live[sequence][0].matchers:
                sent += self._send_tokens(sequence, matchers, chunk, result)
        if sent:
            self._wait_for_masks(sent)
            self._unpark(step.sequences)
        return self._process(step.sequences, step.plan.chunks, results)

    def resume(self, patience_s: float, in_flight: Container[SequenceState]) -> tuple[list[SequenceState], Processed]:
        """Processes the results of the parked sequences whose masks have come, except those in a running step."""
        wait_for([matcher for parked in self.parked.values() for matcher in parked.matchers], patience_s)
        ready = self._unpark([sequence for sequence in self.parked if sequence not in in_flight])
        chunks = [parked.chunk for parked in ready.values()]
        results = [parked.result for parked in ready.values()]
        return list(ready), self._process(list(ready), chunks, results)

    def _send_tokens(
        self, sequence: SequenceState, matchers: Sequence[GrammarMatcher], chunk: Chunk, result: ChunkResult
    ) -> list[IsolatedMatcher]:
        """Returns the matchers whose runners have to read the tokens, and parks the sequence until they have."""
        token_ids = [token_id for token_id, _ in result.sampled]
        sent = [matcher for matcher in matchers if isinstance(matcher, IsolatedMatcher) and matcher.send(token_ids)]
        if sent:
            self.parked[sequence] = _Parked(chunk, result, sent)
        return sent

    def _wait_for_masks(self, matchers: list[IsolatedMatcher]) -> None:
        """Waits briefly, and longer while that holds up nobody, since a parked sequence has tokens computed again."""
        is_ready = wait_for(matchers, _PATIENCE_S + _PATIENCE_PER_MASK_S * len(matchers))
        deadline = time.monotonic() + _LONE_PATIENCE_S
        while not is_ready and len(self.groups) == 1 and not self._count_commands() and time.monotonic() < deadline:
            is_ready = wait_for(matchers, MASK_POLL_S)

    def _unpark(self, sequences: Sequence[SequenceState]) -> dict[SequenceState, _Parked]:
        """Takes those of these sequences out of `parked` whose masks have come."""
        ready = {}
        for sequence in sequences:
            if sequence in self.parked and all(matcher.is_ready for matcher in self.parked[sequence].matchers):
                ready[sequence] = self.parked.pop(sequence)
        return ready

    def _process(
        self, sequences: Sequence[SequenceState], chunks: Sequence[Chunk], results: Sequence[ChunkResult]
    ) -> Processed:
        updates: list[SequenceUpdate] = []
        outputs: dict[RequestGroup, list[Output | Deferred]] = {}
        failures: dict[RequestGroup, ErrorInfo] = {}
        live = [self._live[sequence] for sequence in sequences]
        for (state, group), chunk, result in zip(live, chunks, results, strict=True):
            if state.sequence in self.parked:
                updates.append(SequenceUpdate())
                continue
            if state.stats.cached_tokens is None:
                state.stats.cached_tokens = chunk.context_len
            try:
                update = state.process(chunk, result)
                outputs.setdefault(group, []).extend(state.take_outputs())
            except Exception as error:
                update = SequenceUpdate(finished=True)
                failures[group] = ErrorInfo.of(error, "The request failed")
            updates.append(update)
        going = [(i, state, group) for i, (state, group) in enumerate(live) if not updates[i].finished]
        if self.parked:
            going = [(i, state, group) for i, state, group in going if state.sequence not in self.parked]
        if matchers := [matcher for _, state, _ in going for matcher in state.matchers]:
            fill_masks(matchers)
        for i, state, group in going:
            try:
                if mask := state.token_mask():
                    updates[i] = updates[i]._replace(token_mask=mask)
            except Exception as error:
                updates[i], failures[group] = SequenceUpdate(finished=True), ErrorInfo.of(error, "The request failed")
        for sequence, update in zip(sequences, updates, strict=True):
            if update.finished:
                self.remove(sequence)
        return Processed(updates, {group: new for group, new in outputs.items() if group not in failures}, failures)

    def deliver(self, outputs: dict[RequestGroup, list[Output | Deferred]]) -> None:
        for group, new in outputs.items():
            if new:
                group.deliver(new)
            if group not in self.groups:
                group.deliver(None)
