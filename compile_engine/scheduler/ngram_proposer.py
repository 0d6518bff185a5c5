"""Speculative decoding by lookup: drafts what followed the last n-gram before, here or in an earlier output."""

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

    def matched(self, own: Sequence[int]) -> int:
        """How many of the tokens before it are the last of `own`."""
        count = 0
        most = min(self.start, len(own), _LONGEST_MATCH)
        while count < most and self.token_ids[self.start - 1 - count] == own[-1 - count]:
            count += 1
        return count


class OutputCorpus:
    """The latest outputs. Right drafts show in a request's timing, so it sees only those of its own scope."""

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
    """For one sequence, which only ever grows."""

    _after: dict[tuple[int, ...], int] = field(default_factory=dict)  # the place after an n-gram's latest occurrence
    _indexed: int = 0

    def propose(self, token_ids: Sequence[int], room: int, earlier: Occurrence | None = None) -> Sequence[int]:
        """The longer the match, the longer the draft. So a wrong guess is cheap, and a run of right ones soon pays."""
        size = len(token_ids)
        for end in range(self._indexed, size):
            for length in _LENGTHS:
                if end >= length:
                    self._after[tuple(token_ids[end - length : end])] = end
        self._indexed = size
        start = next(filter(None, (self._after.get(tuple(token_ids[-length:])) for length in _LENGTHS)), 0)
        own = Occurrence(token_ids, start)
        best = earlier if earlier and earlier.matched(token_ids) > own.matched(token_ids) else own
        return best.token_ids[best.start : best.start + min(max(best.matched(token_ids) - 1, 0), room)]
