"""From a step's results to each request's outputs, and to the next step's token masks. In the engine's thread."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence as Items
from dataclasses import dataclass

from compile_engine.engine.client import Output, SequenceStats
from compile_engine.engine.streams import Deferred, Deliver
from compile_engine.errors import ErrorInfo
from compile_engine.metadata.plan import Chunk, ChunkResult
from compile_engine.scheduler.scheduler import SchedulerOutput
from compile_engine.scheduler.sequence import Sequence, SequenceUpdate
from compile_engine.text.matcher import GrammarMatcher, fill_masks


class RequestState(ABC):
    """The output side of one sequence. It is made in the caller's thread, and never writes to the sequence."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence, self.stats = sequence, SequenceStats(sequence.prompt_len)

    @abstractmethod
    def process(self, chunk: Chunk, result: ChunkResult) -> SequenceUpdate:
        """Sets `stats.finish_reason` when it is done. Raises NotFiniteError if the model's output was not finite."""

    @abstractmethod
    def take_outputs(self) -> Items[Output | Deferred]:
        """Those that are ready."""

    @property
    def matchers(self) -> Items[GrammarMatcher]:
        """Of the grammars that hold its next token."""
        return ()

    def token_mask(self) -> bytes | None:
        return None


@dataclass(frozen=True, eq=False)
class RequestGroup:
    """The sequences of one request. If one fails, all end."""

    states: Items[RequestState]
    deliver: Deliver
    caller_waits: bool


class OutputProcessor:
    def __init__(self) -> None:
        self.groups: Counter[RequestGroup] = Counter()  # with the number of their unfinished sequences
        self._live: dict[Sequence, tuple[RequestState, RequestGroup]] = {}

    def add(self, group: RequestGroup) -> None:
        if not group.states:
            group.deliver(None)
        for state in group.states:
            self._live[state.sequence] = (state, group)
            self.groups[group] += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._live:
            _, group = self._live.pop(sequence)
            self.groups[group] -= 1
            if not self.groups[group]:
                del self.groups[group]

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._live

    def group_of(self, sequence: Sequence) -> RequestGroup:
        return self._live[sequence][1]

    def process(
        self, step: SchedulerOutput, results: Items[ChunkResult]
    ) -> tuple[list[SequenceUpdate], dict[RequestGroup, list[Output | Deferred]], dict[RequestGroup, ErrorInfo]]:
        """An update for each sequence of the step, and each request's outputs or else its error."""
        updates: list[SequenceUpdate] = []
        outputs: dict[RequestGroup, list[Output | Deferred]] = {}
        failures: dict[RequestGroup, ErrorInfo] = {}
        live = [self._live[sequence] for sequence in step.sequences]
        for (state, group), chunk, result in zip(live, step.plan.chunks, results, strict=True):
            if state.stats.cached_tokens is None:
                state.stats.cached_tokens = chunk.context_len
            try:
                update = state.process(chunk, result)
                outputs.setdefault(group, []).extend(state.take_outputs())
            except Exception as error:
                update, failures[group] = SequenceUpdate(finished=True), ErrorInfo.of(error, "The request failed")
            updates.append(update)
        going = [(i, state, group) for i, (state, group) in enumerate(live) if not updates[i].finished]
        if matchers := [matcher for _, state, _ in going for matcher in state.matchers]:
            fill_masks(matchers)
        for i, state, group in going:
            try:
                if mask := state.token_mask():
                    updates[i] = updates[i]._replace(token_mask=mask)
            except Exception as error:
                updates[i], failures[group] = SequenceUpdate(finished=True), ErrorInfo.of(error, "The request failed")
        for sequence, update in zip(step.sequences, updates, strict=True):
            if update.finished:
                self.remove(sequence)
        return updates, {group: new for group, new in outputs.items() if group not in failures}, failures

    def deliver(self, outputs: dict[RequestGroup, list[Output | Deferred]]) -> None:
        for group, new in outputs.items():
            if new:
                group.deliver(new)
            if group not in self.groups:
                group.deliver(None)
