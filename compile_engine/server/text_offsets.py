"""Finds where each token begins in a text, for the `text_offset` of completions.

A token that has only a part of a character begins where the character does. One that adds no text, such as a BOS or a
token past a stop string, is at the place where the next text would begin.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from compile_engine.text.tokenizer import Detokenizer, Tokenizer


class _Mark(NamedTuple):
    """The text before a token."""

    certain_chars: int
    uncertain: str  # what follows those, unless this token or a later one completes a character in it

    @property
    def end(self) -> int:
        return self.certain_chars + len(self.uncertain)


class OffsetTracker:
    """Places tokens in the text that they were decoded to, which may come later than they do, and be cut short."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], shown: Mapping[int, str]) -> None:
        """`context` and `shown` must be those that the text was decoded with."""
        self._detokenizer = Detokenizer(tokenizer, context, shown)
        self._decoded_chars = 0
        self._text_chars = 0
        self._recent_text = ""  # the end of the text, as far back as a token may still be placed
        self._marks: deque[_Mark] = deque()

    def push(self, token_ids: Iterable[int], text: str, is_last: bool) -> list[int]:
        """Takes the next tokens and the next text. Returns the offsets of the tokens that the text has now reached."""
        recent_start = self._text_chars - len(self._recent_text)
        self._recent_text += text
        self._text_chars += len(text)
        for token_id in token_ids:
            self._marks.append(_Mark(self._decoded_chars, self._detokenizer.rest()))
            self._decoded_chars += len(self._detokenizer.push(token_id))
        offsets = []
        while self._marks and (is_last or self._marks[0].end <= self._text_chars):
            mark = self._marks.popleft()
            final = self._recent_text[mark.certain_chars - recent_start : mark.end - recent_start]
            kept_chars = sum(takewhile(bool, map(eq, mark.uncertain, final)))
            offsets.append(min(mark.certain_chars + kept_chars, self._text_chars))
        needed_from = self._marks[0].certain_chars if self._marks else self._decoded_chars
        self._recent_text = self._recent_text[needed_from - recent_start :]
        return offsets


def decoded_text(tokenizer: Tokenizer, token_ids: Sequence[int], shown: Mapping[int, str]) -> str:
    """Returns the text in which an `OffsetTracker` without context finds these tokens."""
    detokenizer = Detokenizer(tokenizer, (), shown)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.rest()


def prompt_offsets(tokenizer: Tokenizer, text: str, token_ids: Sequence[int]) -> list[int]:
    """Places tokens in the text that they were made from. Decoding them need not give that text back."""
    if tokenizer.backend is None:
        return _matched_offsets(tokenizer, text, token_ids)
    (encoding,) = tokenizer.backend.encode_batch([text])  # unlike `encode`, it lets other threads run
    if encoding.ids != list(token_ids):  # a tokenizer's Python class may do more than its backend
        return _matched_offsets(tokenizer, text, token_ids)
    offsets = []
    position = 0
    for start, end in encoding.offsets:
        # A span may leave out its token's leading space, and the tokens of one character share their span.
        offsets.append(position if start == end else min(start, position))
        position = max(position, end)
    return offsets


def _matched_offsets(tokenizer: Tokenizer, text: str, token_ids: Sequence[int]) -> list[int]:
    """Walks along the text by each token's spelling, for a tokenizer that reports no spans."""
    raw = text.encode()
    offsets = []
    position = 0  # in bytes
    chars = 0  # those that begin before `position`
    for token_id in token_ids:
        is_within_a_character = position < len(raw) and _continues_a_character(raw[position])
        offsets.append(chars - is_within_a_character)
        end = _token_end(raw, position, tokenizer.token_bytes(token_id), token_id in tokenizer.skipped)
        chars += sum(not _continues_a_character(byte) for byte in raw[position:end])
        position = end
    return offsets


def _token_end(raw: bytes, position: int, spelling: bytes, is_special: bool) -> int:
    """Returns where a token ends that begins at `position`. A tokenizer may add white space, or drop it."""
    if raw.startswith(spelling, position):
        return position + len(spelling)
    word = spelling.strip()
    start = position
    while word and raw[start : start + 1].isspace():
        start += 1
    if is_special and not raw.startswith(word, start):  # the tokenizer put it there
        return position
    return min(start + len(word), len(raw))


def _continues_a_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80
