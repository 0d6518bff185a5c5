"""Builds llguidance's table of a vocabulary. A special token is one that it never takes for text."""

import re
from collections.abc import Set
from typing import Any, NamedTuple


class TokenSource(NamedTuple):
    """All that another process needs to build the same table."""

    tokenizer_json: str
    size: int  # of the model's vocabulary
    end_token: int  # llguidance's own, which is never sampled
    as_text: frozenset[int] = frozenset()  # special tokens that count as the text that they spell


def base_table(source: TokenSource) -> Any:
    """Returns an `LLTokenizer` in which `as_text` is not yet applied."""
    from llguidance import LLTokenizer

    return LLTokenizer(source.tokenizer_json, max(source.size, source.end_token + 1), source.end_token)


def regrouped(table: Any, as_text: Set[int] = frozenset(), as_special: Set[int] = frozenset()) -> Any:
    """Returns the table with some special tokens turned into text, and some others made special."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if not as_text and all(map(table.is_special_token, as_special)):
        return table
    ids = {table.decode_str([token]): token for token in as_text}
    splitter = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True)))})")
    special = set(filter(table.is_special_token, range(table.vocab_size)))

    class Source:
        eos_token_id = table.eos_token
        bos_token_id = None
        tokens = tuple(table.decode_bytes([token]) for token in range(table.vocab_size))
        special_token_ids = tuple((special - as_text) | as_special)

        def __call__(self, text: str) -> list[int]:
            if not ids:
                return table.tokenize_str(text)
            parts = ([ids[part]] if part in ids else table.tokenize_str(part) for part in splitter.split(text))
            return [token for part in parts for token in part]

    return LLTokenizer(TokenizerWrapper(Source()))
