"""A packed bfloat16 matrix in 12 bits a weight, without loss. Decoding is memory-bound, and reads a quarter less.

Nearly all weights of an output channel lie within 16 binades of its largest. Less the channel's offset, their bits
have an exponent below 16, which leaves four bits spare. The few smaller weights are escapes, in a list.

The bytes are: the panels and the depth, as int64 in 64 bytes; codes, uint16 `[panels, depth / 4, 3, PANEL]`, whose
spare bits hold each fourth level; uint16 offsets; each panel's first escape, as int64; and the escapes, each its place
in the panel and its bits, as int32. `packed_linear` and `packed_embedding` take such bytes for a packed weight.
"""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from compile_engine.ops.cpu import native

PANEL = 32
_HEADER_BYTES = 64
_ESCAPE_BYTES = 8
_MOST_ESCAPES = 1 / 256  # of the weights. A pruned matrix has more, and stays as it is
_FEWEST_WEIGHTS = 1 << 16  # a smaller matrix has nothing to gain
_CHUNK_WEIGHTS = 1 << 22


def _sizes(panels: int, depth: int) -> list[int]:
    """Of all but the escapes."""
    return [_HEADER_BYTES, panels * depth * PANEL * 3 // 2, panels * PANEL * 2, (panels + 1) * 8]


def encode_into(room: Tensor, parts: Sequence[Tensor]) -> int:
    """The concatenation of `parts`, each `[out, in]`, into bytes that could hold it at 16 bits.

    Returns how many it took, or 0 if it must stay at 16 bits. `room` is then overwritten all the same.
    """
    depth = parts[0].shape[1]
    panels = -(-sum(map(len, parts)) // PANEL)
    weights = panels * PANEL * depth
    fixed = sum(_sizes(panels, depth))
    escapes = 0
    done = 0
    most = int(weights * _MOST_ESCAPES)
    if native.library is None or depth % 4 or weights < _FEWEST_WEIGHTS or fixed + most * _ESCAPE_BYTES > len(room):
        return 0
    encode = native.library["compile_engine_encode"]
    encode.restype = ctypes.c_int64
    encode.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 3
    room[:16].view(torch.int64).copy_(torch.tensor([panels, depth]))
    for rows in _whole_panels(parts, max(_CHUNK_WEIGHTS // depth // PANEL, 1) * PANEL):
        if (escapes := encode(room.data_ptr(), rows.data_ptr(), done, len(rows) // PANEL, most)) < 0:
            return 0
        done += len(rows) // PANEL
    return fixed + escapes * _ESCAPE_BYTES


def _whole_panels(parts: Sequence[Tensor], count: int) -> Iterator[Tensor]:
    """Contiguous rows in bfloat16, about `count` at a time."""
    left = torch.empty(0, parts[0].shape[1], dtype=torch.bfloat16)
    for rows in (rows.to("cpu", torch.bfloat16) for part in parts for rows in part.split(count)):
        rows = torch.cat((left, rows)) if len(left) else rows.contiguous()
        whole, left = rows.split([len(rows) // PANEL * PANEL, len(rows) % PANEL])
        if len(whole):
            yield whole
    if len(left):
        yield torch.nn.functional.pad(left, (0, 0, 0, PANEL - len(left)))


def is_encoded(weight: Tensor) -> bool:
    return weight.dtype == torch.uint8


def decoded(weight: Tensor) -> Tensor:
    """As `[panels, in, PANEL]`. Any other packed weight is returned as it is."""
    if not is_encoded(weight):
        return weight
    panels, depth = weight[:16].view(torch.int64).tolist()
    sizes = _sizes(panels, depth)
    _, codes, offsets, starts, escapes = weight.split([*sizes, len(weight) - sum(sizes)])
    a, b, c = codes.view(torch.int16).view(panels, -1, 3, PANEL).unbind(2)
    fourth = (a >> 11 & 0x000F) | (b >> 7 & 0x00F0) | (c >> 3 & 0x0700) | (c << 1 & -0x8000)
    bits = (torch.stack((a, b, c, fourth), 2) & ~0x7800).view(panels, depth, PANEL)
    bits += offsets.view(torch.int16).view(panels, 1, PANEL)
    owners = torch.repeat_interleave(starts.view(torch.int64).diff())
    (places, escaped) = escapes.view(torch.int32).view(-1, 2).t()
    bits.view(panels, -1)[owners, places] = escaped.short()
    return bits.view(torch.bfloat16)
