"""A proposer drafts what followed the sequence's last n-gram before, in the sequence itself or in an earlier output."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_LENGTHS = (4, 2)  # of the n-grams that are indexed, best first
_LONGEST_MATCH = 32
_CORPUS_TOKENS = 2**16
_OUTPUT_TOKENS = 2**12
_Key = tuple[Hashable, ...]


class Occurrence(NamedTuple):
    token_ids: Sequence[int]
    start: int  # of what followed the n-gram

    def matched(self, sequence: Sequence[int]) -> int:
        """Returns how many of the tokens before `start` are also the last of `sequence`."""
        count = 0
        most = min(self.start, len(sequence), _LONGEST_MATCH)
        while count < most and self.token_ids[self.start - 1 - count] == sequence[-1 - count]:
            count += 1
        return count


class Match(NamedTuple):
    length: int  # of the sequence's end that has occurred before
    draft_ids: Sequence[int]  # what followed it there


class OutputCorpus:
    """A corpus has the latest outputs. Right drafts show in a request's timing, so each sees only its own scope."""

    def __init__(self) -> None:
        self._latest: dict[_Key, Occurrence] = {}
        self._outputs: deque[tuple[Hashable, Occurrence]] = deque()
        self._tokens = 0

    def add(self, scope: Hashable, token_ids: Sequence[int], prompt_len: int) -> None:
        """The prompt's last tokens are kept for matching, and are never drafted."""
        context = min(prompt_len, _LONGEST_MATCH)
        output = Occurrence(token_ids[prompt_len - context : prompt_len + _OUTPUT_TOKENS], context)
        self._latest.update(_ngrams(scope, output))
        self._outputs.append((scope, output))
        self._tokens += len(output.token_ids)
        while self._tokens > _CORPUS_TOKENS:
            scope, output = self._outputs.popleft()
            self._tokens -= len(output.token_ids)
            for key, _ in _ngrams(scope, output):
                if key in self._latest and self._latest[key].token_ids is output.token_ids:
                    del self._latest[key]

    def lookup(self, scope: Hashable, token_ids: Sequence[int]) -> Occurrence | None:
        return self._latest.get((scope, *token_ids[-_LENGTHS[0] :]))


def _ngrams(scope: Hashable, output: Occurrence) -> Iterator[tuple[_Key, Occurrence]]:
    tokens = output.token_ids
    length = _LENGTHS[0]
    for end in range(max(output.start, length), len(tokens)):
        yield (scope, *tokens[end - length : end]), Occurrence(tokens, end)


@dataclass
class NgramProposer:
    """A proposer serves one sequence, which only ever grows."""

    _after: dict[tuple[int, ...], int] = field(default_factory=dict)  # the place after an n-gram's latest occurrence
    _indexed: int = 0

    def propose(self, token_ids: Sequence[int], room: int, earlier: Occurrence | None = None) -> Match:
        """The longer the match, the longer the draft. So a wrong guess is cheap, and a run of right ones soon pays."""
        size = len(token_ids)
        for end in range(self._indexed, size):
            for length in _LENGTHS:
                if end >= length:
                    self._after[tuple(token_ids[end - length : end])] = end
        self._indexed = size
        starts = (self._after.get(tuple(token_ids[-length:])) for length in _LENGTHS)
        best = Occurrence(token_ids, next(filter(None, starts), 0))
        if earlier and earlier.matched(token_ids) > best.matched(token_ids):
            best = earlier
        length = best.matched(token_ids)
        num_drafts = min(max(length - 1, 0), room)
        return Match(length, best.token_ids[best.start : best.start + num_drafts])
