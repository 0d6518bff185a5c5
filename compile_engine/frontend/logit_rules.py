"""A request's min_tokens, bad_words and allowed_token_ids, added to the rules of its generation config."""

from collections.abc import Collection

import numpy as np

from compile_engine.errors import blaming
from compile_engine.sampling_params import BANNED, LogitBias, LogitRules, SamplingParams
from compile_engine.text.tokenizer import Tokenizer, require_tokenizer


def request_rules(
    params: SamplingParams, rules: LogitRules | None, tokenizer: Tokenizer | None, vocab_size: int
) -> LogitRules | None:
    """`params.stop_token_ids` are all the tokens that end a completion."""
    if params.min_tokens is not None:
        ends = _ban([token for token in params.stop_token_ids if 0 <= token < vocab_size])
        rules = (rules or LogitRules())._replace(banned_early=ends, min_new_tokens=params.min_tokens, min_length=0)
    banned: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
    if params.allowed_token_ids:
        banned[()] = np.setdiff1d(np.arange(vocab_size), list(params.allowed_token_ids)).tolist()
    with blaming("bad_words"):
        # As in vLLM: a word's last token is banned after its others, with and without a space before the word.
        for spelling in {space + word.lstrip() for word in params.bad_words for space in ("", " ") if word.strip()}:
            token_ids = require_tokenizer(tokenizer, "bad_words").encode(spelling, add_special_tokens=False)
            banned.setdefault(tuple(token_ids[:-1]), []).extend(token for token in token_ids[-1:] if token < vocab_size)
    if not banned:
        return rules
    rules = rules or LogitRules()
    table = {length: dict(by_prefix) for length, by_prefix in rules.sequence_bias.items()}
    for prefix, tokens in banned.items():
        by_prefix = table.setdefault(len(prefix), {})
        by_prefix[prefix] = _ban(tokens, by_prefix.get(prefix))
    return rules._replace(sequence_bias=table)


def _ban(tokens: Collection[int], besides: LogitBias | None = None) -> LogitBias:
    others = dict(zip(besides.token_ids.tolist(), besides.values.tolist(), strict=True)) if besides else {}
    return LogitBias.of(others | dict.fromkeys(tokens, BANNED))
