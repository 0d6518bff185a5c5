"""This module adds a request's min_tokens, bad_words and allowed_token_ids to the rules of its generation config."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from compile_engine.sampling_params import BANNED, LogitBias, LogitRules, SamplingParams
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer
from compile_engine.validation import blaming


def request_rules(
    params: SamplingParams, rules: LogitRules | None, tokenizer: Tokenizer | None, vocab_size: int
) -> LogitRules | None:
    """Returns `rules` with what the request adds.

    `params.stop_token_ids` must be all that end a completion.
    """
    if params.min_tokens is not None:
        end_tokens = [token for token in params.stop_token_ids if 0 <= token < vocab_size]
        rules = rules or LogitRules()
        rules = rules._replace(banned_early=_ban(end_tokens), min_new_tokens=params.min_tokens, min_length=0)

    with blaming("bad_words"):
        banned_after: dict[tuple[int, ...], Any] = _banned_endings(params.bad_words, tokenizer, vocab_size)
    if params.allowed_token_ids:
        is_banned = np.ones(vocab_size, bool)
        is_banned[np.fromiter(params.allowed_token_ids, np.int64)] = False
        is_banned[banned_after.get((), [])] = True
        banned_after[()] = np.flatnonzero(is_banned)
    if not banned_after:
        return rules

    rules = rules or LogitRules()
    sequence_bias = {length: dict(by_prefix) for length, by_prefix in rules.sequence_bias.items()}
    for prefix, banned in banned_after.items():
        by_prefix = sequence_bias.setdefault(len(prefix), {})
        by_prefix[prefix] = _ban(banned, by_prefix.get(prefix))
    return rules._replace(sequence_bias=sequence_bias)


def _banned_endings(
    words: Iterable[str], tokenizer: Tokenizer | None, vocab_size: int
) -> dict[tuple[int, ...], list[int]]:
    """Returns tokens by those that come before them. As in vLLM, a word's last token is banned after its others."""
    spellings = list(_spellings(words))
    if not spellings:
        return {}
    banned_after: dict[tuple[int, ...], list[int]] = {}
    for token_ids in require_tokenizer(tokenizer, "bad_words").encode_each(spellings, add_special_tokens=False):
        banned = banned_after.setdefault(tuple(token_ids[:-1]), [])
        if token_ids and token_ids[-1] < vocab_size and token_ids[-1] not in banned:
            banned.append(token_ids[-1])
    return banned_after


def _spellings(words: Iterable[str]) -> set[str]:
    """Returns each word with and without a space before it."""
    spellings = set()
    for word in words:
        if stripped := word.lstrip():
            spellings |= {stripped, " " + stripped}
    return spellings


def _ban(token_ids: Sequence[int] | np.ndarray, existing: LogitBias | None = None) -> LogitBias:
    """Returns a bias that bans these distinct tokens, and keeps what `existing` does to all others."""
    banned = np.asarray(token_ids, np.int64)
    values = np.full(len(banned), BANNED, np.float32)
    if existing is None:
        return LogitBias(banned, values)
    is_kept = ~np.isin(existing.token_ids, banned)
    all_ids = np.concatenate([existing.token_ids[is_kept], banned])
    return LogitBias(all_ids, np.concatenate([existing.values[is_kept], values]))
