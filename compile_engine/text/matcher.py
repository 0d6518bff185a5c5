"""Follows a grammar token by token. llguidance says which tokens keep the text inside it."""

import copy
import json
import os
import re
import threading
import uuid
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from compile_engine.errors import RequestError, first_line
from compile_engine.text.grammar import MAX_GRAMMAR_CHARS, reason
from compile_engine.text.tokenizer import Tokenizer

# Of llguidance's parser, at one token. Its default of 2,000 ends a completion midway; its bound on a step's work stays.
_MAX_ALTERNATIVES = 50_000
_MAX_COMPILED = 16  # grammars that a vocabulary keeps. An agent sends the same tools with every turn
_MAX_MASK_THREADS = 8

_vocabularies: weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], "Vocabulary"]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def grammar_vocabulary(tokenizer: Tokenizer, size: int, as_text: Iterable[int] = ()) -> "Vocabulary":
    """Holds the GIL for about a second, once for each tokenizer.

    The special tokens in `as_text` count as the text that they spell. So a grammar is about text alone, and a mark may
    be one token or several, and may stand inside a string.
    """
    with _lock:
        known = _vocabularies.setdefault(tokenizer, {})
        if frozenset() not in known:
            known[frozenset()] = Vocabulary(_from_backend(tokenizer, size), size)
        plain = known[frozenset()].inner
        tokens = frozenset(token for token in as_text if token < size and plain.is_special_token(token))
        if tokens not in known:
            known[tokens] = Vocabulary(_with_text_tokens(plain, tokens), size)
        return known[tokens]


def _from_backend(tokenizer: Tokenizer, size: int) -> Any:
    """Its end token is a new one that is never sampled, since llguidance would not take an end token as text."""
    from llguidance import LLTokenizer

    try:
        if tokenizer.backend is None:
            raise ValueError("it is not backed by the tokenizers library.")
        backend = copy.copy(tokenizer.backend)
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([name := f"<{uuid.uuid4().hex}>"])
        end = backend.token_to_id(name)
        return LLTokenizer(backend.to_str(), max(size, end + 1), end)
    except ValueError as error:
        raise RequestError(f"This tokenizer does not support structured output: {first_line(error)}") from None


def _with_text_tokens(plain: Any, as_text: frozenset[int]) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    ids = {plain.decode_str([token]): token for token in as_text}
    splitter = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True)))})")

    class Source:
        eos_token_id, bos_token_id = plain.eos_token, None
        tokens = tuple(plain.decode_bytes([token]) for token in range(plain.vocab_size))
        special_token_ids = tuple({*filter(plain.is_special_token, range(plain.vocab_size))} - as_text)

        def __call__(self, text: str) -> list[int]:
            parts = ([ids[part]] if part in ids else plain.tokenize_str(part) for part in splitter.split(text))
            return [token for part in parts for token in part]

    return LLTokenizer(TokenizerWrapper(Source()))


class Vocabulary:
    def __init__(self, inner: Any, size: int) -> None:
        self.inner, self._size = inner, size
        self.mask_bytes = -(-inner.vocab_size // 32) * 4
        self._compiled: dict[tuple[str, frozenset[int]], GrammarMatcher] = {}  # the latest last

    def compile(
        self, lark: str, label: str, end_tokens: Iterable[int], parts: Mapping[str, str] | None = None
    ) -> "GrammarMatcher":
        """Slow, and so for the caller's thread. llguidance bounds its own work, and lets other threads run."""
        from llguidance import LLMatcher, LLParserLimits

        if max(map(len, [lark, *(parts or {}).values()])) > MAX_GRAMMAR_CHARS:
            raise RequestError(f"{label} has more than {MAX_GRAMMAR_CHARS} characters.")
        named = [{"name": name, "lark_grammar": text} for name, text in (parts or {}).items()]
        source = json.dumps({"grammars": [{"lark_grammar": lark}, *named]})
        key = source, frozenset(token for token in end_tokens if 0 <= token < self._size)
        if (found := self._compiled.get(key)) is None:
            limits = LLParserLimits(max_items_in_row=_MAX_ALTERNATIVES)
            # llguidance cannot roll back lexemes with these options, which only a user's own grammar has.
            rolls_back = not re.search(r"\b(?:stop|max_tokens)\s*=", source)
            found = GrammarMatcher(LLMatcher(self.inner, source, log_level=0, limits=limits), self, key[1], rolls_back)
            found.look_ahead(label)
        with _lock:
            self._compiled.pop(key, None)
            self._compiled = dict([*self._compiled.items(), (key, found)][-_MAX_COMPILED:])
        return found


class GrammarMatcher:
    """One completion's state in a grammar."""

    def __init__(self, matcher: Any, vocabulary: Vocabulary, end_tokens: frozenset[int], rolls_back: bool) -> None:
        self._matcher, self._vocabulary, self._end_tokens = matcher, vocabulary.inner, end_tokens
        self._mask_bytes, self._rolls_back = vocabulary.mask_bytes, rolls_back
        self._is_shared = True  # until its first token, with the request's other choices, which may wait for long
        self._forced: Sequence[int] = ()  # the tokens of the fixed text that comes next
        self._allowed: bytes | None = None
        self.may_end = False  # an end token ends the completion here, and is text elsewhere
        self.is_complete = False  # nothing more may follow
        self._advance()

    def copy(self) -> "GrammarMatcher":
        """Of one that is at its start."""
        return copy.copy(self)

    def after(self, text: str) -> "GrammarMatcher | None":
        """A copy that has read this text. None if the grammar does not allow it."""
        moved, tokens = self.copy(), self._vocabulary.greedy_tokenize(text)
        if tokens:
            moved._own()
            if moved._matcher.try_consume_tokens(tokens) < len(tokens):
                return None
            moved._forced = ()
            moved._advance()
        return moved

    @property
    def allowed(self) -> bytes:
        """A bit for each token that may come next."""
        return self._allowed or self.look_ahead("The grammar")

    def allows(self, token_id: int) -> bool:
        return bool(self.allowed[token_id // 8] >> token_id % 8 & 1)

    def accept(self, token_id: int) -> None:
        self._own()
        self._matcher.consume_token(token_id)
        self._forced = self._forced[1:]
        self._advance()
        self._check("The grammar")

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The mask after each draft token, for as long as the grammar allows them and goes on."""
        masks: list[bytes] = []
        self._own()
        ahead, count = copy.copy(self), 0
        for token_id in drafts if self._rolls_back else ():
            if token_id in self._end_tokens or not ahead.allows(token_id):
                break
            try:
                count += 1
                ahead.accept(token_id)
                if ahead.is_complete:
                    break
                masks.append(ahead.allowed)
            except RequestError:  # the request fails at its next token
                return []
        if count:
            self._matcher.rollback(count)
        return masks

    def look_ahead(self, label: str, computed: bytes | None = None) -> bytes:
        if self._forced:
            allowed = only(self._forced[0], self._mask_bytes)
        else:
            allowed = computed or self._matcher.compute_bitmask()
        self._check(label)
        if self.may_end:
            allowed = with_bits(with_bits(allowed, [self._vocabulary.eos_token], False), self._end_tokens, True)
        self._allowed = allowed
        return allowed

    def _own(self) -> None:
        if self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False

    def _check(self, label: str) -> None:
        if self._matcher.is_error():
            raise RequestError(f"{label} cannot be enforced: {reason(self._matcher.get_error())}")

    def _advance(self) -> None:
        self._forced, self._allowed = self._forced or self._forced_tokens(), None
        self.may_end = not self._forced and self._matcher.is_accepting()
        self.is_complete = self._matcher.is_stopped()

    def _forced_tokens(self) -> list[int]:
        """Of the fixed text that comes next. llguidance would tokenize all of it again at each token.

        Its tokens are wrong where the text spells a special token, or the tokenizer normalizes it.
        """
        matcher, vocabulary = self._matcher, self._vocabulary
        if not (tokens := matcher.compute_ff_tokens()):
            return []
        text, plain = matcher.compute_ff_bytes(), list(takewhile(lambda t: not vocabulary.is_special_token(t), tokens))
        if plain and text.startswith(vocabulary.decode_bytes(plain)):
            return plain
        return vocabulary.greedy_tokenize(text.decode(errors="ignore"))


def fill_masks(matchers: Iterable[GrammarMatcher]) -> None:
    """Computes the masks of a step's sequences in one call, on several threads."""
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    by_size: dict[int, list[GrammarMatcher]] = {}
    for matcher in matchers:
        if not matcher._allowed and not matcher._forced:
            by_size.setdefault(matcher._vocabulary.vocab_size, []).append(matcher)
    for size, group in by_size.items():
        if len(group) > 1:
            masks = allocate_token_bitmask(len(group), size)
            fill_next_token_bitmask_par(_executor(), [(each._matcher, i) for i, each in enumerate(group)], masks)
            for matcher, mask in zip(group, masks, strict=True):
                if not matcher._matcher.is_error():  # which its own request is to hear of
                    matcher.look_ahead("The grammar", mask.tobytes())


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    # Half of the cores, since the model's own threads spin for a while after a step.
    return LLExecutor(min(max((os.cpu_count() or 1) // 2, 1), _MAX_MASK_THREADS))


def only(token_id: int, mask_bytes: int) -> bytes:
    return with_bits(bytes(mask_bytes), [token_id], True)


def with_bits(mask: bytes, tokens: Iterable[int], value: bool) -> bytes:
    changed = bytearray(mask)
    for byte, bit in (divmod(token, 8) for token in tokens):
        changed[byte] = changed[byte] & ~(1 << bit) | value << bit
    return bytes(changed)
