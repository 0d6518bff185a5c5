"""The output processor turns a step's results into each request's outputs, and into the next step's token masks."""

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
from compile_engine.scheduler.batch import SchedulerOutput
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
    """A state is the output side of one sequence. The caller's thread makes it. It never writes the sequence."""

    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        self.stats = SequenceStats(sequence.prompt_len)

    @abstractmethod
    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        """Takes one step's result, and sets `stats.finish_reason` at the end.

        Raises NotFiniteError if the model's output was not finite.
        """

    @abstractmethod
    def take_outputs(self) -> Sequence[Output | Deferred]:
        """Returns the outputs that are ready, each only once."""

    @property
    def matchers(self) -> Sequence[GrammarMatcher]:
        """Returns the matchers of the grammars that constrain the next token."""
        return ()

    def token_mask(self) -> bytes | None:
        return None


@dataclass(frozen=True, eq=False)
class RequestGroup:
    """A group is the sequences of one request. If one fails, all end."""

    states: Sequence[RequestState]
    deliver: Deliver
    caller_waits: bool


class _Live(NamedTuple):
    state: RequestState
    group: RequestGroup


class Processed(NamedTuple):
    updates: list[SequenceUpdate]  # for each sequence
    outputs: dict[RequestGroup, list[Output | Deferred]]
    failures: dict[RequestGroup, ErrorInfo]  # of the requests that have no outputs for that reason


class _Parked(NamedTuple):
    """This step's result waits for the runners of these matchers."""

    chunk: Chunk
    result: ChunkResult
    matchers: list[IsolatedMatcher]


class OutputProcessor:
    """A sequence whose next mask is late is parked: it leaves the scheduler, and comes back as after a preemption."""

    def __init__(self, count_commands: Callable[[], int]) -> None:
        self.groups: Counter[RequestGroup] = Counter()  # with the number of their unfinished sequences
        self.parked: dict[SequenceState, _Parked] = {}
        self._live: dict[SequenceState, _Live] = {}
        self._count_commands = count_commands

    def add(self, group: RequestGroup) -> None:
        if not group.states:
            group.deliver(None)
        for state in group.states:
            self._live[state.sequence] = _Live(state, group)
            self.groups[group] += 1

    def remove(self, sequence: SequenceState) -> None:
        self.parked.pop(sequence, None)
        if sequence in self._live:
            group = self._live.pop(sequence).group
            self.groups[group] -= 1
            if not self.groups[group]:
                del self.groups[group]

    def __contains__(self, sequence: SequenceState) -> bool:
        """Says whether the sequence still wants the results of a step."""
        return sequence in self._live and sequence not in self.parked

    def group_of(self, sequence: SequenceState) -> RequestGroup:
        return self._live[sequence].group

    def process(self, step: SchedulerOutput, results: Sequence[ChunkResult]) -> Processed:
        """Processes a step. A sequence that this parks gets no tokens yet, and must leave the scheduler."""
        sent: list[IsolatedMatcher] = []
        for sequence, chunk, result in zip(step.sequences, step.plan.chunks, results, strict=True):
            if matchers := self._live[sequence].state.matchers:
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
        processed = Processed(updates=[], outputs={}, failures={})
        continuing: dict[int, _Live] = {}  # by the index of the update
        for sequence, chunk, result in zip(sequences, chunks, results, strict=True):
            if sequence in self.parked:
                processed.updates.append(SequenceUpdate())
                continue
            live = self._live[sequence]
            state, group = live
            if state.stats.cached_tokens is None:
                state.stats.cached_tokens = chunk.context_len
            try:
                update = state.process(chunk, result)
                processed.outputs.setdefault(group, []).extend(state.take_outputs())
            except Exception as error:
                update = SequenceUpdate(finished=True)
                processed.failures[group] = ErrorInfo.of(error, "The request failed")
            if not update.finished:
                continuing[len(processed.updates)] = live
            processed.updates.append(update)

        _add_masks(continuing, processed)
        for sequence, update in zip(sequences, processed.updates, strict=True):
            if update.finished:
                self.remove(sequence)
        for group in processed.failures:
            processed.outputs.pop(group, None)
        return processed

    def deliver(self, outputs: dict[RequestGroup, list[Output | Deferred]]) -> None:
        """Sends each request its new outputs, and its end if it has ended."""
        for group, new_outputs in outputs.items():
            if new_outputs:
                group.deliver(new_outputs)
            if group not in self.groups:
                group.deliver(None)


def _add_masks(continuing: dict[int, _Live], processed: Processed) -> None:
    """Gives the updates of the sequences under a grammar their next masks, which are all filled in one call."""
    if matchers := [matcher for live in continuing.values() for matcher in live.state.matchers]:
        fill_masks(matchers)
    updates = processed.updates
    for index, (state, group) in continuing.items():
        try:
            if mask := state.token_mask():
                updates[index] = updates[index]._replace(token_mask=mask)
        except Exception as error:
            updates[index] = SequenceUpdate(finished=True)
            processed.failures[group] = ErrorInfo.of(error, "The request failed")
