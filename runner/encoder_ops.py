"""The vision encoder's matmuls and attention. They run in pieces and report each, so that the encoder can be paused."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from compile_engine.ops.linear import pack, packed_linear

_PIECE_ROWS = {"cpu": 1024, "cuda": 1 << 16}


class EncoderOps:
    def __init__(self, device: torch.device, dtype: torch.dtype, bf16_matmuls: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self._matmul_dtype = torch.bfloat16 if bf16_matmuls else dtype
        self.count: Callable[[int], None] = lambda flops: None  # is called before each piece
        self._rows = _PIECE_ROWS[device.type]
        self._packed = WeakTensorKeyDictionary()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.device.type != "cpu":
            self.count(2 * x.numel() * len(weight))
            return torch.nn.functional.linear(x, weight, bias)
        packed = self._packed.get(weight)
        if packed is None:  # in 16 bits, where that loses nothing
            narrow = weight.bfloat16()
            is_narrow = self._matmul_dtype == torch.bfloat16 or torch.equal(narrow.float(), weight)
            packed = self._packed[weight] = pack(narrow if is_narrow else weight.detach())

        def product(piece: Tensor) -> Tensor:
            self.count(2 * len(piece) * weight.numel())
            out = packed_linear(piece.to(self._matmul_dtype), packed, len(weight))
            return out if bias is None else out.add_(bias)

        return self.by_rows(product, x)

    def by_rows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """For one that treats rows apart. A piece's intermediates reuse memory, and fault no new pages in."""
        first, *others = [function(piece) for piece in x.reshape(-1, x.shape[-1]).split(self._rows)]
        return (torch.cat([first, *others]) if others else first).view(*x.shape[:-1], first.shape[-1])

    def attention(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """From `[batch, heads, tokens, size]` to `[batch, tokens, heads, size]`, by tiles and, if long, by heads."""
        (batch, heads, tokens, _) = query.shape
        pieces = []
        tiles = max(self._rows // tokens, 1)
        by_heads = tokens > self._rows and key.shape[1] == heads and (mask is None or mask.shape[1] == 1)
        width = max(heads * self._rows**2 // tokens**2, 1) if by_heads else heads
        for first in range(0, batch, tiles):
            own = slice(first, first + tiles)
            parts = []
            for head in range(0, heads, width):
                q, k, v = (x[own, head : head + width] for x in (query, key, value))
                self.count(4 * q.numel() * key.shape[2])
                parts.append(attend(q, k, v, mask if mask is None or len(mask) == 1 else mask[own]))
            pieces.append(torch.cat(parts, 2) if parts[1:] else parts[0])
        return torch.cat(pieces) if pieces[1:] else pieces[0]
