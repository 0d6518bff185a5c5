"""Writes a reply as JSON, piece by piece, so that a large one is never in memory whole and never holds the GIL long."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

PIECE_BYTES = 1 << 16
_ITEMS_AT_ONCE = 64


class LazyList(NamedTuple):
    """A list whose items are made as they are written. It may stand in a dict, or in another such list."""

    items: Iterable[Any]
    # Whether the items are small and have no lazy list in them, so that many can be written by one call.
    is_flat: bool = False


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yields the JSON text. Every piece but the last has PIECE_BYTES or more, and the last has fewer."""
    piece = bytearray()
    for text in _texts(value):
        piece += text.encode()
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, LazyList):
        yield "["
        yield from _flat_items(value.items) if value.is_flat else _nested_items(value.items)
        yield "]"
    elif _has_lazy_list(value):
        separator = "{"
        for key, item in value.items():
            yield f"{separator}{_dumps(key)}: "
            yield from _texts(item)
            separator = ", "
        yield "}"
    else:
        yield _dumps(value)


def _nested_items(items: Iterable[Any]) -> Iterator[str]:
    separator = ""
    for item in items:
        yield separator
        yield from _texts(item)
        separator = ", "


def _flat_items(items: Iterable[Any]) -> Iterator[str]:
    separator = ""
    remaining = iter(items)
    while batch := list(islice(remaining, _ITEMS_AT_ONCE)):
        yield separator + _dumps(batch)[1:-1]
        separator = ", "


def _has_lazy_list(value: Any) -> bool:
    return isinstance(value, LazyList) or (isinstance(value, dict) and any(map(_has_lazy_list, value.values())))


# It escapes to ASCII, since users' text may hold lone surrogates, which UTF-8 cannot carry.
_dumps = json.JSONEncoder(allow_nan=False).encode
