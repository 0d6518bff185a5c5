"""A prompt's images, as the scheduler sees them, and the cache of the vision encoder's outputs."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from compile_engine.metadata.plan import BLOCK_SIZE, ImageTokens

# Is told each piece of work before it is done, in the tokens of a prefill that takes as long. It may pause there.
Meter = Callable[[float], None]


class PromptImage(NamedTuple):
    key: bytes  # equal for equal features: a digest of its pixels, and of what an adapter does to the encoder
    positions: np.ndarray  # of its placeholder tokens, ascending
    encode: Callable[[Meter], np.ndarray]  # gives [tables, tokens, width]; NaN where a token keeps its embedding


@dataclass(frozen=True, eq=False)
class PromptImages:
    images: Sequence[PromptImage]
    rope_shifts: np.ndarray  # [axes, prompt]; see ImageTokens
    bidirectional_span: np.ndarray  # [prompt]

    @cached_property
    def end(self) -> int:
        """From here on the prompt is like any text."""
        unusual = np.flatnonzero((self.rope_shifts != self.rope_shift).any(0))
        return 1 + int(max([self.images[-1].positions[-1], *unusual[-1:]]))

    @cached_property
    def rope_shift(self) -> int:
        return int(self.rope_shifts[0, -1]) if len(self.rope_shifts) else 0

    @cached_property
    def salts(self) -> dict[int, bytes]:
        """For the block hashes, by the first block whose keys depend on the image."""
        salts: dict[int, bytes] = {}
        for image in self.images:
            block = self.span_start(int(image.positions[0])) // BLOCK_SIZE
            salts[block] = salts.get(block, b"") + b"image" + image.key + b"%d;" % image.positions[0]
        return salts

    def span_start(self, position: int) -> int:
        """The first token that sees this one ahead, or else its own position."""
        if not 0 < position <= len(self.bidirectional_span) or not self.bidirectional_span[position - 1]:
            return position
        return int(np.flatnonzero(self.bidirectional_span[:position] == 0).max(initial=-1)) + 1

    def chunk_end(self, start: int, end: int, may_grow: bool) -> int:
        """No chunk ends inside a bidirectional span. One that begins with it takes it whole, or nothing."""
        if (before := self.span_start(end)) == end or before > start:
            return before
        return end + int(self.bidirectional_span[end - 1]) if may_grow else start

    def of_chunk(self, start: int, end: int, features: Mapping[bytes, np.ndarray]) -> ImageTokens:
        places = [np.empty(0, np.int64)]
        pieces = []
        for image in self.images:
            first, last = np.searchsorted(image.positions, (start, end))
            if last > first:
                replaced = first + np.flatnonzero(~np.isnan(features[image.key][0, first:last, 0]))
                places.append(image.positions[replaced] - start)
                pieces.append(features[image.key][:, replaced])
        return ImageTokens(
            np.concatenate(places), pieces, self.rope_shifts[:, start:end], self.bidirectional_span[start:end]
        )


class EncoderCache:
    """The least recently used go first. A sequence holds its own from admission until they are in the KV cache."""

    def __init__(self, max_bytes: int = 0) -> None:
        self._entries: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._max_bytes = max_bytes
        self.nbytes = 0

    def get(self, key: bytes) -> np.ndarray | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, features: np.ndarray) -> None:
        if key not in self._entries and features.nbytes <= self._max_bytes:
            self._entries[key] = features
            self.nbytes += features.nbytes
            while self.nbytes > self._max_bytes:
                self.nbytes -= self._entries.popitem(last=False)[1].nbytes
