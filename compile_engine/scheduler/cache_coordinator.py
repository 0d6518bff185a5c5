"""The coordinator gives a sequence its place in all cache groups at once, and finds prefix hits across them."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from compile_engine.metadata.cache_spec import CacheKind, CacheSpec
from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK
from compile_engine.scheduler.block_pool import BlockPool, PagedManager, WindowedManager, blocks_for
from compile_engine.scheduler.cache_identity import CacheIdentity
from compile_engine.scheduler.state_manager import StateLease, StateManager


@dataclass(eq=False, kw_only=True)
class SequenceCache:
    """This record holds one sequence's KV blocks and recurrent state."""

    salt: bytes  # what the blocks depend on, besides the tokens and the CacheIdentity
    late_salts: dict[int, bytes] = field(default_factory=dict)  # what they also depend on, from each of these blocks on
    # Each KV cache group has equally many. They are in arrays, which are copied to a block table or a rank as bytes.
    block_ids: list["array[int]"] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    num_computed: int = 0  # tokens
    state: StateLease = field(default_factory=StateLease)


class PrefixHit(NamedTuple):
    blocks: int  # every group can resume after so many blocks
    kv_blocks: int  # the KV cache groups alone could resume after so many
    pending: bool = False  # a running sequence is about to leave a checkpoint that gives a longer hit


class CacheCoordinator:
    """The coordinator has a manager for each cache group."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        num_blocks: int,
        caching: bool,
        step_tokens: int = 2**62,
        num_slots: int = 0,
        *,
        identity: CacheIdentity,
        max_short_checkpoints: int | None = None,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.identity = identity
        self.states: StateManager | None = None
        self._identity_digest = identity.digest
        self._caching = caching
        self._kv_managers: list[PagedManager] = []
        self._windowed_managers: dict[int, WindowedManager] = {}
        for group, spec in enumerate(specs):
            if spec.kind == CacheKind.PAGED:
                self._kv_managers.append(PagedManager(self.pool, group))
            elif spec.kind == CacheKind.WINDOWED:
                manager = WindowedManager(self.pool, group, spec.mask, step_tokens)
                self._windowed_managers[group] = manager
                self._kv_managers.append(manager)
            elif spec.kind == CacheKind.RECURRENT:
                self.states = StateManager(num_slots, step_tokens, caching, max_short_checkpoints)
            else:
                raise NotImplementedError(f"The cache kind {spec.kind!r} has no manager in CacheCoordinator.")

    def tokens_in(self, blocks: int) -> int:
        """Returns how many tokens' keys and values, in all layers, take as much memory as these blocks."""
        return -(-blocks * BLOCK_SIZE // len(self._kv_managers))

    def longest(self, limit: int) -> int:
        """Returns the most tokens, up to `limit`, that a sequence can compute when it is alone."""
        return bisect_right(range(limit + 1), self.pool.num_blocks, key=self._peak_blocks) - 1

    def lookup(self, cache: SequenceCache, token_ids: Sequence[int], num_cacheable: int) -> PrefixHit:
        """Finds the longest cached prefix of the first `num_cacheable` tokens."""
        hashes = self._hashes(cache, token_ids, num_cacheable)
        by_group = [manager.resumable(hashes) for manager in self._kv_managers]
        by_length = enumerate(zip(*by_group, strict=False), 1)
        resumable = [num_blocks for num_blocks, verdicts in by_length if all(verdicts)]
        kv_blocks = resumable[-1] if resumable else 0
        if self.states is None:
            return PrefixHit(blocks=kv_blocks, kv_blocks=kv_blocks)
        checkpointed = (count for count in reversed(resumable) if self.states.has(hashes[count - 1]))
        blocks = next(checkpointed, 0)
        return PrefixHit(blocks=blocks, kv_blocks=kv_blocks, pending=self.states.will_have(hashes[blocks:]))

    def admit(
        self, cache: SequenceCache, token_ids: Sequence[int], hit: PrefixHit, budget: int, shared_len: int
    ) -> bool:
        """Gives a new sequence its hit and the room to go on, or returns False and gives it nothing.

        Other prompts are likely to begin with its first `shared_len` tokens.
        """
        hit_hashes = cache.block_hashes[: hit.blocks]
        hit_blocks = [manager.cached_blocks(hit_hashes) for manager in self._kv_managers]
        num_shared = sum(map(self.pool.is_held, chain(*hit_blocks)))
        if self._peak_blocks(len(token_ids)) - num_shared > self.pool.num_free:
            return False
        if self.states and not self.states.can_admit:
            return False
        for block in chain(*hit_blocks):
            if block != NO_BLOCK:
                self.pool.hold(block)
        cache.block_ids = [array("q", blocks) for blocks in hit_blocks]
        cache.num_computed = hit.blocks * BLOCK_SIZE
        if self.states:
            hashes = self._hashes(cache, token_ids, len(token_ids) - 1)
            branches = (hit.kv_blocks, shared_len // BLOCK_SIZE)
            cache.state = self.states.admit(hashes, hit.blocks, branches, len(token_ids))
        return self.grow(cache, len(token_ids), budget)

    def grow(self, cache: SequenceCache, tokens: int, budget: int) -> bool:
        """Frees the blocks behind each window, and then reserves room for `tokens`.

        With windows, the room is only for the next `budget` tokens.
        """
        for group, manager in self._windowed_managers.items():
            tokens = min(tokens, cache.num_computed + budget)
            manager.free_unseen(cache.block_ids[group], cache.num_computed)
        return self.reserve(cache, tokens)

    def reserve(self, cache: SequenceCache, tokens: int) -> bool:
        """Gives the sequence blocks for `tokens` in all, or returns False and gives it nothing."""
        num_missing = blocks_for(tokens) - len(cache.block_ids[0])
        if num_missing <= 0:
            return True
        if num_missing * len(self._kv_managers) > self.pool.num_free:
            return False
        for blocks in cache.block_ids:
            blocks.extend([self.pool.take() for _ in range(num_missing)])
        return True

    def publish(self, cache: SequenceCache, token_ids: Sequence[int], start: int, end: int) -> None:
        """Offers the KV blocks that the tokens [start, end) fill to the prefix cache.

        They may be hit within the same step, since every layer writes all keys before it reads any.
        """
        first_block = start // BLOCK_SIZE
        if first_block < end // BLOCK_SIZE:
            hashes = self._hashes(cache, token_ids, end)[first_block:]
            for manager, blocks in zip(self._kv_managers, cache.block_ids, strict=True):
                manager.publish(hashes, blocks[first_block:])

    def checkpoint(self, cache: SequenceCache) -> None:
        """Offers the sequence's recurrent state, as a step has left it, to the prefix cache."""
        if not self.states or not self._caching:
            return
        num_blocks, past_boundary = divmod(cache.num_computed, BLOCK_SIZE)
        if past_boundary <= cache.state.num_replayed:  # the boundary may lie among the accepted drafts
            num_replayed = cache.state.num_replayed - past_boundary
            self.states.advance(cache.state, num_blocks * BLOCK_SIZE, cache.block_hashes[num_blocks - 1], num_replayed)

    def release(self, cache: SequenceCache) -> None:
        # The last block is the least likely to be shared, so it is released, and later evicted, first.
        for blocks in zip(*map(reversed, cache.block_ids), strict=True):
            for block in blocks:
                if block != NO_BLOCK:
                    self.pool.release(block)
        if self.states:
            self.states.release(cache.state)

    def forget_prefixes(self) -> None:
        self.pool.forget_all()
        if self.states:
            self.states.pool.forget_all()

    def _peak_blocks(self, tokens: int) -> int:
        return sum(manager.peak_blocks(tokens) for manager in self._kv_managers)

    def _hashes(self, cache: SequenceCache, token_ids: Sequence[int], tokens: int) -> list[bytes]:
        """Returns a hash for each full block of the first `tokens`. A collision is a wrong answer, hence SHA-256."""
        if not self._caching:
            return []
        num_blocks = tokens // BLOCK_SIZE
        hashes = cache.block_hashes
        for index in range(len(hashes), num_blocks):
            parent = hashes[-1] if hashes else self._identity_digest + cache.salt
            content = array("q", token_ids[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            late_salt = cache.late_salts.get(index, b"")
            hashes.append(hashlib.sha256(parent + content + late_salt).digest())
        return hashes[:num_blocks]
