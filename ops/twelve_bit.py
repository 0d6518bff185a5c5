"""This format holds a packed bfloat16 matrix in 12 bits a weight, without loss.

A decode step is memory-bound, and reads a quarter less.

Nearly all weights of an output channel lie within 16 binades of its largest. Less the channel's
offset, their bits have an exponent below 16, which leaves four bits spare. The few smaller weights
are escapes, in a list.

`packed_linear` and `packed_embedding` take these bytes for a packed weight:

1. The number of panels and the depth, as int64, in 64 bytes.
2. The codes, uint16 `[panels, depth / 4, 3, PANEL]`. Their spare bits hold every fourth weight.
3. The channels' offsets, as uint16.
4. The index of each panel's first escape, as int64.
5. The escapes. Each is its place in the panel and its bits, as int32.
"""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from compile_engine.ops.cpu import native

PANEL = 32
_HEADER_BYTES = 64
_ESCAPE_BYTES = 8
_MAX_ESCAPE_FRACTION = 1 / 256  # A pruned matrix has more, and stays at 16 bits.
_MIN_WEIGHTS = 1 << 16  # A smaller matrix has nothing to gain.
_CHUNK_WEIGHTS = 1 << 22


def _section_sizes(num_panels: int, depth: int) -> list[int]:
    """Returns the bytes of each section before the escapes."""
    codes = num_panels * depth * PANEL * 3 // 2
    offsets = num_panels * PANEL * 2
    first_escapes = (num_panels + 1) * 8
    return [_HEADER_BYTES, codes, offsets, first_escapes]


def encode_into(buffer: Tensor, parts: Sequence[Tensor]) -> int:
    """Encodes the concatenation of `parts`, each `[out, in]`, into a buffer of bytes that could hold it at 16 bits.

    Returns the bytes used, or 0 if the matrix must stay at 16 bits. The buffer may be overwritten
    even then.
    """
    depth = parts[0].shape[1]
    num_panels = -(-sum(map(len, parts)) // PANEL)
    num_weights = num_panels * PANEL * depth
    if native.library is None or depth % 4 or num_weights < _MIN_WEIGHTS:
        return 0
    fixed_bytes = sum(_section_sizes(num_panels, depth))
    max_escapes = int(num_weights * _MAX_ESCAPE_FRACTION)
    if fixed_bytes + max_escapes * _ESCAPE_BYTES > len(buffer):
        return 0

    encode = native.library["compile_engine_encode"]
    encode.restype = ctypes.c_int64
    encode.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64]
    buffer[:16].view(torch.int64).copy_(torch.tensor([num_panels, depth]))
    chunk_rows = max(_CHUNK_WEIGHTS // depth // PANEL, 1) * PANEL
    first_panel = 0
    num_escapes = 0
    for rows in _whole_panels(parts, chunk_rows):
        chunk_panels = len(rows) // PANEL
        num_escapes = encode(buffer.data_ptr(), rows.data_ptr(), first_panel, chunk_panels, max_escapes)
        if num_escapes < 0:  # there are too many
            return 0
        first_panel += chunk_panels
    return fixed_bytes + num_escapes * _ESCAPE_BYTES


def _whole_panels(parts: Sequence[Tensor], chunk_rows: int) -> Iterator[Tensor]:
    """Yields the rows in whole panels, about `chunk_rows` at a time, contiguous and in bfloat16."""
    leftover = torch.empty(0, parts[0].shape[1], dtype=torch.bfloat16)
    for part in parts:
        for chunk in part.split(chunk_rows):
            rows = chunk.to("cpu", torch.bfloat16)
            rows = torch.cat((leftover, rows)) if len(leftover) else rows.contiguous()
            num_ready = len(rows) // PANEL * PANEL
            leftover = rows[num_ready:]
            if num_ready:
                yield rows[:num_ready]
    if len(leftover):
        yield torch.nn.functional.pad(leftover, (0, 0, 0, PANEL - len(leftover)))


def is_encoded(weight: Tensor) -> bool:
    return weight.dtype == torch.uint8


def decoded(weight: Tensor) -> Tensor:
    """Returns a packed weight as `[panels, in, PANEL]`, which it is already unless it is encoded in 12 bits."""
    if not is_encoded(weight):
        return weight
    num_panels, depth = weight[:16].view(torch.int64).tolist()
    sizes = _section_sizes(num_panels, depth)
    _, codes, offsets, first_escapes, escapes = weight.split([*sizes, len(weight) - sum(sizes)])

    first, second, third = codes.view(torch.int16).view(num_panels, -1, 3, PANEL).unbind(2)
    fourth = (first >> 11 & 0x000F) | (second >> 7 & 0x00F0) | (third >> 3 & 0x0700) | (third << 1 & -0x8000)
    spare_bits = 0x7800
    bits = (torch.stack((first, second, third, fourth), 2) & ~spare_bits).view(num_panels, depth, PANEL)
    bits += offsets.view(torch.int16).view(num_panels, 1, PANEL)

    escape_panels = torch.repeat_interleave(first_escapes.view(torch.int64).diff())
    escape_places, escape_bits = escapes.view(torch.int32).view(-1, 2).t()
    bits.view(num_panels, -1)[escape_panels, escape_places] = escape_bits.short()
    return bits.view(torch.bfloat16)
