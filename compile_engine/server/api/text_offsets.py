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
    frame = tokenizer.with_special_tokens([-1])
    num_before = frame.index(-1)
    num_after = len(frame) - num_before - 1
    text_ids = token_ids[num_before : len(token_ids) - num_after]
    spelled = {token_id: tokenizer.token_bytes(token_id) for token_id in set(text_ids)}
    spellings = [spelled[token_id] for token_id in text_ids]
    spans = _spans(tokenizer, text, text_ids)
    offsets = _offsets_by_spelling(text, spellings) if spans is None else _offsets_by_span(text, spellings, spans)
    return [0] * num_before + offsets + [len(text)] * num_after


def _spans(tokenizer: Tokenizer, text: str, token_ids: Sequence[int]) -> list[tuple[int, int]] | None:
    """Returns None for a tokenizer that is written in Python, or whose class does more than its backend."""
    if tokenizer.backend is None:
        return None
    # Unlike `encode`, it lets other threads run.
    (encoding,) = tokenizer.backend.encode_batch([text], add_special_tokens=False)
    return encoding.offsets if encoding.ids == list(token_ids) else None


def _offsets_by_span(text: str, spellings: Sequence[bytes], spans: Sequence[tuple[int, int]]) -> list[int]:
    """A span may leave out the spaces at its token's ends, and the tokens of one character share their span."""
    offsets = []
    position = 0
    for spelling, (start, end) in zip(spellings, spans, strict=True):
        offset = min(start, position)
        offsets.append(offset)
        position = max(position, end)
        whole_characters = spelling.decode(errors="ignore")
        if spelling.endswith(b" ") and text.startswith(whole_characters, offset):
            position = max(position, offset + len(whole_characters))
    return offsets


def _offsets_by_spelling(text: str, spellings: Sequence[bytes]) -> list[int]:
    raw = text.encode()
    offsets = []
    position = 0  # in bytes
    chars = 0  # those that begin before `position`
    for spelling in spellings:
        is_within_a_character = position < len(raw) and _continues_a_character(raw[position])
        offsets.append(chars - is_within_a_character)
        end = _token_end(raw, position, spelling)
        chars += sum(not _continues_a_character(byte) for byte in raw[position:end])
        position = end
    return offsets


def _token_end(raw: bytes, position: int, spelling: bytes) -> int:
    """Returns where a token ends that begins at `position`. A tokenizer may add white space, or drop it."""
    if raw.startswith(spelling, position):
        return position + len(spelling)
    word = spelling.strip()
    while word and raw[position : position + 1].isspace():
        position += 1
    return min(position + len(word), len(raw))


def _continues_a_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80
