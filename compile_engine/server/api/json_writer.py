"""This module writes a reply as JSON, piece by piece.

A large reply is thus never in memory all at once, and writing it never holds the GIL for long.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

Json = dict[str, Any]

PIECE_BYTES = 1 << 16
_ITEMS_PER_CALL = 64

# It escapes to ASCII, since users' text may hold lone surrogates, which UTF-8 cannot carry.
encode_json = json.JSONEncoder(allow_nan=False).encode


@dataclass(slots=True)
class LazyList:
    """A lazy list makes its items as they are written. It may stand in a dict or in a lazy list."""

    items: Iterable[Any]
    # The items of a flat list are small and hold no lazy list, so one call can write many of them.
    is_flat: bool = False


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yields the JSON text. Every piece but the last has PIECE_BYTES or more; the last has fewer."""
    piece = bytearray()
    for fragment in _fragments(value):
        piece += fragment.encode()
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _fragments(value: Any) -> Iterator[str]:
    if isinstance(value, LazyList):
        yield "["
        if value.is_flat:
            yield from _flat_items(value.items)
        else:
            yield from _nested_items(value.items)
        yield "]"
    elif _has_lazy_list(value):
        separator = "{"
        for key, item in value.items():
            yield f"{separator}{encode_json(key)}: "
            yield from _fragments(item)
            separator = ", "
        yield "}"
    else:
        yield encode_json(value)


def _nested_items(items: Iterable[Any]) -> Iterator[str]:
    separator = ""
    for item in items:
        yield separator
        yield from _fragments(item)
        separator = ", "


def _flat_items(items: Iterable[Any]) -> Iterator[str]:
    separator = ""
    remaining = iter(items)
    while batch := list(islice(remaining, _ITEMS_PER_CALL)):
        without_brackets = encode_json(batch)[1:-1]
        yield separator + without_brackets
        separator = ", "


def _has_lazy_list(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_lazy_list, value.values()))
    return isinstance(value, LazyList)
