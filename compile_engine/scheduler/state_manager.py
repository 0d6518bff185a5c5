"""The recurrent cache group has a state slot for each running sequence, and checkpoints in its other slots.

A state cannot be rolled back, so a prefix can be reused only where its state was copied to a checkpoint. Checkpoints
lie on block boundaries, under the block's hash.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from compile_engine.metadata.plan import BLOCK_SIZE, NO_BLOCK, NO_SLOT
from compile_engine.scheduler.block_pool import BlockPool, blocks_for

# A chat's next turn may lack so many of the prompt's last tokens, such as the opening of the reasoning.
_UNSTABLE_TAIL = 8
# A checkpoint of fewer tokens is short. It takes as much memory as any other, and saves little work.
SHORT_TOKENS = 512


@dataclass(eq=False)
class StateLease:
    """A lease is one sequence's slot, and the checkpoints that it is to leave."""

    slot: int = NO_SLOT
    stops: dict[int, bytes] = field(default_factory=dict)  # by position, ascending. A chunk must end at each
    num_replayed: int = 0  # accepted drafts that are on the slot's tape, and not yet in its state
    prefill_len: int = 0
    origin: bytes | None = None  # the checkpoint that it resumed from
    rolling: bytes | None = None  # the one checkpoint among its generated tokens, which moves on with them


class StateManager:
    """Copies are queued, and made in order before the next step. So a slot can be reused as soon as it is released."""

    def __init__(self, num_slots: int, step_tokens: int, caching: bool, max_short: int | None = None) -> None:
        """With `max_short`, it keeps so many short checkpoints, or one for each sequence that has run at once."""
        self.pool = BlockPool(num_slots)
        self._max_short = num_slots if max_short is None else max_short
        self._short: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._step_tokens = step_tokens
        # Kept for checkpoints, or a full batch would evict the prefix that all of its requests share.
        self._reserved = max(num_slots // 8, min(num_slots // 4, 2)) if caching else 0
        self._planned: set[bytes] = set()  # the stops of all running sequences
        self._copies: list[tuple[int, int]] = []
        self._num_replayed: dict[int, int] = {}  # by a checkpoint's slot, for whoever resumes from it

    @property
    def can_admit(self) -> bool:
        return self.pool.num_free > self._reserved

    def has(self, digest: bytes) -> bool:
        return self.pool.cached(digest) != NO_BLOCK

    def will_have(self, hashes: Sequence[bytes]) -> bool:
        """Tells whether a running sequence is on its way to a checkpoint at one of these."""
        return bool(self._planned) and not self._planned.isdisjoint(hashes)

    def admit(self, hashes: Sequence[bytes], resumed: int, branches: Sequence[int], tokens: int) -> StateLease:
        """Leases a slot for a prefill of `tokens`, which goes on from the checkpoint after `resumed` blocks.

        `branches` count the blocks after which other prompts have gone another way, or are likely to.
        """
        origin = hashes[resumed - 1] if resumed else None
        checkpoint = self._touch(origin)
        lease = StateLease(self.pool.take(), prefill_len=tokens, origin=origin)
        self._max_short = max(self._max_short, self.pool.num_held)
        lease.num_replayed = self._num_replayed.get(checkpoint, 0)
        if checkpoint not in (NO_BLOCK, lease.slot):
            self._copies.append((checkpoint, lease.slot))
        # Wherever a later prompt branches off a long one, it finds a checkpoint past half of the way.
        doublings = (blocks_for(self._step_tokens) << power for power in range(len(hashes).bit_length()))
        before_tail = (tokens - _UNSTABLE_TAIL) // BLOCK_SIZE
        for num_blocks in sorted({*branches, *doublings, before_tail, len(hashes)}):
            if resumed < num_blocks <= len(hashes) and hashes[num_blocks - 1] not in self._planned:
                lease.stops[num_blocks * BLOCK_SIZE] = hashes[num_blocks - 1]
                self._planned.add(hashes[num_blocks - 1])
        return lease

    def advance(self, lease: StateLease, position: int, digest: bytes, num_replayed: int) -> None:
        """Saves a checkpoint if one is due. Replaying so many tokens takes the state to the end of the hashed block."""
        if lease.stops.pop(position, None):
            self._planned.remove(digest)
            self._save(lease, position, digest, num_replayed)
        elif position >= lease.prefill_len and self.pool.num_free > self.pool.num_held and not self.has(digest):
            # Only with room for every sequence's: these come often, and would evict all others.
            if lease.rolling:
                self._forget(lease.rolling)
            lease.rolling = digest
            self._save(lease, position, digest, num_replayed)

    def release(self, lease: StateLease) -> None:
        self._planned.difference_update(lease.stops.values())
        self.pool.release(lease.slot)

    def take_copies(self) -> list[tuple[int, int]]:
        copies = self._copies
        self._copies = []
        return copies

    def _save(self, lease: StateLease, position: int, digest: bytes, num_replayed: int) -> None:
        if not self.pool.num_free or self.has(digest):
            return
        self._touch(lease.origin)  # which others may share
        if position < SHORT_TOKENS:
            self._short.pop(digest, None)  # if the pool has evicted it
            if self._short and len(self._short) >= self._max_short:
                self._forget(next(iter(self._short)))
            self._short[digest] = None
        checkpoint = self.pool.take()
        self._copies.append((lease.slot, checkpoint))
        self._num_replayed[checkpoint] = num_replayed
        self.pool.publish(digest, checkpoint)
        self.pool.release(checkpoint)

    def _touch(self, digest: bytes | None) -> int:
        """Makes a checkpoint the last to be evicted, and returns its slot or NO_BLOCK."""
        if digest and digest in self._short:
            self._short.move_to_end(digest)
        return self.pool.touch(digest)

    def _forget(self, digest: bytes) -> None:
        self._short.pop(digest, None)
        self.pool.forget(digest)
