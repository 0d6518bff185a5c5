"""This module decides which grammar holds at each point of one completion, by where its parser stands."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from compile_engine.errors import RequestError
from compile_engine.text.grammar.matcher import GrammarMatcher
from compile_engine.text.matching.masks import single_token_mask, with_bits
from compile_engine.text.parsing.reply_parser import Phase, ReplyParser


class Grammars(NamedTuple):
    """Grammars holds the matchers for all choices of one prompt. Each matcher is at its start.

    Several in one field are alternatives. They cannot be one grammar: llguidance's lexer does not
    backtrack, so the start of a call in bare JSON would shut out an answer in JSON.
    """

    vocab_size: int
    end_tokens: frozenset[int]
    start: Sequence[GrammarMatcher] = ()  # These hold from the first token on.
    answer: Sequence[GrammarMatcher] = ()  # These hold after the reasoning.
    calls: GrammarMatcher | None = None  # This holds from where the model opens a call.
    single_call: bool = False
    # Then a call that `calls` fails to follow must not go on without it.
    has_strict_tool: bool = False
    budget: int | None = None  # It counts reasoning tokens.
    closer: Sequence[int] = ()  # These tokens end the reasoning when the budget is spent.


class Constraint:
    """A Constraint gives the token masks of one completion.

    It is strict if a grammar holds all but the reasoning. Otherwise it is lazy, and holds only open
    calls.
    """

    def __init__(self, grammars: Grammars, parser: ReplyParser | None) -> None:
        self.matchers = [matcher.copy() for matcher in grammars.start]  # The text still fits these.
        self.holds_call = False  # A grammar holds the open call, so it cannot fail to parse.
        self._grammars = grammars
        self._parser = parser
        self._is_strict = bool(grammars.start or grammars.answer)
        self._mask_bytes = (grammars.vocab_size + 7) // 8
        self._phase = Phase.START
        self._num_phase_changes = 0
        self._closing_tokens: list[int] = []  # These are still to be forced, to end the reasoning.
        self._closed_at_change = -1  # This was the number of phase changes when that began.
        self.follow(reasoning_tokens=0, unparsed="")

    @property
    def is_closing(self) -> bool:
        """Returns whether the tokens of the reasoning's closer are being forced."""
        return bool(self._closing_tokens)

    @property
    def is_complete(self) -> bool:
        if self._is_strict:
            return bool(self.matchers) and all(matcher.is_complete for matcher in self.matchers)
        return self._grammars.single_call and bool(self._parser and self._parser.num_calls) and not self.holds_call

    def mask(self) -> bytes | None:
        """Returns the mask of the next token, or None if any token may come."""
        if self._closing_tokens:
            return single_token_mask(self._closing_tokens[0], self._mask_bytes)
        if len(self.matchers) == 1:
            with self._giving_up_if_lazy():
                return self.matchers[0].allowed
        if self.matchers:
            masks = [np.frombuffer(matcher.allowed, np.uint8, self._mask_bytes) for matcher in self.matchers]
            return np.bitwise_or.reduce(masks).tobytes()
        if not self._is_strict:
            return None
        # The model must not evade a format by ending in its reasoning.
        end_tokens = (token for token in self._grammars.end_tokens if 0 <= token < self._grammars.vocab_size)
        return with_bits(b"\xff" * self._mask_bytes, end_tokens, False)

    def draft_masks(self, drafts: Sequence[int]) -> Sequence[bytes | None]:
        """Returns the mask after each of the first so many drafts.

        They count until `follow` reports a change.
        """
        if self._closing_tokens or len(self.matchers) > 1:
            return []
        if self.matchers:
            return self.matchers[0].draft_masks(drafts)
        return [self.mask()] * len(drafts)

    def is_end(self, token_id: int) -> bool | None:
        """Returns whether the token ends the completion, or None if no grammar decides that."""
        if self._closing_tokens:
            return False
        if self.matchers and token_id in self._grammars.end_tokens:
            return any(matcher.may_end for matcher in self.matchers)
        return None

    def accept(self, token_id: int) -> None:
        del self._closing_tokens[:1]
        if len(self.matchers) > 1:
            self.matchers = [matcher for matcher in self.matchers if matcher.allows(token_id)]
        with self._giving_up_if_lazy():
            for matcher in self.matchers:
                matcher.accept(token_id)

    def follow(self, reasoning_tokens: int, unparsed: str) -> bool:
        """Catches up with the parser after a token, and returns whether the grammar changed.

        `unparsed` is text that the parser has yet to see.
        """
        previous_matchers = self.matchers
        was_closing = self.is_closing
        if self._parser and self._parser.num_phase_changes != self._num_phase_changes:
            self._enter_phase(self._parser, unparsed)
        if not self._is_strict and self.matchers and self.matchers[0].is_complete:
            self._release_call()
        budget = self._grammars.budget
        is_spent = budget is not None and reasoning_tokens >= budget
        if self._phase is Phase.REASONING and is_spent and self._closed_at_change != self._num_phase_changes:
            self._closing_tokens = list(self._grammars.closer)
            self._closed_at_change = self._num_phase_changes
        return self.matchers != previous_matchers or self.is_closing != was_closing

    def close(self) -> None:
        """Frees the matchers of a completion that has ended, while the request's others go on."""
        self.matchers = []

    def _enter_phase(self, parser: ReplyParser, unparsed: str) -> None:
        previous_phase = self._phase
        self._phase = parser.phase
        self._num_phase_changes = parser.num_phase_changes
        self._closing_tokens = []
        if parser.phase is Phase.REASONING:
            self.matchers = []
        elif previous_phase is Phase.REASONING and self._grammars.answer:
            self._begin_answer(unparsed)
        elif parser.phase is Phase.CALL and not (self._is_strict and parser.num_calls):
            self._begin_call(parser.section + unparsed)
        elif not self._is_strict:
            self._release_call()

    def _begin_answer(self, text_so_far: str) -> None:
        advanced = [matcher.after(text_so_far) for matcher in self._grammars.answer]
        self.matchers = [matcher for matcher in advanced if matcher]
        if not self.matchers:
            self.matchers = [matcher.copy() for matcher in self._grammars.answer]

    def _begin_call(self, text_so_far: str) -> None:
        call_grammar = self._grammars.calls
        matcher = None
        if call_grammar:
            with self._giving_up_if_lazy():
                matcher = call_grammar.after(text_so_far)
        if matcher:
            self.matchers = [matcher]
        elif not self._is_strict:
            self.matchers = []
        self.holds_call = bool(matcher) or (self._is_strict and not call_grammar)

    def _release_call(self) -> None:
        self.matchers = []
        self.holds_call = False

    @contextmanager
    def _giving_up_if_lazy(self) -> Iterator[None]:
        """Lets a call that the model chose go on without its schema, if that proves too much for llguidance."""
        try:
            yield
        except RequestError:
            if self._is_strict or self._grammars.has_strict_tool:
                raise
            self._release_call()
