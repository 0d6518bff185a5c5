"""This module tokenizes texts and pairs of texts up to a length.

It gives what transformers gives, in time and memory that are linear in the texts.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# While a text is tokenized, it takes hundreds of times its size.
_TEXTS_AT_ONCE = 32


class Truncated(NamedTuple):
    token_ids: list[int]
    token_types: Sequence[int]  # It is empty if the model takes none.


def truncated(
    tokenizer: Any,
    texts: Sequence[str],
    seconds: Sequence[str],
    max_length: int,
) -> Iterator[Truncated]:
    """Yields the tokens of each text, or of each pair if there are `seconds`.

    It changes the settings of the transformers tokenizer, which no other thread may use meanwhile.
    """
    if seconds and hasattr(tokenizer, "backend_tokenizer"):
        yield from _truncated_pairs(tokenizer, texts, seconds, max_length)
        return
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        sides = [side[start : start + _TEXTS_AT_ONCE] for side in (texts, seconds) if side]
        encoded = tokenizer(*sides, truncation="longest_first", max_length=max_length)
        token_types = encoded.get("token_type_ids") or [()] * len(sides[0])
        yield from map(Truncated, encoded["input_ids"], token_types)


def _truncated_pairs(
    tokenizer: Any, firsts: Sequence[str], seconds: Sequence[str], max_length: int
) -> Iterator[Truncated]:
    """Shortens each side before they are paired, and tokenizes a first text that repeats only once.

    The tokenizers library keeps what it cuts off, and pairs each such piece of one side with each
    of the other's.
    """
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    direction = tokenizer.truncation_side
    has_types = "token_type_ids" in tokenizer.model_input_names
    previous_text = None
    for first_text, second_text in zip(firsts, seconds, strict=True):
        backend.no_truncation()
        if first_text != previous_text:
            previous_text = first_text
            first = _encoded(backend, first_text)
            first_length = len(first)
            _shorten(first, max_length + 1, direction)
        second = _encoded(backend, second_text)
        # The longer side must stay the longer, since it gets the odd token where both are cut.
        second_limit = max_length + 2 if len(second) >= first_length else max_length
        _shorten(second, second_limit, direction)
        backend.enable_truncation(max_length, strategy="longest_first", direction=direction)
        pair = backend.post_process(first, second)
        yield Truncated(pair.ids, pair.type_ids if has_types else ())


def _encoded(backend: Any, text: str) -> Any:
    # Unlike `encode`, the call for a batch lets other threads run.
    (encoding,) = backend.encode_batch([text], add_special_tokens=False)
    return encoding


def _shorten(encoding: Any, length: int, direction: str) -> None:
    """Truncates an encoding in place.

    It cuts twice, since an encoding keeps the pieces of its last cut only.
    """
    encoding.truncate(length + 1, direction=direction)
    encoding.truncate(length, direction=direction)
