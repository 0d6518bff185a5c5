"""Tokenizing, and incremental detokenizing."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, normalizers
from tokenizers.decoders import DecodeStream

from compile_engine.errors import RequestError

# Byte-level BPE spells the unprintable bytes with the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}
REPLACEMENT = "\ufffd"
ESCAPE = "\ufdd1"  # a noncharacter. Within a special token's spelling, it keeps that plain text
_CONTEXT_TOKENS = 6
_WINDOW_CHARS = 1 << 15
_CUT_TOKENS = 256  # more than cutting a word in two can add
_MAX_PENDING = 32  # tokens without text; each new one decodes them all again


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text is not valid Unicode: it has a lone surrogate at {error.start}.") from None
    return text


def dropping_escapes(backend: Any) -> Any:
    """Edits it. Special tokens are then looked for before the text is normalized."""
    for token in backend.get_added_tokens_decoder().values():
        if token.special and token.normalized:
            backend.add_special_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
    steps = [normalizers.Replace(ESCAPE, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.backend: Any = getattr(inner, "backend_tokenizer", None)
        # The first call turns off any saved truncation or padding, which must not happen during another thread's.
        self.encode("a")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.inner(check_unicode(text), add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def encode_escaped(self, text: str) -> list[int]:
        return self._escaping.encode(check_unicode(text), add_special_tokens=False).ids

    @cached_property
    def _escaping(self) -> Any:
        return dropping_escapes(copy.deepcopy(self.backend))

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Between the tokens that `encode` puts around a text."""
        before, after = self._text_frame
        return [*before, *token_ids, *after]

    @cached_property
    def _text_frame(self) -> tuple[list[int], list[int]]:
        bare = self.encode("a", add_special_tokens=False)
        wrapped = self.encode("a")
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]

    def framed_chat(self, token_ids: list[int]) -> list[int]:
        """Returns a whole chat's ids with the BOS and EOS that a GGUF file asks for, unless the template wrote them.

        llama.cpp adds them to every chat, so a file's template may leave them out. transformers never adds them.
        """
        before, after = self._chat_frame
        if token_ids[: len(before)] != before:
            token_ids = before + token_ids
        if after and token_ids[-len(after) :] != after:
            token_ids = token_ids + after
        return token_ids

    @cached_property
    def _chat_frame(self) -> tuple[list[int], list[int]]:
        if getattr(self.inner, "frames_chats", False):
            return self._text_frame
        return [], []

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Tells without tokenizing it whole, which takes seconds and hundreds of times its size in memory."""
        if len(text) > 4 * tokens and len(text) > tokens * self._longest_token:
            return True
        return len(text) > tokens and self.enough_of(text, tokens) is not None

    def enough_of(self, text: str, tokens: int, from_end: bool = False) -> str | None:
        """A start, or an end, that has far more than `tokens` tokens. None if only the whole text could."""
        count = 0
        for size in range(_WINDOW_CHARS, len(text), _WINDOW_CHARS):
            start = len(text) - size if from_end else size - _WINDOW_CHARS
            count += len(self.encode(text[start : start + _WINDOW_CHARS], add_special_tokens=False))
            if count > 2 * tokens + _CUT_TOKENS * size // _WINDOW_CHARS:
                return text[start:] if from_end else text[:size]
        return None

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.inner.get_vocab()))

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        if self.backend is not None:
            return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return self.inner.decode(token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    @cached_property
    def skipped(self) -> frozenset[int]:
        """The special tokens that `decode` leaves out."""
        added = self.inner.added_tokens_decoder
        return frozenset(token for token in added if added[token].special and not self.decode([token]))

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self.inner.added_tokens_decoder.items()}

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {token: self.added_tokens[token] for token in self.skipped}

    def special_ids(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of `texts` that are tokens which `decode` leaves out."""
        ids = {self.inner.convert_tokens_to_ids(text): text for text in texts}
        exact = [token for token, text in ids.items() if token is not None and self.decode([token], False) == text]
        return {token: ids[token] for token in exact if not self.decode([token])}

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        ids = self.encode("a", add_special_tokens=False)
        return ids, len(self.decode(ids, skip_special_tokens=False))

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text. No token of theirs spans a line feed."""
        anchor, length = self._anchor
        for lead in ("", "\n"):
            before, whole = (self.encode(part, add_special_tokens=False) for part in (lead, lead + text))
            decoded = self.decode([*anchor, *whole[len(before) :]], skip_special_tokens=False)[length:]
            if whole[: len(before)] == before and _leading_spaces(decoded) == _leading_spaces(text):
                return whole[len(before) :]
        raise RequestError(f"The tokenizer cannot start a token at {text[:40]!a}. Give token ids.")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        ids, length = self._anchor
        text = self.decode([*ids, token_id], skip_special_tokens=False)[length:]
        if REPLACEMENT in text:
            spelling = self.inner.convert_ids_to_tokens(token_id)
            if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(match[1])
            if all(char in _BYTE_OF for char in spelling):
                return bytes(_BYTE_OF[char] for char in spelling)
        return text.encode()


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def require_tokenizer(tokenizer: Tokenizer | None, need: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"The engine has no tokenizer, which is needed for {need}. Pass tokenizer= to load().")
    return tokenizer


class Detokenizer:
    """Turns a sequence's new tokens into text. A token's text depends on its neighbors, hence the context."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], shown: Mapping[int, str] | None = None) -> None:
        """Special tokens are left out, but for those in `shown`."""
        self._tokenizer = tokenizer
        self._shown = shown or {}
        self._restart(list(prompt_ids[-_CONTEXT_TOKENS:]))

    def _restart(self, context: list[int]) -> None:
        # Half a character would change once the other half follows.
        if REPLACEMENT in self._tokenizer.decode(context):
            context = self._tokenizer.encode("a", add_special_tokens=False)
        self._context = context
        self._pending = list[int]()
        self._stream = DecodeStream(context, skip_special_tokens=True) if self._tokenizer.backend else None

    def push(self, token_id: int) -> str:
        """The text that is now certain. The start of a character waits for its end."""
        if token_id in self._shown:
            text = self.rest() + self._shown[token_id]
            self._restart(self._context or self._tokenizer.encode("a", add_special_tokens=False))
            return text
        if token_id in self._tokenizer.skipped:
            return ""
        self._pending.append(token_id)
        if len(self._pending) > _MAX_PENDING:
            return self._flush()
        if self._stream:
            # It raises a bare Exception when an invalid byte changes the text of the bytes before it.
            with suppress(Exception):
                if text := self._stream.step(self._tokenizer.backend, token_id) or "":
                    self._context = self._pending
                    self._pending = []
                return text
            self._stream = None
        text = self.rest()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._restart(self._pending)
        return text

    def _flush(self) -> str:
        """The text of a run of invalid bytes, but for the last few, which may start a character."""
        whole = self.rest()
        context = self._context
        pending = self._pending
        anchor = self._tokenizer.encode("a", add_special_tokens=False)
        self._stream = None
        for kept in range(3, 8):  # until the cut is not within a character
            self._context = context
            self._pending = pending[:-kept]
            text = self.rest()
            self._context = anchor
            self._pending = pending[-kept:]
            if text + self.rest() == whole:
                break
        return text

    def rest(self) -> str:
        """The text of the tokens that are still waiting, which DecodeStream cannot flush."""
        if not self._pending:
            return ""
        decode = self._tokenizer.decode
        return decode(self._context + self._pending)[len(decode(self._context)) :]
