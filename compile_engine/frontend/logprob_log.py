"""This module keeps log-probabilities in arrays, which take an eighth of the memory of a dict for each token."""

import dataclasses
from array import array
from collections.abc import Sequence
from typing import Any, TypeVar

from compile_engine.metadata.plan import TokenLogprob, TopLogprobs
from compile_engine.outputs import Completion

CompletionT = TypeVar("CompletionT", bound=Completion)
_LOGPROB_FIELDS = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")


class LogprobLog:
    """A log holds the log-probabilities of a run of tokens.

    Every token has the same number of alternatives.
    """

    def __init__(self) -> None:
        self._values = array("d")
        self._top_ids = array("i")
        self._top_values = array("d")

    def __len__(self) -> int:
        return len(self._values)

    def append(self, entry: TokenLogprob) -> None:
        self._values.append(entry.logprob)
        self._top_ids.extend(entry.top)
        self._top_values.extend(entry.top.values())

    def write(self, start: int, entries: Sequence[TokenLogprob]) -> None:
        """Appends the entries that the log lacks, where the first entry belongs at position `start`.

        Skipping the others lets a prompt's choices share one log.
        """
        for entry in entries[len(self) - start :]:
            self.append(entry)

    def value(self, index: int) -> float:
        return self._values[index]

    def top(self, index: int) -> TopLogprobs:
        width = len(self._top_ids) // len(self)
        span = slice(index * width, (index + 1) * width)
        return dict(zip(self._top_ids[span], self._top_values[span], strict=True))


class LogprobColumn(Sequence[Any]):
    """A column is a lazy sequence of a log's values, or of its alternatives.

    Each entry is made when it is read. A prompt's column begins with None, since the first token
    has no log-probability.
    """

    def __init__(self, log: LogprobLog, of_tops: bool, of_prompt: bool = False) -> None:
        self._read = log.top if of_tops else log.value
        self._indices = range(-1 if of_prompt else 0, len(log))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self._entry(index) for index in self._indices[position]]
        return self._entry(self._indices[position])

    def _entry(self, index: int) -> Any:
        return None if index < 0 else self._read(index)


def with_logprob_lists(completion: CompletionT) -> CompletionT:
    """Returns the completion with plain lists in place of its lazy columns."""
    lists = {}
    for name in _LOGPROB_FIELDS:
        if (column := getattr(completion, name)) is not None:
            lists[name] = column[:]
    return dataclasses.replace(completion, **lists) if lists else completion
