"""These functions unpack fields of a few bits from bytes."""

import torch
from torch import Tensor


def fields(data: Tensor, bits: int, run_bytes: int = 1) -> Tensor:
    """Returns a byte for each field of `bits` bits.

    Each run of `run_bytes` bytes gives the lowest field of every byte, then the next field of every
    byte, and so on.
    """
    runs = data.unflatten(-1, (-1, run_bytes))
    mask = 2**bits - 1
    by_shift = [(runs >> shift) & mask for shift in range(0, 8, bits)]
    return torch.stack(by_shift, -2).flatten(-3)


def bit_stream(words: Tensor, bits: int) -> Tensor:
    """Reads each row of words as one little-endian stream of fields, which may cross bytes, and returns the fields."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return fields(data, bits)
    # A run of `bits` bytes holds exactly eight fields, and fits an int64.
    padded = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits))
    runs = padded.unflatten(-1, (-1, bits)).long()
    joined = (runs << torch.arange(0, 8 * bits, 8)).sum(-1, keepdim=True)
    values = (joined >> torch.arange(0, 8 * bits, bits)) & (2**bits - 1)
    return values.to(torch.uint8).flatten(-2)
