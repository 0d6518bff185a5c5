"""These classes decide which adapter has which slot, and who may pass whom while waiting for one."""

import math
import weakref
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from compile_engine.metadata.plan import AdapterWeights
from compile_engine.scheduler.deferred_adapter import DeferredAdapter


class LoRASlots:
    """Adapters are known by the hash of their content. Slot 0 is the base model's."""

    def __init__(self, count: int) -> None:
        self._unused = list(range(count, 0, -1))
        self._slots: dict[bytes, int] = {}  # in the order in which they got their slots
        self._users: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._deferred = weakref.WeakSet[DeferredAdapter]()  # those that have a slot, and so their weights
        self.arrivals = 0  # of sequences, with an adapter or without

    def can_hold(self, key: bytes) -> bool:
        return key in self._slots or bool(self._unused or self._idle)

    def hold(self, adapter: AdapterWeights) -> int:
        """Returns the adapter's slot. A deferred adapter's weights are built from now on."""
        key = adapter.key
        if key not in self._slots:
            self._slots[key] = self._unused.pop() if self._unused else self._evict()
        self._idle.pop(key, None)
        self._users[key] += 1
        if isinstance(adapter, DeferredAdapter):
            self._deferred.add(adapter)
            adapter.request()
        return self._slots[key]

    def _evict(self) -> int:
        """Takes the slot of the adapter that has been idle longest."""
        key, _ = self._idle.popitem(last=False)
        for adapter in [adapter for adapter in self._deferred if adapter.key == key]:
            self._deferred.remove(adapter)
            adapter.drop()
        return self._slots.pop(key)

    def release(self, key: bytes) -> None:
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            self._idle[key] = None

    def residents(self) -> list[bytes]:
        return list(self._slots)


@dataclass
class ArrivalOrder:
    """This is a sequence's place in the order of arrival."""

    number: int  # how many came before it
    blocked_at: int = 0  # how many had come when it first found no slot


@dataclass
class LoRAAdmission:
    """This is one walk along the queue. A sequence that finds no slot is passed by those that need none, or have one.

    That alone would starve it. So each adapter that waits closes one resident, longest resident first, to the requests
    that arrive after the wait began. Those that were already there may go on, which keeps batches full.
    """

    slots: LoRASlots
    _waiting: set[bytes] = field(default_factory=set)
    _closed_from: dict[bytes, int] = field(default_factory=dict)

    def allows(self, key: bytes, arrival: ArrivalOrder) -> bool:
        if self.slots.can_hold(key):
            return arrival.number < self._closed_from.get(key, math.inf)
        if key not in self._waiting:
            self._waiting.add(key)
            arrival.blocked_at = arrival.blocked_at or self.slots.arrivals
            if open_residents := self.slots.residents()[len(self._closed_from) :]:
                self._closed_from[open_residents[0]] = arrival.blocked_at
        return False
