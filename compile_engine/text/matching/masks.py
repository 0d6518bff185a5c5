"""A mask has a bit for each token that may come next, lowest first."""

from collections.abc import Iterable


def single_token_mask(token_id: int, mask_bytes: int) -> bytes:
    return with_bits(bytes(mask_bytes), [token_id], True)


def with_bits(mask: bytes, token_ids: Iterable[int], is_allowed: bool) -> bytes:
    changed = bytearray(mask)
    for token_id in token_ids:
        byte, bit = divmod(token_id, 8)
        if is_allowed:
            changed[byte] |= 1 << bit
        else:
            changed[byte] &= ~(1 << bit)
    return bytes(changed)


def has_bit(mask: bytes, token_id: int) -> bool:
    return bool(mask[token_id // 8] & (1 << (token_id % 8)))
