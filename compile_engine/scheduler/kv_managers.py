"""The managers of paged and of windowed KV cache groups. All of a model's take their blocks from one pool."""

from collections.abc import MutableSequence, Sequence
from itertools import takewhile

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, MaskSpec
from compile_engine.scheduler.block_pool import BlockPool, blocks_for


class PagedManager:
    """Full attention: a sequence holds a block for each 16 of its tokens."""

    def __init__(self, pool: BlockPool, group: int) -> None:
        self._pool = pool
        self._group = group

    def peak(self, tokens: int) -> int:
        """The most blocks that a sequence of this length holds at once."""
        return blocks_for(tokens)

    def resumable(self, hashes: Sequence[bytes]) -> list[bool]:
        """For the prefixes of 1, 2, ... blocks: whether all is cached that the next token sees. It may end early."""
        return list(takewhile(bool, (self._cached(digest) != NO_BLOCK for digest in hashes)))

    def cached_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        """Of a resumable prefix."""
        return [self._cached(digest) for digest in hashes]

    def publish(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> None:
        for digest, block in zip(hashes, blocks, strict=False):
            self._pool.publish((digest, self._group), block)

    def _cached(self, digest: bytes) -> int:
        return self._pool.cached((digest, self._group))


class WindowedManager(PagedManager):
    """Sliding-window or chunked attention: the blocks that no later token sees are freed."""

    def __init__(self, pool: BlockPool, group: int, mask: MaskSpec, step_tokens: int) -> None:
        super().__init__(pool, group)
        self._mask = mask
        self._step_tokens = step_tokens

    def peak(self, tokens: int) -> int:
        return min(blocks_for(tokens), blocks_for(self._mask.reach + self._step_tokens) + 1)

    def resumable(self, hashes: Sequence[bytes]) -> list[bool]:
        verdicts, gap = [], 0  # where the last missing block ends
        for count, digest in enumerate(hashes, 1):
            gap = count if self._cached(digest) == NO_BLOCK else gap
            verdicts.append(gap <= self._unseen(count * BLOCK_SIZE))
        return verdicts

    def cached_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        unseen = self._unseen(len(hashes) * BLOCK_SIZE)
        return [NO_BLOCK] * unseen + super().cached_blocks(hashes[unseen:])

    def free_unseen(self, blocks: MutableSequence[int], position: int) -> None:
        at = self._unseen(position) - 1
        while at >= 0 and blocks[at] != NO_BLOCK:
            self._pool.release(blocks[at])
            blocks[at], at = NO_BLOCK, at - 1

    def _unseen(self, position: int) -> int:
        """How many blocks lie behind this token's window."""
        return self._mask.first(position) // BLOCK_SIZE
