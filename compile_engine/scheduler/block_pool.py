"""Who holds which KV block or state slot, and which of them the prefix cache can find."""

from collections import OrderedDict
from collections.abc import Hashable

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class BlockPool:
    """A block is in exactly one state: never used, held, free with nothing worth keeping, or free and cached."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_touched = 0
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_touched + len(self._blank) + len(self._evictable)

    def cached(self, key: Hashable) -> int:
        return self._by_key.get(key, NO_BLOCK)

    def touch(self, key: Hashable) -> int:
        """Like `cached`, and makes it the last to be evicted."""
        if (block := self.cached(key)) in self._evictable:
            self._evictable.move_to_end(block)
        return block

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def hold(self, block: int) -> None:
        """One that is cached."""
        self._evictable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def take(self) -> int:
        # Blank blocks go first, so that memory is touched only as it is needed.
        if self._blank:
            block = self._blank.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            del self._holders[block]
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, key: Hashable, block: int) -> None:
        """The first block with a key keeps it."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def forget(self, key: Hashable) -> None:
        if (block := self._by_key.pop(key, None)) is not None:
            del self._keys[block]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.append(block)

    def forget_all(self) -> None:
        for key in list(self._by_key):
            self.forget(key)
