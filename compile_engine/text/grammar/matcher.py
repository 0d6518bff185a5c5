"""Compiles grammars for a vocabulary, and keeps the latest. Each gives a matcher, which follows it token by token."""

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

_MAX_COMPILED = 16  # grammars that a vocabulary keeps. An agent sends the same tools with every turn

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
            known[frozenset()] = _from_backend(tokenizer, size)
        base = known[frozenset()]
        tokens = frozenset(token for token in as_text if token < size and base.table.is_special_token(token))
        if tokens not in known:
            known[tokens] = Vocabulary(base.source._replace(as_text=tokens), regrouped(base.table, tokens))
        return known[tokens]


def forget_grammars(tokenizer: Tokenizer) -> None:
    """Frees the tokenizer's tables, and ends their processes once no request has a matcher."""
    _vocabularies.pop(tokenizer, None)


def _from_backend(tokenizer: Tokenizer, size: int) -> "Vocabulary":
    """Its end token is a new one that is never sampled, since llguidance would not take an end token as text."""
    try:
        if tokenizer.backend is None:
            raise ValueError("it is not backed by the tokenizers library.")
        backend = copy.copy(tokenizer.backend)
        backend.no_padding()
        backend.no_truncation()
        end = f"<{uuid.uuid4().hex}>"
        backend.add_special_tokens([end])
        source = TokenSource(backend.to_str(), size, backend.token_to_id(end))
        return Vocabulary(source, base_table(source))
    except ValueError as error:
        raise RequestError(f"This tokenizer does not support structured output: {first_line(error)}") from None


class Vocabulary:
    def __init__(self, source: TokenSource, table: Any) -> None:
        self.source = source
        self.table = table
        self._process = VocabularyProcess(source)
        self._compiled: dict[GrammarSource, LocalMatcher | IsolatedGrammar] = {}  # the latest last
        self._lock = threading.Lock()

    def compile(
        self, grammar: Grammar, label: str, end_tokens: Iterable[int], parts: Mapping[str, Grammar] | None = None
    ) -> GrammarMatcher:
        """Returns a matcher at the start of a grammar, for one request. It is slow, and so for the caller's thread.

        `parts` are the grammars that it refers to, by name. Unless all are plain, it runs in other processes.
        """
        parts = parts or {}
        grammars = [grammar, *parts.values()]
        check_length(max(len(each.text) for each in grammars), label)
        ends = frozenset(token for token in end_tokens if 0 <= token < self.source.size)
        source = GrammarSource(grammar.text, tuple((name, part.text) for name, part in parts.items()), ends)
        compiled = self._compiled.get(source)
        if compiled is None or compiled.is_spoiled:
            if all(each.is_plain for each in grammars):
                compiled = compile_lark(source, self.table, label)
            else:
                compiled = IsolatedGrammar(self._process, source, label)
        with self._lock:
            evicted = self._compiled.pop(source, None)
            self._compiled[source] = compiled
            if len(self._compiled) > _MAX_COMPILED:
                evicted = self._compiled.pop(next(iter(self._compiled)))
        if isinstance(evicted, IsolatedGrammar) and evicted is not compiled:
            evicted.retire()
        return compiled.copy()
