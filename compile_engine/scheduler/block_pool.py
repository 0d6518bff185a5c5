"""A pool of KV blocks or state slots, and the managers that each kind of attention takes its blocks through."""

from collections import OrderedDict
from collections.abc import Hashable, MutableSequence, Sequence

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, MaskSpec


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """A pool knows who holds each block, and which blocks the prefix cache can find.

    A block is in exactly one state: never used, held, free and blank, or free and cached.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_touched = 0
        self._ref_counts: dict[int, int] = {}
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[Hashable, int] = {}
        self._key_by_block: dict[int, Hashable] = {}

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_touched + len(self._blank) + len(self._evictable)

    def cached(self, key: Hashable) -> int:
        """Returns the block that was published under `key`, or NO_BLOCK."""
        return self._block_by_key.get(key, NO_BLOCK)

    def touch(self, key: Hashable) -> int:
        """Returns what `cached` does, and makes that block the last to be evicted."""
        block = self.cached(key)
        if block in self._evictable:
            self._evictable.move_to_end(block)
        return block

    def is_held(self, block: int) -> bool:
        return block in self._ref_counts

    def hold(self, block: int) -> None:
        """Adds a holder to a cached block."""
        self._evictable.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def take(self) -> int:
        """Returns a free block, which the caller now holds."""
        # Blank blocks go first, so that memory is touched only as it is needed.
        if self._blank:
            block = self._blank.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_key[self._key_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block

    def release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        del self._ref_counts[block]
        if block in self._key_by_block:
            self._evictable[block] = None
        else:
            self._blank.append(block)

    def publish(self, key: Hashable, block: int) -> None:
        """Lets the prefix cache find `block` under `key`, unless another block has that key already."""
        if self._block_by_key.setdefault(key, block) == block:
            self._key_by_block[block] = key

    def forget(self, key: Hashable) -> None:
        block = self._block_by_key.pop(key, None)
        if block is None:
            return
        del self._key_by_block[block]
        if block in self._evictable:
            del self._evictable[block]
            self._blank.append(block)

    def forget_all(self) -> None:
        for key in list(self._block_by_key):
            self.forget(key)


class PagedManager:
    """Under full attention, a sequence holds a block for every BLOCK_SIZE of its tokens.

    All of a model's KV cache groups take their blocks from one pool.
    """

    def __init__(self, pool: BlockPool, group: int) -> None:
        self._pool = pool
        self._group = group

    def peak_blocks(self, tokens: int) -> int:
        """Returns the most blocks that a sequence of this length holds at once."""
        return blocks_for(tokens)

    def resumable(self, hashes: Sequence[bytes]) -> list[bool]:
        """Tells, for the prefixes of 1, 2, ... blocks, whether all that the next token sees is cached.

        The list may end early, where no longer prefix is resumable.
        """
        verdicts = []
        for block_hash in hashes:
            if self._cached(block_hash) == NO_BLOCK:
                break
            verdicts.append(True)
        return verdicts

    def cached_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        """Returns the blocks of a resumable prefix."""
        return [self._cached(block_hash) for block_hash in hashes]

    def publish(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> None:
        for block_hash, block in zip(hashes, blocks, strict=False):
            self._pool.publish((block_hash, self._group), block)

    def _cached(self, block_hash: bytes) -> int:
        return self._pool.cached((block_hash, self._group))


class WindowedManager(PagedManager):
    """Under sliding-window or chunked attention, the blocks that no later token sees are freed."""

    def __init__(self, pool: BlockPool, group: int, mask: MaskSpec, step_tokens: int) -> None:
        super().__init__(pool, group)
        self._mask = mask
        self._step_tokens = step_tokens

    def peak_blocks(self, tokens: int) -> int:
        return min(blocks_for(tokens), blocks_for(self._mask.reach + self._step_tokens) + 1)

    def resumable(self, hashes: Sequence[bytes]) -> list[bool]:
        verdicts = []
        last_gap_end = 0
        for num_blocks, block_hash in enumerate(hashes, 1):
            if self._cached(block_hash) == NO_BLOCK:
                last_gap_end = num_blocks
            verdicts.append(last_gap_end <= self._num_unseen(num_blocks * BLOCK_SIZE))
        return verdicts

    def cached_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        num_unseen = self._num_unseen(len(hashes) * BLOCK_SIZE)
        return [NO_BLOCK] * num_unseen + super().cached_blocks(hashes[num_unseen:])

    def free_unseen(self, blocks: MutableSequence[int], position: int) -> None:
        """Releases the blocks behind the window of the token at `position`."""
        index = self._num_unseen(position) - 1
        while index >= 0 and blocks[index] != NO_BLOCK:
            self._pool.release(blocks[index])
            blocks[index] = NO_BLOCK
            index -= 1

    def _num_unseen(self, position: int) -> int:
        return self._mask.first(position) // BLOCK_SIZE
