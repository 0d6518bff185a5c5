"""A sequence's place in all cache groups at once, and the prefix cache across them."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from compile_engine.metadata.cache_spec import CacheKind, CacheSpec
from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK
from compile_engine.scheduler.block_pool import BlockPool, blocks_for
from compile_engine.scheduler.kv_managers import PagedManager, WindowedManager
from compile_engine.scheduler.state_manager import StateLease, StateManager


@dataclass(eq=False)
class SequenceCache:
    """One sequence's KV blocks and recurrent state."""

    salt: bytes  # everything but the tokens that they depend on
    late_salts: dict[int, bytes] = field(default_factory=dict, kw_only=True)  # more of that, from these blocks on
    # For each KV cache group, equally many. In arrays, which are copied to a block table or a rank as bytes.
    block_ids: list["array[int]"] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    num_computed: int = 0  # tokens
    state: StateLease = field(default_factory=StateLease)


class PrefixHit(NamedTuple):
    blocks: int  # after so many, every group can resume
    kv_blocks: int  # after so many, the KV cache groups could
    pending: bool = False  # a running sequence is about to leave a checkpoint that gives a longer hit


class CacheCoordinator:
    """It has a manager for each group."""

    def __init__(
        self, specs: Sequence[CacheSpec], num_blocks: int, caching: bool, step_tokens: int = 2**62, num_slots: int = 0
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self._caching = caching
        self.states: StateManager | None = None
        self._kv: list[PagedManager] = []
        self._windowed: dict[int, WindowedManager] = {}
        for group, (kind, mask) in enumerate(specs):
            if kind == CacheKind.RECURRENT:
                self.states = StateManager(num_slots, step_tokens, caching)
            elif kind == CacheKind.WINDOWED:
                self._windowed[group] = WindowedManager(self.pool, group, mask, step_tokens)
                self._kv.append(self._windowed[group])
            else:
                self._kv.append(PagedManager(self.pool, group))

    def tokens_in(self, blocks: int) -> int:
        """How many tokens' keys, in all layers, take as much memory."""
        return -(-blocks * BLOCK_SIZE // len(self._kv))

    def longest(self, limit: int) -> int:
        """The most tokens, up to `limit`, that a sequence can compute when it is alone."""
        return bisect_right(range(limit + 1), self.pool.num_blocks, key=self._peak) - 1

    def lookup(self, cache: SequenceCache, token_ids: Sequence[int], cacheable: int) -> PrefixHit:
        """Among the first `cacheable` tokens."""
        hashes = self._hashes(cache, token_ids, cacheable)
        verdicts = zip(*(manager.resumable(hashes) for manager in self._kv), strict=False)
        counts = [count for count, agreed in enumerate(map(all, verdicts), 1) if agreed]
        longest = counts[-1] if counts else 0
        if self.states is None:
            return PrefixHit(longest, longest)
        blocks = next((count for count in reversed(counts) if self.states.has(hashes[count - 1])), 0)
        return PrefixHit(blocks, longest, self.states.will_have(hashes[blocks:]))

    def admit(self, cache: SequenceCache, token_ids: Sequence[int], hit: PrefixHit, budget: int, shared: int) -> bool:
        """Gives a new sequence its hit and room to go on, or else nothing. Others may begin with `shared` tokens."""
        blocks = [manager.cached_blocks(cache.block_hashes[: hit.blocks]) for manager in self._kv]
        needed = self._peak(len(token_ids)) - sum(map(self.pool.is_held, chain(*blocks)))
        if needed > self.pool.num_free or (self.states and not self.states.can_admit):
            return False
        for block in chain(*blocks):
            if block != NO_BLOCK:
                self.pool.hold(block)
        cache.block_ids = [array("q", ids) for ids in blocks]
        cache.num_computed = hit.blocks * BLOCK_SIZE
        if self.states:
            hashes = self._hashes(cache, token_ids, len(token_ids) - 1)
            branches = (hit.kv_blocks, shared // BLOCK_SIZE)
            cache.state = self.states.admit(hashes, hit.blocks, branches, len(token_ids))
        return self.grow(cache, len(token_ids), budget)

    def grow(self, cache: SequenceCache, tokens: int, budget: int) -> bool:
        """Frees the blocks behind each window, and makes room for the known tokens, if there is enough.

        With windows, the room is only for the next `budget` tokens.
        """
        for group, manager in self._windowed.items():
            tokens = min(tokens, cache.num_computed + budget)
            manager.free_unseen(cache.block_ids[group], cache.num_computed)
        return self.reserve(cache, tokens)

    def reserve(self, cache: SequenceCache, tokens: int) -> bool:
        missing = blocks_for(tokens) - len(cache.block_ids[0])
        if missing > 0:
            if missing * len(self._kv) > self.pool.num_free:
                return False
            for blocks in cache.block_ids:
                blocks.extend([self.pool.take() for _ in range(missing)])
        return True

    def has_spare_blocks(self, sequences: int) -> bool:
        """Whether so many could each take another block, and leave as many for others."""
        return self.pool.num_free >= 2 * sequences * len(self._kv)

    def publish(self, cache: SequenceCache, token_ids: Sequence[int], start: int, end: int) -> None:
        """Offers the KV blocks that the tokens [start, end) fill to the prefix cache.

        They may be hit within the same step, since every layer writes all keys before it reads any.
        """
        first = start // BLOCK_SIZE
        if first < end // BLOCK_SIZE:
            hashes = self._hashes(cache, token_ids, end)[first:]
            for manager, blocks in zip(self._kv, cache.block_ids, strict=True):
                manager.publish(hashes, blocks[first:])

    def checkpoint(self, cache: SequenceCache) -> None:
        """After a step, offers the sequence's state to the prefix cache."""
        if self.states and self._caching and cache.num_computed % BLOCK_SIZE == 0:
            digest = cache.block_hashes[cache.num_computed // BLOCK_SIZE - 1]
            self.states.advance(cache.state, cache.num_computed, digest)

    def release(self, cache: SequenceCache) -> None:
        # Last block first: it is the least likely to be shared, so it should be evicted first.
        for block in chain(*zip(*map(reversed, cache.block_ids), strict=True)):
            if block != NO_BLOCK:
                self.pool.release(block)
        if self.states:
            self.states.release(cache.state)

    def forget_prefixes(self) -> None:
        self.pool.forget_all()
        if self.states:
            self.states.pool.forget_all()

    def _peak(self, tokens: int) -> int:
        return sum(manager.peak(tokens) for manager in self._kv)

    def _hashes(self, cache: SequenceCache, token_ids: Sequence[int], tokens: int) -> list[bytes]:
        """One for each full block of the first `tokens`. A collision would be a wrong answer, hence SHA-256."""
        count = tokens // BLOCK_SIZE if self._caching else 0
        hashes = cache.block_hashes
        for index in range(len(hashes), count):
            content = array("q", token_ids[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            content += cache.late_salts.get(index, b"")
            hashes.append(hashlib.sha256((hashes[-1] if hashes else cache.salt) + content).digest())
        return hashes[:count]
