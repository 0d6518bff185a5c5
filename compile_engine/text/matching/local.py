"""Follows a grammar token by token, in this process. llguidance says which tokens keep the text inside it."""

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
from compile_engine.text.matching.masks import has_bit, only, with_bits

# Of llguidance's parser, at one token. Its default of 2,000 ends a completion midway; its bound on a step's work stays.
_MAX_ALTERNATIVES = 50_000
_MAX_MASK_THREADS = 8
_TOKEN_MARKER = b"\xff"  # in llguidance's fixed text, it stands before the id of a token that the grammar names


class GrammarSource(NamedTuple):
    text: str
    parts: tuple[tuple[str, str], ...]  # the names and texts of the grammars that it refers to
    end_tokens: frozenset[int]


def compile_lark(source: GrammarSource, table: Any, label: str, max_mask_items: int | None = None) -> "LocalMatcher":
    """Returns a matcher at the grammar's start, with its first mask. llguidance lets other threads run meanwhile."""
    from llguidance import LLMatcher, LLParserLimits

    named = [{"name": name, "lark_grammar": text} for name, text in source.parts]
    grammars = json.dumps({"grammars": [{"lark_grammar": source.text}, *named]})
    limits = LLParserLimits(max_items_in_row=_MAX_ALTERNATIVES, step_max_items=max_mask_items, verbose_errors=False)
    inner = LLMatcher(table, grammars, log_level=0, limits=limits)
    matcher = LocalMatcher(inner, table, source.end_tokens)
    matcher.look_ahead(label)
    return matcher


def reason(error: str) -> str:
    """Returns an error of llguidance's without the quotes from our own grammar, its state and its backtrace."""
    if error.startswith("NoExtensionBias"):
        return "it leads to a place where no token can follow."
    lines = (line.strip() for line in re.split("<state>|<backtrace>|<non-verbose/>", error)[0].splitlines())
    return " ".join(line for line in lines if line and not line.lstrip("0123456789 ").startswith("|"))[:500]


class LocalMatcher:
    """One completion's state in a grammar."""

    def __init__(self, matcher: Any, table: Any, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._table = table
        self._end_tokens = end_tokens
        self._mask_bytes = -(-table.vocab_size // 32) * 4
        self._is_shared = True  # until its first token, with the request's other choices, which may wait for long
        self._lexer_errors: set[str] = set()  # of all copies
        self._forced: Sequence[int] = ()  # the tokens of the fixed text that comes next
        self._allowed: bytes | None = None
        self.may_end = False  # an end token ends the completion here, and is text elsewhere
        self.is_complete = False  # nothing more may follow
        self._advance()

    @property
    def is_spoiled(self) -> bool:
        """All copies share one lexer. Once that has hit a limit, each of them fails."""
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
            moved._advance()
        return moved

    @property
    def allowed(self) -> bytes:
        """The mask of the next token."""
        return self._allowed or self.look_ahead("The grammar")

    def allows(self, token_id: int) -> bool:
        return has_bit(self.allowed, token_id)

    def ends_with(self, token_id: int) -> bool:
        return self.may_end and token_id in self._end_tokens

    def accept(self, token_id: int) -> None:
        self._unshare()
        self._matcher.consume_token(token_id)
        self._forced = self._forced[1:]
        self._advance()
        self._check("The grammar")

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the mask after each draft token, for as long as the grammar allows them and goes on."""
        # On a copy, since llguidance's rollback keeps a cached mask, which another text of that length would get.
        ahead = copy.copy(self)
        ahead._is_shared = True
        masks: list[bytes] = []
        with suppress(RequestError):  # the request hears of it if it really goes there
            for token_id in drafts:
                if token_id in self._end_tokens or not ahead.allows(token_id):
                    break
                ahead.accept(token_id)
                if ahead.is_complete:
                    break
                masks.append(ahead.allowed)
        return masks

    def look_ahead(self, label: str, computed: bytes | None = None) -> bytes:
        if self._forced:
            allowed = only(self._forced[0], self._mask_bytes)
        else:
            allowed = computed or self._matcher.compute_bitmask()
        self._check(label)
        if self.may_end:
            allowed = with_bits(with_bits(allowed, [self._table.eos_token], False), self._end_tokens, True)
        self._allowed = allowed
        return allowed

    def _unshare(self) -> None:
        if self._is_shared:
            self._matcher = self._matcher.deep_copy()
            self._is_shared = False

    def _check(self, label: str) -> None:
        if self._matcher.is_error():
            cause = reason(self._matcher.get_error())
            if cause.startswith("lexer error"):
                self._lexer_errors.add(cause)
            raise RequestError(f"{label} cannot be enforced: {cause}")

    def _advance(self) -> None:
        self._forced = self._forced or self._forced_tokens()
        self._allowed = None
        self.may_end = not self._forced and self._matcher.is_accepting()
        self.is_complete = self._matcher.is_stopped()

    def _forced_tokens(self) -> list[int]:
        """Returns the tokens of the fixed text that comes next, which llguidance would find again at each token.

        Its own are wrong where the text spells a special token, or the tokenizer normalizes it.
        """
        tokens = self._matcher.compute_ff_tokens()
        if not tokens:
            return []
        text = self._matcher.compute_ff_bytes().partition(_TOKEN_MARKER)[0]
        plain = list(takewhile(lambda token: not self._table.is_special_token(token), tokens))
        if plain and text.startswith(self._table.decode_bytes(plain)):
            return plain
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
            fill_next_token_bitmask_par(_executor(), [(each._matcher, i) for i, each in enumerate(group)], masks)
            for matcher, mask in zip(group, masks, strict=True):
                if not matcher._matcher.is_error():  # which its own request is to hear of
                    matcher.look_ahead("The grammar", mask.tobytes())


@cache
def _executor() -> Any:
    from llguidance import LLExecutor

    # Half of the cores, since the model's own threads spin for a while after a step.
    return LLExecutor(min(max((os.cpu_count() or 1) // 2, 1), _MAX_MASK_THREADS))
