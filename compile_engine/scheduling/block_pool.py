"""Who holds which KV block, and the prefix cache over the full ones."""

import hashlib
from array import array
from collections import OrderedDict

from compile_engine.metadata.plan import BLOCK_SIZE
from compile_engine.scheduling.sequence import Sequence


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """A block is in exactly one state: never used, held, free with nothing worth keeping, or free and cached."""

    def __init__(self, num_blocks: int, caching: bool) -> None:
        self.num_blocks = num_blocks
        self._caching = caching
        self.num_touched = 0
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_touched + len(self._blank) + len(self._evictable)

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence with no blocks its cached prefix and room for its known tokens, or else nothing."""
        hits = []
        for digest in self._prefix_hashes(sequence, sequence.num_skippable):
            if digest not in self._by_hash:
                break
            hits.append(self._by_hash[digest])
        if blocks_for(len(sequence.token_ids)) - sum(block in self._holders for block in hits) > self.num_free:
            return False
        for block in hits:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        sequence.block_ids, sequence.num_computed = hits, len(hits) * BLOCK_SIZE
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for the sequence's known tokens, if there is enough."""
        missing = blocks_for(len(sequence.token_ids)) - len(sequence.block_ids)
        if missing > 0:
            if missing > self.num_free:
                return False
            sequence.block_ids += [self._take() for _ in range(missing)]
        return True

    def _take(self) -> int:
        # Blank blocks go first, so that memory is touched only as it is needed.
        if self._blank:
            block = self._blank.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, sequence: Sequence, start: int) -> None:
        """Offers the blocks that were filled by the tokens from `start` on.

        They may be hit within the same step, since every layer writes all keys before it reads any.
        """
        first = start // BLOCK_SIZE
        if first < sequence.num_computed // BLOCK_SIZE:
            digests = self._prefix_hashes(sequence, sequence.num_computed)[first:]
            for block, digest in zip(sequence.block_ids[first:], digests, strict=False):
                if self._by_hash.setdefault(digest, block) == block:
                    self._hashes[block] = digest

    def release(self, sequence: Sequence) -> None:
        # Last block first: it is the least likely to be shared, so it should be evicted first.
        for block in reversed(sequence.block_ids):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hashes:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)
        sequence.block_ids, sequence.block_hashes, sequence.num_computed = [], [], 0

    def forget_prefixes(self) -> None:
        self._blank += self._evictable
        self._evictable.clear()
        self._by_hash.clear()
        self._hashes.clear()

    def _prefix_hashes(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """One for each full block of the first `tokens`. A collision would be a wrong answer, hence SHA-256."""
        count, hashes = tokens // BLOCK_SIZE if self._caching else 0, sequence.block_hashes
        for index in range(len(hashes), count):
            content = array("q", sequence.token_ids[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else sequence.salt) + content).digest())
        return hashes[:count]
