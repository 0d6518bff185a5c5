"""These are a prompt's images as the scheduler sees them, and the cache of the vision encoder's outputs."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from compile_engine.metadata.plan import BLOCK_SIZE, ImageTokens

# A meter is told each piece of work beforehand, in the tokens of a prefill that takes as long. It may pause there.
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
        """Returns the position from which the prompt is like any text."""
        last_placeholder = self.images[-1].positions[-1]
        shifted_otherwise = np.flatnonzero((self.rope_shifts != self.rope_shift).any(0))
        return 1 + int(shifted_otherwise.max(initial=last_placeholder))

    @cached_property
    def rope_shift(self) -> int:
        return int(self.rope_shifts[0, -1]) if len(self.rope_shifts) else 0

    @cached_property
    def salts(self) -> dict[int, bytes]:
        """Returns each image's salt for the block hashes, by the first block whose keys depend on it."""
        salts: dict[int, bytes] = {}
        for image in self.images:
            block = self.span_start(int(image.positions[0])) // BLOCK_SIZE
            salts[block] = salts.get(block, b"") + b"image" + image.key + b"%d;" % image.positions[0]
        return salts

    def span_start(self, position: int) -> int:
        """Returns the first token that sees the one at `position` from before it, or else `position`."""
        if not 0 < position <= len(self.bidirectional_span) or not self.bidirectional_span[position - 1]:
            return position
        return int(np.flatnonzero(self.bidirectional_span[:position] == 0).max(initial=-1)) + 1

    def chunk_end(self, start: int, end: int, may_grow: bool) -> int:
        """Moves a chunk's end out of any bidirectional span. One that begins with a span takes all or nothing."""
        span_start = self.span_start(end)
        if span_start == end or span_start > start:
            return span_start
        return end + int(self.bidirectional_span[end - 1]) if may_grow else start

    def of_chunk(self, start: int, end: int, features: Mapping[bytes, np.ndarray]) -> ImageTokens:
        places = [np.empty(0, np.int64)]
        pieces = []
        for image in self.images:
            first, last = np.searchsorted(image.positions, (start, end))
            if last > first:
                keeps_embedding = np.isnan(features[image.key][0, first:last, 0])
                replaced = first + np.flatnonzero(~keeps_embedding)
                places.append(image.positions[replaced] - start)
                pieces.append(features[image.key][:, replaced])
        return ImageTokens(
            places=np.concatenate(places),
            features=pieces,
            rope_shifts=self.rope_shifts[:, start:end],
            bidirectional_span=self.bidirectional_span[start:end],
        )


class EncoderCache:
    """The least recently used features go first. A sequence holds its own until they are in the KV cache."""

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
                _, evicted = self._entries.popitem(last=False)
                self.nbytes -= evicted.nbytes
