"""This module follows a grammar token by token, in this process.

llguidance says which tokens it allows.
"""

import copy
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from compile_engine.errors import RequestError
from compile_engine.text.matching.masks import has_bit, single_token_mask, with_bits

# llguidance's parser may have this many alternatives at one token. Its default of 2,000 ends a
# completion midway. Its limit on a step's work stays.
_MAX_ALTERNATIVES = 50_000
_MAX_MASK_THREADS = 8
_MAX_ERROR_CHARS = 500
# In llguidance's fixed text, this byte stands before the id of a token that the grammar names.
_TOKEN_MARKER = b"\xff"


class GrammarSource(NamedTuple):
    text: str
    parts: tuple[tuple[str, str], ...]  # It refers to these grammars. Each has a name and a text.
    end_tokens: frozenset[int]


def compile_lark(
    source: GrammarSource,
    table: Any,
    label: str,
    max_mask_items: int | None = None,
) -> "LocalMatcher":
    """Returns a matcher at the grammar's start, with its first mask.

    llguidance lets other threads run meanwhile.
    """
    from llguidance import LLMatcher, LLParserLimits

    parts = [{"name": name, "lark_grammar": text} for name, text in source.parts]
    grammars = json.dumps({"grammars": [{"lark_grammar": source.text}, *parts]})
    limits = LLParserLimits(
        max_items_in_row=_MAX_ALTERNATIVES,
        step_max_items=max_mask_items,
        verbose_errors=False,
    )
    matcher = LocalMatcher(LLMatcher(table, grammars, log_level=0, limits=limits), table, source.end_tokens)
    matcher.compute_mask(label)
    return matcher


def readable_error(error: str) -> str:
    """Returns an error of llguidance's without the quotes from our own grammar, its state and its backtrace."""
    if error.startswith("NoExtensionBias"):
        return "it leads to a place where no token can follow."
    message = re.split("<state>|<backtrace>|<non-verbose/>", error)[0]
    lines = []
    for line in map(str.strip, message.splitlines()):
        quotes_the_grammar = line.lstrip("0123456789 ").startswith("|")
        if line and not quotes_the_grammar:
            lines.append(line)
    return " ".join(lines)[:_MAX_ERROR_CHARS]


class LocalMatcher:
    """A LocalMatcher is one completion's state in a grammar."""

    def __init__(self, matcher: Any, table: Any, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._table = table
        self._end_tokens = end_tokens
        # llguidance's masks are whole 32-bit words.
        self._mask_bytes = (table.vocab_size + 31) // 32 * 4
        # Until its first token, it shares its state with the request's other choices, which may
        # wait long.
        self._is_shared = True
        self._lexer_errors: set[str] = set()  # All copies share this set.
        self._forced: Sequence[int] = ()  # These tokens spell the fixed text that comes next.
        self._allowed: bytes | None = None
        self.may_end = False  # An end token ends the completion here. Elsewhere it is text.
        self.is_complete = False  # Nothing more may follow.
        self._update_position()

    @property
    def is_spoiled(self) -> bool:
        """Returns whether the lexer has hit a limit.

        All copies share it, so each of them then fails.
        """
        return bool(self._lexer_errors)

    def copy(self) -> "LocalMatcher":
        """Copies a matcher that is at its start."""
        return copy.copy(self)

    def after(self, text: str) -> "LocalMatcher | None":
        """Returns a copy that has read this text, or None if the grammar does not allow it."""
        moved = self.copy()
        if tokens := self._table.greedy_tokenize(text):
            moved._unshare()
            if moved._matcher.try_consume_tokens(tokens) < len(tokens):
                return None
            moved._forced = ()
            moved._update_position()
        return moved

    @property
    def allowed(self) -> bytes:
        """Returns the mask of the next token."""
        return self._allowed or self.compute_mask("The grammar")

    def allows(self, token_id: int) -> bool:
        return has_bit(self.allowed, token_id)

    def ends_with(self, token_id: int) -> bool:
        return self.may_end and token_id in self._end_tokens

    def accept(self, token_id: int) -> None:
        self._unshare()
        self._matcher.consume_token(token_id)
        self._forced = self._forced[1:]
        self._update_position()
        self._raise_if_failed("The grammar")

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the mask after each draft token, for as long as the grammar allows them and goes on."""
        # It works on a copy, since llguidance's rollback keeps a cached mask, which another text of
        # that length would get.
        drafted = copy.copy(self)
        drafted._is_shared = True
        masks: list[bytes] = []
        with suppress(RequestError):  # The request hears of it if it really goes there.
            for token_id in drafts:
                if token_id in self._end_tokens or not drafted.allows(token_id):
                    break
                drafted.accept(token_id)
                if drafted.is_complete:
                    break
                masks.append(drafted.allowed)
        return masks

    def compute_mask(self, label: str, computed: bytes | None = None) -> bytes:
        """Computes and keeps the next token's mask.

        `computed` is llguidance's own, if the caller has it.
        """
        if self._forced:
            allowed = single_token_mask(self._forced[0], self._mask_bytes)
        else:
            allowed = computed or self._matcher.compute_bitmask()
        self._raise_if_failed(label)
        if self.may_end:  # The model's end tokens take the place of llguidance's own.
            allowed = with_bits(allowed, [self._table.eos_token], False)
            allowed = with_bits(allowed, self._end_tokens, True)
        self._allowed = allowed
        return allowed

    def _unshare(self) -> None:
        if self._is_shared:
            self._matcher = self._matcher.deep_copy()
            self._is_shared = False

    def _raise_if_failed(self, label: str) -> None:
        if self._matcher.is_error():
            cause = readable_error(self._matcher.get_error())
            if cause.startswith("lexer error"):
                self._lexer_errors.add(cause)
            raise RequestError(f"{label} cannot be enforced: {cause}")

    def _update_position(self) -> None:
        self._forced = self._forced or self._forced_tokens()
        self._allowed = None
        self.may_end = not self._forced and self._matcher.is_accepting()
        self.is_complete = self._matcher.is_stopped()

    def _forced_tokens(self) -> list[int]:
        """Returns the tokens of the fixed text that comes next, which llguidance would find again at each token.

        llguidance's own tokens are wrong where the text spells a special token, or the tokenizer
        normalizes it.
        """
        tokens = self._matcher.compute_ff_tokens()
        if not tokens:
            return []
        text = self._matcher.compute_ff_bytes().partition(_TOKEN_MARKER)[0]
        text_tokens = list(takewhile(lambda token: not self._table.is_special_token(token), tokens))
        if text_tokens and text.startswith(self._table.decode_bytes(text_tokens)):
            return text_tokens
        return self._table.greedy_tokenize(text.decode(errors="ignore"))


def fill_masks(matchers: Iterable[object]) -> None:
    """Computes the masks of a step's local matchers in one call, on several threads."""
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    by_size: dict[int, list[LocalMatcher]] = {}
    for matcher in matchers:
        if isinstance(matcher, LocalMatcher) and not matcher._allowed and not matcher._forced:
            by_size.setdefault(matcher._table.vocab_size, []).append(matcher)
    for size, group in by_size.items():
        if len(group) > 1:
            masks = allocate_token_bitmask(len(group), size)
            rows = [(matcher._matcher, row) for row, matcher in enumerate(group)]
            fill_next_token_bitmask_par(_executor(), rows, masks)
            for matcher, mask in zip(group, masks, strict=True):
                if not matcher._matcher.is_error():  # Only its own request is to hear of an error.
                    matcher.compute_mask("The grammar", mask.tobytes())


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    # It takes half of the cores, since the model's own threads spin for a while after a step.
    num_threads = max((os.cpu_count() or 1) // 2, 1)
    return LLExecutor(min(num_threads, _MAX_MASK_THREADS))
