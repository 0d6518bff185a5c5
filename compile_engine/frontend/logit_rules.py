"""This module adds a request's min_tokens, bad_words and allowed_token_ids to the rules of its generation config."""

from collections.abc import Collection, Iterable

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

    banned_after: dict[tuple[int, ...], list[int]] = {}  # by the tokens that come before them
    if params.allowed_token_ids:
        banned_after[()] = np.setdiff1d(np.arange(vocab_size), list(params.allowed_token_ids)).tolist()
    with blaming("bad_words"):
        # As in vLLM, a word's last token is banned after its other tokens.
        for spelling in _spellings(params.bad_words):
            token_ids = require_tokenizer(tokenizer, "bad_words").encode(spelling, add_special_tokens=False)
            banned = banned_after.setdefault(tuple(token_ids[:-1]), [])
            if token_ids and token_ids[-1] < vocab_size:
                banned.append(token_ids[-1])
    if not banned_after:
        return rules

    rules = rules or LogitRules()
    sequence_bias = {length: dict(by_prefix) for length, by_prefix in rules.sequence_bias.items()}
    for prefix, banned in banned_after.items():
        by_prefix = sequence_bias.setdefault(len(prefix), {})
        by_prefix[prefix] = _ban(banned, by_prefix.get(prefix))
    return rules._replace(sequence_bias=sequence_bias)


def _spellings(words: Iterable[str]) -> set[str]:
    """Returns each word with and without a space before it."""
    spellings = set()
    for word in words:
        if stripped := word.lstrip():
            spellings |= {stripped, " " + stripped}
    return spellings


def _ban(token_ids: Collection[int], existing: LogitBias | None = None) -> LogitBias:
    """Returns a bias that bans these tokens, and keeps what `existing` does to all others."""
    biases: dict[int, float] = {}
    if existing:
        biases = dict(zip(existing.token_ids.tolist(), existing.values.tolist(), strict=True))
    return LogitBias.of(biases | dict.fromkeys(token_ids, BANNED))
