"""Decides which grammar holds at each point of one completion, by where its parser stands."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from compile_engine.errors import RequestError
from compile_engine.text.grammar.matcher import GrammarMatcher
from compile_engine.text.matching.masks import only, with_bits
from compile_engine.text.parsing.reply_parser import Phase, ReplyParser


class Grammars(NamedTuple):
    """For all choices of one prompt. Each is at its start.

    Several are alternatives. They cannot be one grammar: llguidance's lexer does not backtrack, so the start of a call
    in bare JSON would shut out an answer in JSON.
    """

    vocab_size: int
    end_tokens: frozenset[int]
    start: Sequence[GrammarMatcher] = ()  # from the first token on
    answer: Sequence[GrammarMatcher] = ()  # after the reasoning
    calls: GrammarMatcher | None = None  # from where the model opens a call
    single_call: bool = False
    has_strict_tool: bool = False  # so a call that `calls` fails to follow must not go on without it
    budget: int | None = None  # of reasoning tokens
    closer: Sequence[int] = ()  # the tokens that end the reasoning when that is spent


class Constraint:
    def __init__(self, grammars: Grammars, parser: ReplyParser | None) -> None:
        self._grammars = grammars
        self._parser = parser
        self._is_strict = bool(grammars.start or grammars.answer)
        self._mask_bytes = -(-grammars.vocab_size // 8)
        self.matchers = [matcher.copy() for matcher in grammars.start]  # those that the text still fits
        self._phase = Phase.START
        self._changes = 0
        self._closing: list[int] = []  # the tokens that are still to be forced, to end the reasoning
        self._closed_at = -1  # the parser's count of changes when that began
        self.holds_call = False  # the open call cannot fail to parse
        self.follow(0, "")

    def mask(self) -> bytes | None:
        if self._closing:
            return only(self._closing[0], self._mask_bytes)
        if len(self.matchers) == 1:
            with self._giving_up_if_lazy():
                return self.matchers[0].allowed
        if self.matchers:
            masks = [np.frombuffer(matcher.allowed, np.uint8, self._mask_bytes) for matcher in self.matchers]
            return np.bitwise_or.reduce(masks).tobytes()
        # The model must not evade a format by ending in its reasoning.
        ends = (token for token in self._grammars.end_tokens if 0 <= token < self._grammars.vocab_size)
        return with_bits(b"\xff" * self._mask_bytes, ends, False) if self._is_strict else None

    def draft_masks(self, drafts: Sequence[int]) -> Sequence[bytes | None]:
        """The mask after each of the first so many draft tokens. They count only until `follow` reports a change."""
        if self._closing or len(self.matchers) > 1:
            return []
        return self.matchers[0].draft_masks(drafts) if self.matchers else [self.mask()] * len(drafts)

    def is_end(self, token_id: int) -> bool | None:
        """Whether the token ends the completion. None if that is not a grammar's to say."""
        if self._closing:
            return False
        if self.matchers and token_id in self._grammars.end_tokens:
            return any(matcher.may_end for matcher in self.matchers)
        return None

    @property
    def is_closing(self) -> bool:
        return bool(self._closing)

    def accept(self, token_id: int) -> None:
        del self._closing[:1]
        if len(self.matchers) > 1:
            self.matchers = [matcher for matcher in self.matchers if matcher.allows(token_id)]
        with self._giving_up_if_lazy():
            for matcher in self.matchers:
                matcher.accept(token_id)

    @contextmanager
    def _giving_up_if_lazy(self) -> Iterator[None]:
        """If a schema proves too much for llguidance midway, a call that the model chose goes on without it."""
        try:
            yield
        except RequestError:
            if self._is_strict or self._grammars.has_strict_tool:
                raise
            self.matchers = []
            self.holds_call = False

    def close(self) -> None:
        """Frees the matchers of a completion that has ended, while the request's others go on."""
        self.matchers = []

    @property
    def is_complete(self) -> bool:
        if self._is_strict:
            return bool(self.matchers) and all(matcher.is_complete for matcher in self.matchers)
        return self._grammars.single_call and bool(self._parser and self._parser.num_calls) and not self.holds_call

    def follow(self, reasoning_tokens: int, unparsed: str) -> bool:
        """Call it after each token. `unparsed` is text that the parser has yet to see. Says if the grammar changed."""
        before = (self.matchers, self.is_closing)
        budget = self._grammars.budget
        if self._parser and self._parser.changes != self._changes:
            self._enter(self._parser, unparsed)
        if not self._is_strict and self.matchers and self.matchers[0].is_complete:
            self.matchers = []
            self.holds_call = False
        is_spent = budget is not None and reasoning_tokens >= budget
        if self._phase is Phase.REASONING and is_spent and self._closed_at != self._changes:
            self._closing, self._closed_at = list(self._grammars.closer), self._changes
        return before != (self.matchers, self.is_closing)

    def _enter(self, parser: ReplyParser, unparsed: str) -> None:
        grammars = self._grammars
        previous = self._phase
        self._phase = parser.phase
        self._changes = parser.changes
        self._closing = []
        if parser.phase is Phase.REASONING:
            self.matchers = []
        elif previous is Phase.REASONING and grammars.answer:
            moved = [matcher.after(unparsed) for matcher in grammars.answer]
            self.matchers = [*filter(None, moved)] or [matcher.copy() for matcher in grammars.answer]
        elif parser.phase is Phase.CALL and not (self._is_strict and parser.num_calls):
            calls = None
            with self._giving_up_if_lazy():
                calls = grammars.calls and grammars.calls.after(parser.section + unparsed)
            if calls:
                self.matchers = [calls]
            elif not self._is_strict:
                self.matchers = []
            self.holds_call = bool(calls) or (self._is_strict and not grammars.calls)
        elif not self._is_strict:
            self.matchers = []
            self.holds_call = False
