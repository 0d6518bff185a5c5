"""A mask has a bit for each token that may come next, lowest first."""

from collections.abc import Iterable


def only(token_id: int, mask_bytes: int) -> bytes:
    return with_bits(bytes(mask_bytes), [token_id], True)


def with_bits(mask: bytes, tokens: Iterable[int], value: bool) -> bytes:
    changed = bytearray(mask)
    for byte, bit in (divmod(token, 8) for token in tokens):
        changed[byte] = changed[byte] & ~(1 << bit) | value << bit
    return bytes(changed)


def has_bit(mask: bytes, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)
