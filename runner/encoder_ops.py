"""The vision encoder's matmuls and attention run in pieces and report each, so that the encoder can be paused."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from compile_engine.ops.linear import pack, packed_linear
from compile_engine.ops.quantization.matmul import quantized_linear

_PIECE_ROWS = {"cpu": 1024, "cuda": 1 << 16}


class EncoderOps:
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        bf16_matmuls: bool = False,
        quantize: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """With `quantize`, which packs a matrix for the integer tiles, a CPU multiplies in int8."""
        self.device = device
        self.dtype = dtype
        self._matmul_dtype = torch.bfloat16 if bf16_matmuls else dtype
        self.count: Callable[[float], None] = lambda flops: None  # is called before each piece
        self._piece_rows = _PIECE_ROWS[device.type]
        self._quantize = quantize
        self._packed = WeakTensorKeyDictionary()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.device.type != "cpu":
            self.count(2 * x.numel() * len(weight))
            return torch.nn.functional.linear(x, weight, bias)
        if weight not in self._packed:
            self._packed[weight] = (self._quantize or self._in_panels)(weight.detach())
        packed = self._packed[weight]

        def product(piece: Tensor) -> Tensor:
            self.count(2 * len(piece) * weight.numel())
            if self._quantize:
                result = quantized_linear(piece, packed, len(weight), int8=1)
            else:
                result = packed_linear(piece.to(self._matmul_dtype), packed, len(weight))
            return result if bias is None else result.add_(bias)

        return self.by_rows(product, x)

    def forget(self, weights: Iterable[Tensor]) -> None:
        """Frees the packed copies of these weights, until they are used again."""
        for weight in weights:
            self._packed.pop(weight, None)

    def by_rows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Applies a function that treats rows apart, piece by piece.

        A piece's intermediates reuse memory, and fault no new pages in.
        """
        rows = x.reshape(-1, x.shape[-1])
        result = _joined([function(piece) for piece in rows.split(self._piece_rows)], dim=0)
        return result.view(*x.shape[:-1], result.shape[-1])

    def attention(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Runs `attend` on some tiles at a time, and for long tiles on some heads at a time.

        The inputs are `[tiles, heads, tokens, size]`, and the result is `[tiles, tokens, heads, size]`.
        """
        num_tiles, num_heads, num_tokens, _ = query.shape
        tiles_at_once = max(self._piece_rows // num_tokens, 1)
        heads_at_once = num_heads
        heads_are_apart = key.shape[1] == num_heads and (mask is None or mask.shape[1] == 1)
        if num_tokens > self._piece_rows and heads_are_apart:
            heads_at_once = max(num_heads * self._piece_rows**2 // num_tokens**2, 1)

        by_tiles = []
        for first_tile in range(0, num_tiles, tiles_at_once):
            tiles = slice(first_tile, first_tile + tiles_at_once)
            tiles_mask = mask if mask is None or len(mask) == 1 else mask[tiles]
            by_heads = []
            for first_head in range(0, num_heads, heads_at_once):
                piece = (tiles, slice(first_head, first_head + heads_at_once))
                self.count(4 * query[piece].numel() * key.shape[2])
                by_heads.append(attend(query[piece], key[piece], value[piece], tiles_mask))
            by_tiles.append(_joined(by_heads, dim=2))
        return _joined(by_tiles, dim=0)

    def _in_panels(self, weight: Tensor) -> Tensor:
        """Packs the weight, in 16 bits where that loses nothing."""
        narrow = weight.bfloat16()
        is_narrow = self._matmul_dtype == torch.bfloat16 or torch.equal(narrow.float(), weight)
        return pack(narrow if is_narrow else weight)


def _joined(pieces: list[Tensor], dim: int) -> Tensor:
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
