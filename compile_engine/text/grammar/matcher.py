"""This module compiles grammars for a vocabulary, into matchers that follow them token by token."""

import copy
import threading
import uuid
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from compile_engine.errors import RequestError, first_line
from compile_engine.text.grammar.response_format import Grammar, check_length
from compile_engine.text.matching.isolated import IsolatedGrammar, IsolatedMatcher, VocabularyProcess
from compile_engine.text.matching.local import GrammarSource, LocalMatcher, compile_lark
from compile_engine.text.matching.tokens import TokenSource, base_table, regrouped
from compile_engine.text.tokenizer import Tokenizer

GrammarMatcher = LocalMatcher | IsolatedMatcher

# This is for one vocabulary. An agent sends the same tools with every turn.
_MAX_KEPT_GRAMMARS = 16


class Vocabulary:
    """A Vocabulary holds llguidance's table of tokens, and the grammars that were last compiled for it."""

    def __init__(self, source: TokenSource, table: Any) -> None:
        self.source = source
        self.table = table
        self._process = VocabularyProcess(source)
        # The latest is last.
        self._compiled: dict[GrammarSource, LocalMatcher | IsolatedGrammar] = {}
        self._lock = threading.Lock()

    def compile(
        self,
        grammar: Grammar,
        label: str,
        end_tokens: Iterable[int],
        parts: Mapping[str, Grammar] | None = None,
    ) -> GrammarMatcher:
        """Returns a matcher at the start of a grammar, for one request.

        It is slow, so the caller's thread runs it. `parts` are the grammars that it refers to, by
        name. Unless all are plain, it runs in other processes.
        """
        parts = parts or {}
        all_grammars = [grammar, *parts.values()]
        check_length(max(len(part.text) for part in all_grammars), label)
        source = GrammarSource(
            text=grammar.text,
            parts=tuple((name, part.text) for name, part in parts.items()),
            end_tokens=frozenset(token for token in end_tokens if 0 <= token < self.source.size),
        )
        compiled = self._compiled.get(source)
        if compiled is None or compiled.is_spoiled:
            if all(part.is_plain for part in all_grammars):
                compiled = compile_lark(source, self.table, label)
            else:
                compiled = IsolatedGrammar(self._process, source, label)
        self._keep(source, compiled)
        return compiled.copy()

    def _keep(self, source: GrammarSource, compiled: LocalMatcher | IsolatedGrammar) -> None:
        with self._lock:
            evicted = self._compiled.pop(source, None)
            self._compiled[source] = compiled
            if len(self._compiled) > _MAX_KEPT_GRAMMARS:
                oldest = next(iter(self._compiled))
                evicted = self._compiled.pop(oldest)
        if isinstance(evicted, IsolatedGrammar) and evicted is not compiled:
            evicted.retire()


# A tokenizer has one vocabulary for each set of special tokens that count as text.
_vocabularies: weakref.WeakKeyDictionary[Tokenizer, dict[frozenset[int], Vocabulary]] = weakref.WeakKeyDictionary()
_vocabularies_lock = threading.RLock()


def grammar_vocabulary(tokenizer: Tokenizer, size: int, as_text: Iterable[int] = ()) -> Vocabulary:
    """Returns a tokenizer's vocabulary.

    The first call for a tokenizer holds the GIL for about a second. The special tokens in `as_text`
    count as the text that they spell. So a grammar is about text alone: a mark may be one token or
    several, and may stand inside a string.
    """
    with _vocabularies_lock:
        vocabularies = _vocabularies.setdefault(tokenizer, {})
        if frozenset() not in vocabularies:
            vocabularies[frozenset()] = _base_vocabulary(tokenizer, size)
        base = vocabularies[frozenset()]
        tokens = frozenset(token for token in as_text if token < size and base.table.is_special_token(token))
        if tokens not in vocabularies:
            vocabularies[tokens] = Vocabulary(base.source._replace(as_text=tokens), regrouped(base.table, tokens))
        return vocabularies[tokens]


def forget_grammars(tokenizer: Tokenizer) -> None:
    """Frees the tokenizer's tables, and ends their processes once no request has a matcher."""
    _vocabularies.pop(tokenizer, None)


def _base_vocabulary(tokenizer: Tokenizer, size: int) -> Vocabulary:
    try:
        if tokenizer.backend is None:
            raise ValueError("it is not backed by the tokenizers library.")
        backend = copy.copy(tokenizer.backend)
        backend.no_padding()
        backend.no_truncation()
        # llguidance would not take its end token as text, so it gets a new one, which is never
        # sampled.
        end_token = f"<{uuid.uuid4().hex}>"
        backend.add_special_tokens([end_token])
        source = TokenSource(
            tokenizer_json=backend.to_str(),
            size=size,
            end_token=backend.token_to_id(end_token),
        )
        return Vocabulary(source, base_table(source))
    except ValueError as error:
        raise RequestError(f"This tokenizer does not support structured output: {first_line(error)}") from None
