"""A cache spec says what one group of layers keeps of a sequence between steps."""

from enum import StrEnum
from typing import NamedTuple

from compile_engine.metadata.plan import MaskSpec


class CacheKind(StrEnum):
    PAGED = "paged"  # KV blocks for every token
    WINDOWED = "windowed"  # KV blocks for the tokens that a sliding window or a chunk still sees
    RECURRENT = "recurrent"  # one state slot, whatever the length


class CacheSpec(NamedTuple):
    kind: CacheKind
    mask: MaskSpec = MaskSpec()

    @classmethod
    def of_attention(cls, mask: MaskSpec) -> "CacheSpec":
        return cls(CacheKind.WINDOWED if mask.reach else CacheKind.PAGED, mask)
