"""This module builds llguidance's table of a vocabulary.

A special token is one that it never takes for text.
"""

import re
from collections.abc import Set
from typing import Any, NamedTuple


class TokenSource(NamedTuple):
    """A TokenSource has all that another process needs to build the same table."""

    tokenizer_json: str
    size: int  # This is the size of the model's vocabulary.
    end_token: int  # This is llguidance's own, which is never sampled.
    as_text: frozenset[int] = frozenset()  # These special tokens count as the text that they spell.


def base_table(source: TokenSource) -> Any:
    """Returns an `LLTokenizer` in which `as_text` is not yet applied."""
    from llguidance import LLTokenizer

    return LLTokenizer(source.tokenizer_json, max(source.size, source.end_token + 1), source.end_token)


def regrouped(table: Any, as_text: Set[int] = frozenset(), as_special: Set[int] = frozenset()) -> Any:
    """Returns the table with some special tokens turned into text, and some others made special."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if not as_text and all(map(table.is_special_token, as_special)):
        return table
    id_of_text = {table.decode_str([token]): token for token in as_text}
    longest_first = sorted(id_of_text, key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
    special = set(filter(table.is_special_token, range(table.vocab_size)))

    class RegroupedTokenizer:
        """This has the members that llguidance's `TokenizerWrapper` reads."""

        eos_token_id = table.eos_token
        bos_token_id = None
        tokens = tuple(table.decode_bytes([token]) for token in range(table.vocab_size))
        special_token_ids = tuple((special - as_text) | as_special)

        def __call__(self, text: str) -> list[int]:
            if not id_of_text:
                return table.tokenize_str(text)
            token_ids = []
            for part in splitter.split(text):
                if part in id_of_text:
                    token_ids.append(id_of_text[part])
                else:
                    token_ids += table.tokenize_str(part)
            return token_ids

    return LLTokenizer(TokenizerWrapper(RegroupedTokenizer()))
