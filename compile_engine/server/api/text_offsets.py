"""This module finds where each token begins in a text, for the `text_offset` of completions.

A token that has only a part of a character begins where the character does. A token that adds no
text, such as a BOS or a token past a stop string, is placed where the next text would begin.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compile_engine.text.tokenizer import Detokenizer, Tokenizer


class _TextBefore(NamedTuple):
    """This record describes the decoded text that comes before a token."""

    certain_chars: int
    # This text follows those characters, unless a later token completes a character in it.
    uncertain: str

    @property
    def end(self) -> int:
        return self.certain_chars + len(self.uncertain)


class OffsetTracker:
    """Places tokens in their decoded text, which may come later than they do, and be cut short."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], shown: Mapping[int, str]) -> None:
        """Takes the `context` and the `shown` special tokens that the text is decoded with."""
        self._detokenizer = Detokenizer(tokenizer, context, shown)
        self._decoded_chars = 0
        self._text_chars = 0
        self._recent_text = ""  # the end of the text, as far back as a token may still be placed
        self._unplaced: deque[_TextBefore] = deque()

    def push(self, token_ids: Iterable[int], text: str, is_last: bool) -> list[int]:
        """Takes the next tokens and text, and returns the offsets of the tokens that it reaches."""
        recent_start = self._text_chars - len(self._recent_text)
        self._recent_text += text
        self._text_chars += len(text)
        for token_id in token_ids:
            self._unplaced.append(_TextBefore(self._decoded_chars, self._detokenizer.rest()))
            self._decoded_chars += len(self._detokenizer.push(token_id))

        offsets = []
        while self._unplaced and (is_last or self._unplaced[0].end <= self._text_chars):
            before = self._unplaced.popleft()
            actual = self._recent_text[before.certain_chars - recent_start : before.end - recent_start]
            kept_chars = _common_prefix_length(before.uncertain, actual)
            offsets.append(min(before.certain_chars + kept_chars, self._text_chars))

        needed_from = self._decoded_chars
        if self._unplaced:
            needed_from = self._unplaced[0].certain_chars
        self._recent_text = self._recent_text[needed_from - recent_start :]
        return offsets


def _common_prefix_length(first: str, second: str) -> int:
    length = 0
    for first_char, second_char in zip(first, second, strict=False):
        if first_char != second_char:
            break
        length += 1
    return length


def decoded_text(tokenizer: Tokenizer, token_ids: Sequence[int], shown: Mapping[int, str]) -> str:
    """Returns the text in which an `OffsetTracker` without context finds these tokens."""
    detokenizer = Detokenizer(tokenizer, (), shown)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.rest()


def prompt_offsets(tokenizer: Tokenizer, text: str, token_ids: Sequence[int]) -> list[int]:
    """Places tokens in the text that they were made from, which decoding need not give back."""
    # A placeholder id shows how many special tokens the tokenizer adds on each side of a text.
    frame = tokenizer.with_special_tokens([-1])
    num_before = frame.index(-1)
    num_after = len(frame) - num_before - 1
    text_ids = token_ids[num_before : len(token_ids) - num_after]
    return [0] * num_before + _text_offsets(tokenizer, text, text_ids) + [len(text)] * num_after


def _text_offsets(tokenizer: Tokenizer, text: str, text_ids: Sequence[int]) -> list[int]:
    spelling_by_id = {token_id: tokenizer.token_bytes(token_id) for token_id in set(text_ids)}
    spellings = [spelling_by_id[token_id] for token_id in text_ids]
    spans = _spans(tokenizer, text, text_ids)
    if spans is None:
        return _offsets_by_spelling(text, spellings)
    return _offsets_by_span(text, spellings, spans)


def _spans(tokenizer: Tokenizer, text: str, token_ids: Sequence[int]) -> list[tuple[int, int]] | None:
    """Returns each token's start and end in the text, as the tokenizer's backend reports them.

    It returns None for a tokenizer that is written in Python, or whose class does more than its
    backend.
    """
    if tokenizer.backend is None:
        return None
    # Unlike `encode`, `encode_batch` lets other threads run.
    (encoding,) = tokenizer.backend.encode_batch([text], add_special_tokens=False)
    return encoding.offsets if encoding.ids == list(token_ids) else None


def _offsets_by_span(text: str, spellings: Sequence[bytes], spans: Sequence[tuple[int, int]]) -> list[int]:
    # A span may leave out the spaces at its token's ends, and the tokens of one character share a span.
    offsets = []
    position = 0
    for spelling, (start, end) in zip(spellings, spans, strict=True):
        offset = min(start, position)
        offsets.append(offset)
        position = max(position, end)
        complete_characters = spelling.decode(errors="ignore")
        if spelling.endswith(b" ") and text.startswith(complete_characters, offset):
            position = max(position, offset + len(complete_characters))
    return offsets


def _offsets_by_spelling(text: str, spellings: Sequence[bytes]) -> list[int]:
    encoded = text.encode()
    offsets = []
    position = 0  # in bytes
    num_chars = 0  # of those that begin before `position`
    for spelling in spellings:
        if position < len(encoded) and _continues_a_character(encoded[position]):
            offsets.append(num_chars - 1)
        else:
            offsets.append(num_chars)
        end = _token_end(encoded, position, spelling)
        num_chars += sum(not _continues_a_character(byte) for byte in encoded[position:end])
        position = end
    return offsets


def _token_end(encoded: bytes, position: int, spelling: bytes) -> int:
    """Returns the end of the token at `position`. A tokenizer may add white space, or drop it."""
    if encoded.startswith(spelling, position):
        return position + len(spelling)
    word = spelling.strip()
    while word and encoded[position : position + 1].isspace():
        position += 1
    return min(position + len(word), len(encoded))


def _continues_a_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80
