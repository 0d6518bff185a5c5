"""The identity of a KV cache is everything about an engine that its cached keys, values and states depend on."""

import hashlib
import json
from dataclasses import astuple, dataclass
from functools import cached_property


@dataclass(frozen=True, kw_only=True)
class CacheIdentity:
    """Every block hash starts from this record, so two engines have equal hashes only if they have equal blocks.

    What differs between the requests of one engine, such as the adapter, is in `SequenceCache.salt`.
    """

    weights: str  # the version of the weights
    program: str  # the traced model, after all passes
    dtypes: str  # of the weights, the matmuls and the cache, with any quantization
    layout: str  # the cache groups, and the shape of a block in each
    sharding: str  # how the ranks divide the model

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(astuple(self)).encode()).digest()
