"""KV cache groups: which layers share a block table.

Sliding-window layers can free blocks that full-attention layers keep, so each kind has its own tables. For one kind to
reuse the other's freed blocks, all groups have equally many layers and allocate from one pool: the n-th layers of all
groups share their tensors, and a block belongs to one group at a time.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from compile_engine.metadata.plan import MaskSpec

_MAX_GROUPS = 8


class CacheSlot(NamedTuple):
    group: int
    cache: int


def group_layers(specs: Sequence[MaskSpec], shapes: Sequence[Hashable]) -> tuple[list[MaskSpec], list[CacheSlot]]:
    """Each group's mask, and each attention's cache slot."""
    counts = Counter(specs)
    if all(spec.bidirectional for spec in specs):
        # Nothing outlives a layer, so all layers stage their keys in the same memory.
        return [MaskSpec()], [CacheSlot(0, list(dict.fromkeys(shapes)).index(shape)) for shape in shapes]
    if len(counts) == 1 or len(set(shapes)) > 1:
        return [specs[0] if len(counts) == 1 else MaskSpec()], [CacheSlot(0, i) for i in range(len(specs))]
    size = max(min(counts.values()), -(-len(specs) // _MAX_GROUPS))
    groups: dict[tuple[MaskSpec, int], int] = {}
    slots = []
    seen = Counter[MaskSpec]()
    for spec in specs:
        number, cache = divmod(seen[spec], size)
        slots.append(CacheSlot(groups.setdefault((spec, number), len(groups)), cache))
        seen[spec] += 1
    return [spec for spec, _ in groups], slots
