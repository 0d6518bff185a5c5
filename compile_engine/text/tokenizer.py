"""This module turns text into token ids, and a stream of token ids back into text."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, normalizers
from tokenizers.decoders import DecodeStream

from compile_engine.errors import RequestError
from compile_engine.text.saved_tokenizer import SavedTokenizer

REPLACEMENT = "\ufffd"
# A noncharacter. Inside a special token's spelling, it keeps that spelling plain text.
ESCAPE = "\ufdd1"

# Byte-level BPE spells the unprintable bytes with the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE_BYTES}
_BYTE_OF_CHAR |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}

_WINDOW_CHARS = 1 << 15  # A long text's tokens are counted in windows of this size.
_TOKENS_PER_CUT = 256  # This is more than cutting a word in two can add.
_CONTEXT_TOKENS = 6
_MAX_PENDING_TOKENS = 32  # While tokens give no text, each new one decodes them all again.


class Tokenizer:
    """A Tokenizer wraps a transformers tokenizer, or the `SavedTokenizer` of a warm start.

    Its members are all that the engine uses of either. After a warm start, `as_transformers` and
    `transformers_copy` import transformers. It is safe to use from several threads.
    """

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.is_saved = isinstance(inner, SavedTokenizer)
        # This is the tokenizers library's object, or None for a tokenizer that is written in
        # Python.
        self.backend: Any = getattr(inner, "backend_tokenizer", None)
        # The first call turns off any saved truncation or padding, which must not happen during
        # another thread's call.
        self.encode("a")

    def as_transformers(self) -> Any:
        """Returns the transformers tokenizer.

        Requests share it, so the caller must not change it.
        """
        return self._inner.unpickle() if self.is_saved else self._inner

    def transformers_copy(self) -> Any:
        """Returns a copy of the transformers tokenizer, which the caller may change."""
        return copy.deepcopy(self._inner)

    # Settings

    @property
    def chat_template(self) -> Any:
        """Returns the chat template: a string, a dict of named templates, or None."""
        return self._inner.chat_template

    @chat_template.setter
    def chat_template(self, template: Any) -> None:
        self._inner.chat_template = template

    def template_source(self, with_tools: bool) -> str:
        """Returns the template for a chat.

        It raises ValueError if no named template is the default.
        """
        if self.is_saved:
            templates = self.chat_template
            if not isinstance(templates, dict):
                return templates
            if with_tools and "tool_use" in templates:
                return templates["tool_use"]
            if "default" in templates:
                return templates["default"]
        return self.as_transformers().get_chat_template(None, [] if with_tools else None)

    @property
    def frames_chats(self) -> bool:
        """Returns whether chats get a BOS and an EOS, as with a GGUF file. See `framed_chat`."""
        return bool(getattr(self._inner, "frames_chats", False))

    @frames_chats.setter
    def frames_chats(self, frames_chats: bool) -> None:
        self._inner.frames_chats = frames_chats

    @property
    def sanitizes_control_tokens(self) -> bool:
        """Returns whether a special token that a chat's message spells stays plain text."""
        return bool(getattr(self._inner, "sanitize_control_tokens", False))

    @property
    def response_template(self) -> Any:
        """Returns transformers' description of a reply. Most tokenizers have None."""
        return getattr(self._inner, "response_template", None)

    @property
    def model_max_length(self) -> int:
        return self._inner.model_max_length

    # The vocabulary

    @property
    def num_tokens(self) -> int:
        """Returns the size of the vocabulary, with the added tokens."""
        return len(self._inner)

    @property
    def num_base_tokens(self) -> int:
        """Returns the size of the vocabulary, without the added tokens."""
        return self._inner.vocab_size

    @property
    def eos_token_id(self) -> int | None:
        return self._inner.eos_token_id

    @property
    def all_special_ids(self) -> list[int]:
        return self._inner.all_special_ids

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """Returns the tokens that a chat template knows by name, such as `bos_token`."""
        return self._inner.special_tokens_map

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return self._inner.added_tokens_decoder

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        return {token_id: token.content for token_id, token in self.added_tokens_decoder.items()}

    @cached_property
    def skipped(self) -> frozenset[int]:
        """Returns the ids of the special tokens that `decode` leaves out."""
        special_ids = (token_id for token_id, token in self.added_tokens_decoder.items() if token.special)
        return frozenset(token_id for token_id in special_ids if not self.decode([token_id]))

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """Returns the text of each skipped token, by id."""
        return {token_id: self.added_tokens[token_id] for token_id in self.skipped}

    @cached_property
    def longest_token_chars(self) -> int:
        return max(map(len, self._inner.get_vocab()))

    def spellings(self, token_ids: list[int]) -> list[str]:
        """Returns each token as the vocabulary spells it, such as "Ġthe"."""
        return self._inner.convert_ids_to_tokens(token_ids)

    def special_ids(self, texts: Iterable[str]) -> dict[int, str]:
        """Returns, by id, those of the texts that are tokens which `decode` leaves out."""
        texts_by_id = {self._inner.convert_tokens_to_ids(text): text for text in texts}
        special = {}
        for token_id, text in texts_by_id.items():
            if token_id is None or self.decode([token_id], skip_special_tokens=False) != text:
                continue
            if not self.decode([token_id]):
                special[token_id] = text
        return special

    # Encoding

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_each([text], add_special_tokens)[0]

    def encode_each(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            check_unicode(text)
        if self.is_saved:
            # Only the call for a batch lets other threads run.
            return [each.ids for each in self.backend.encode_batch(texts, add_special_tokens=add_special_tokens)]
        return self._inner(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def encode_escaped(self, text: str) -> list[int]:
        """Encodes a text in which `ESCAPE` keeps some special tokens plain.

        The escapes get no tokens.
        """
        return self._escaping_backend.encode(check_unicode(text), add_special_tokens=False).ids

    @cached_property
    def _escaping_backend(self) -> Any:
        return dropping_escapes(copy.deepcopy(self.backend))

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes a text that follows another, so without the space that SentencePiece puts first."""
        # No token of SentencePiece spans a line feed, so a new token begins after one.
        for lead in ("", "\n"):
            lead_ids = self.encode(lead, add_special_tokens=False)
            joined_ids = self.encode(lead + text, add_special_tokens=False)
            text_ids = joined_ids[len(lead_ids) :]
            keeps_spaces = _leading_spaces(self._decode_mid_text(text_ids)) == _leading_spaces(text)
            if joined_ids[: len(lead_ids)] == lead_ids and keeps_spaces:
                return text_ids
        raise RequestError(f"The tokenizer cannot start a token at {text[:40]!a}. Give token ids.")

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Returns the ids between the special tokens that `encode` puts around a text."""
        prefix, suffix = self._text_frame
        return [*prefix, *token_ids, *suffix]

    def framed_chat(self, token_ids: list[int]) -> list[int]:
        """Returns a chat's ids with the BOS and EOS that a GGUF file asks for, unless the template wrote them.

        llama.cpp adds them to every chat, so a file's template may leave them out. transformers
        never adds them.
        """
        if not self.frames_chats:
            return token_ids
        prefix, suffix = self._text_frame
        if token_ids[: len(prefix)] != prefix:
            token_ids = prefix + token_ids
        if suffix and token_ids[-len(suffix) :] != suffix:
            token_ids = token_ids + suffix
        return token_ids

    @cached_property
    def _text_frame(self) -> tuple[list[int], list[int]]:
        bare_ids = self.encode("a", add_special_tokens=False)
        framed_ids = self.encode("a")
        start = framed_ids.index(bare_ids[0])
        return framed_ids[:start], framed_ids[start + len(bare_ids) :]

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Returns whether a text certainly has more than `tokens` tokens.

        It does not tokenize the whole text, which takes seconds and hundreds of times its size in
        memory.
        """
        if len(text) > 4 * tokens and len(text) > tokens * self.longest_token_chars:
            return True
        return len(text) > tokens and self.enough_of(text, tokens) is not None

    def enough_of(self, text: str, tokens: int, from_end: bool = False) -> str | None:
        """Returns a start, or an end, of the text that has far more than `tokens` tokens.

        The result is None if only the whole text could have that many.
        """
        num_tokens = 0
        for num_chars in range(_WINDOW_CHARS, len(text), _WINDOW_CHARS):
            start = len(text) - num_chars if from_end else num_chars - _WINDOW_CHARS
            window = text[start : start + _WINDOW_CHARS]
            num_tokens += len(self.encode(window, add_special_tokens=False))
            num_cuts = num_chars // _WINDOW_CHARS
            if num_tokens > 2 * tokens + _TOKENS_PER_CUT * num_cuts:
                return text[start:] if from_end else text[:num_chars]
        return None

    # Decoding

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        if self.backend is not None:
            return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return self._inner.decode(
            token_ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds in the middle of a text.

        They may be part of a character.
        """
        text = self._decode_mid_text([token_id])
        if REPLACEMENT in text:
            (spelling,) = self.spellings([token_id])
            if match := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(match[1])
            if all(char in _BYTE_OF_CHAR for char in spelling):
                return bytes(_BYTE_OF_CHAR[char] for char in spelling)
        return text.encode()

    def _decode_mid_text(self, token_ids: list[int]) -> str:
        """Decodes tokens after a letter, since a decoder may treat the start of a text differently."""
        anchor_ids, anchor_chars = self._anchor
        return self.decode([*anchor_ids, *token_ids], skip_special_tokens=False)[anchor_chars:]

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        anchor_ids = self.encode("a", add_special_tokens=False)
        return anchor_ids, len(self.decode(anchor_ids, skip_special_tokens=False))


def require_tokenizer(tokenizer: Tokenizer | None, need: str) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(f"The engine has no tokenizer, which is needed for {need}. Pass tokenizer= to load().")
    return tokenizer


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text is not valid Unicode: it has a lone surrogate at {error.start}.") from None
    return text


def dropping_escapes(backend: Any) -> Any:
    """Edits a backend so that it looks for special tokens first and then drops each `ESCAPE`, and returns it."""
    for token in backend.get_added_tokens_decoder().values():
        if token.special and token.normalized:
            settings = token.__getstate__() | {"normalized": False}
            backend.add_special_tokens([AddedToken(**settings)])
    steps = [normalizers.Replace(ESCAPE, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


class Detokenizer:
    """A Detokenizer turns a sequence's new tokens into text.

    A token's text depends on its neighbors, so it keeps a few earlier tokens as context. It leaves
    out special tokens, except those in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        shown: Mapping[int, str] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._shown = shown or {}
        self._context: list[int] = []
        self._pending: list[int] = []  # These tokens have given no text yet.
        self._stream: DecodeStream | None = None
        self._restart(list(prompt_ids[-_CONTEXT_TOKENS:]))

    def push(self, token_id: int) -> str:
        """Returns the text that is now certain. The start of a character waits for its end."""
        if token_id in self._shown:
            text = self.rest() + self._shown[token_id]
            self._restart(self._context or self._neutral_context())
            return text
        if token_id in self._tokenizer.skipped:
            return ""
        self._pending.append(token_id)
        if len(self._pending) > _MAX_PENDING_TOKENS:
            return self._flush()
        if self._stream:
            try:
                text = self._stream.step(self._tokenizer.backend, token_id) or ""
            except Exception:
                # It raises this when an invalid byte changes the text of earlier bytes.
                self._stream = None
            else:
                if text:
                    self._context = self._pending
                    self._pending = []
                return text
        text = self.rest()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._restart(self._pending)
        return text

    def rest(self) -> str:
        """Returns the text of the tokens that are still waiting, which DecodeStream cannot flush."""
        if not self._pending:
            return ""
        context_chars = len(self._tokenizer.decode(self._context))
        return self._tokenizer.decode(self._context + self._pending)[context_chars:]

    def _restart(self, context: list[int]) -> None:
        # Half a character would change once the other half follows.
        if REPLACEMENT in self._tokenizer.decode(context):
            context = self._neutral_context()
        self._context = context
        self._pending = []
        self._stream = None
        if self._tokenizer.backend:
            self._stream = DecodeStream(context, skip_special_tokens=True)

    def _neutral_context(self) -> list[int]:
        return self._tokenizer.encode("a", add_special_tokens=False)

    def _flush(self) -> str:
        """Returns the text of a run of invalid bytes, except the last few, which may start a character."""
        pending_text = self.rest()
        context = self._context
        pending = self._pending
        neutral_context = self._neutral_context()
        self._stream = None
        for num_kept in range(3, 8):  # The cut moves until it is not inside a character.
            self._context = context
            self._pending = pending[:-num_kept]
            text = self.rest()
            self._context = neutral_context
            self._pending = pending[-num_kept:]
            if text + self.rest() == pending_text:
                break
        return text
