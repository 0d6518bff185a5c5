"""The vision encoder's matmuls and attention. They run in pieces and report each, so that the encoder can be paused."""

from collections.abc import Callable

import torch
from torch import Tensor

from compile_engine.ops.linear import pack, packed_linear

_PIECE_ROWS = {"cpu": 1024, "cuda": 1 << 16}


class EncoderOps:
    def __init__(self, device: torch.device, dtype: torch.dtype, bf16_matmuls: bool = False) -> None:
        self.device, self.dtype, self._matmul_dtype = device, dtype, torch.bfloat16 if bf16_matmuls else dtype
        self.count: Callable[[int], None] = lambda flops: None  # is called before each piece
        self._rows = _PIECE_ROWS[device.type]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if self.device.type != "cpu":
            self.count(2 * len(rows) * weight.numel())
            return torch.nn.functional.linear(x, weight, bias)
        # Packing takes a few percent of one image's matmul, and a packed copy would double the encoder's memory.
        out, packed = rows.new_empty(len(rows), len(weight)), pack(weight.to(self._matmul_dtype))
        for piece, to in zip(rows.split(self._rows), out.split(self._rows), strict=True):
            self.count(2 * len(piece) * weight.numel())
            product = packed_linear(piece.to(self._matmul_dtype), packed, len(weight))
            to.copy_(product) if bias is None else torch.add(product, bias, out=to)
        return out.view(*x.shape[:-1], len(weight))

    def attention(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """From `[batch, heads, tokens, size]` to `[batch, tokens, heads, size]`, by tiles and, if long, by heads."""
        (batch, heads, tokens, _), pieces = query.shape, []
        tiles = max(self._rows // tokens, 1)
        by_heads = tokens > self._rows and key.shape[1] == heads and (mask is None or mask.shape[1] == 1)
        width = max(heads * self._rows**2 // tokens**2, 1) if by_heads else heads
        for first in range(0, batch, tiles):
            own, parts = slice(first, first + tiles), []
            for head in range(0, heads, width):
                q, k, v = (x[own, head : head + width] for x in (query, key, value))
                self.count(4 * q.numel() * key.shape[2])
                parts.append(attend(q, k, v, mask if mask is None or len(mask) == 1 else mask[own]))
            pieces.append(torch.cat(parts, 2) if parts[1:] else parts[0])
        return torch.cat(pieces) if pieces[1:] else pieces[0]
