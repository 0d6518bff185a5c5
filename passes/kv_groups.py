"""This module decides which layers form a KV cache group, and so share a block table.

Sliding-window layers can free blocks that full-attention layers keep, so each kind has its own
tables. For one kind to reuse the other's freed blocks, all groups have equally many layers and
allocate from one pool: the n-th layers of all groups share their tensors, and a block belongs to
one group at a time.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from compile_engine.metadata.fields import numbered_name
from compile_engine.metadata.graph_inputs import KVCache, MetadataInput
from compile_engine.metadata.model_spec import ModelSpec
from compile_engine.metadata.plan import MaskSpec

_MAX_GROUPS = 8


class CacheSlot(NamedTuple):
    """A CacheSlot says which block table and which pair of cache tensors an attention uses."""

    group: int
    cache: int


def group_layers(masks: Sequence[MaskSpec], kv_shapes: Sequence[Hashable]) -> tuple[list[MaskSpec], list[CacheSlot]]:
    """Returns each group's mask and each attention's cache slot. Both arguments are by attention."""
    distinct_shapes = list(dict.fromkeys(kv_shapes))
    if all(mask.bidirectional for mask in masks):
        # Nothing outlives a layer, so all layers stage their keys in the same memory.
        slots = [CacheSlot(group=0, cache=distinct_shapes.index(shape)) for shape in kv_shapes]
        return [MaskSpec()], slots

    layers_per_mask = Counter(masks)
    in_one_group = [CacheSlot(group=0, cache=layer) for layer in range(len(masks))]
    if len(layers_per_mask) == 1:
        return [masks[0]], in_one_group
    if len(distinct_shapes) > 1:
        # These layers cannot share tensors, so all of them keep every block.
        return [MaskSpec()], in_one_group

    group_size = max(min(layers_per_mask.values()), math.ceil(len(masks) / _MAX_GROUPS))
    groups: dict[tuple[MaskSpec, int], int] = {}  # by the mask, and the group's number for that mask
    layers_seen = Counter[MaskSpec]()
    slots = []
    for mask in masks:
        number, cache = divmod(layers_seen[mask], group_size)
        group = groups.setdefault((mask, number), len(groups))
        slots.append(CacheSlot(group, cache))
        layers_seen[mask] += 1
    return [mask for mask, _ in groups], slots


def cache_slot_of(spec: ModelSpec, layer: int) -> CacheSlot:
    """Returns the cache slot of a finished model's layer, which must have one attention."""
    numbers = {number for call in spec.calls if call.layer == layer for number in call.inputs}
    sources = [source for number, (source, _) in enumerate(spec.inputs) if number in numbers]
    (cache,) = {source.index // 2 for source in sources if isinstance(source, KVCache)}
    tables = [MetadataInput(numbered_name("block_tables", group)) for group in range(len(spec.kv_groups))]
    (group,) = (group for group, table in enumerate(tables) if table in sources)
    return CacheSlot(group, cache)
