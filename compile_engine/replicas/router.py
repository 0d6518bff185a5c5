"""This module chooses the replica that takes a request."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# A replica that holds the adapter also has its prefixes, and reads its matrices once for all its
# requests in a step. It is preferred until it has this many more sequences than another.
_AFFINITY = 4


class Router:
    """Every request passes through the router, so it knows each replica's load without asking."""

    def __init__(self, replicas: int, slots: int) -> None:
        self._slots = slots
        self._loads = [0] * replicas  # in sequences
        # These are the adapters that are likely to be in each replica's slots, the least recently
        # used first.
        self._held = [OrderedDict[str, None]() for _ in range(replicas)]

    def choose(self, ready: Iterable[int], adapter: str | None) -> int:
        """Returns the ready replica with the lowest cost.

        Of two, it prefers the one that holds fewer adapters.
        """

        def cost(replica: int) -> tuple[int, int]:
            held = self._held[replica]
            load = self._loads[replica]
            if adapter and adapter not in held:
                load += _AFFINITY
            return load, len(held)

        return min(ready, key=cost)

    @contextmanager
    def carrying(self, replica: int, adapter: str | None, sequences: int) -> Iterator[None]:
        """Counts a request towards a replica's load for as long as the context is open."""
        if adapter:
            held = self._held[replica]
            held[adapter] = None
            held.move_to_end(adapter)
            if len(held) > self._slots:
                held.popitem(last=False)
        self._loads[replica] += sequences
        try:
            yield
        finally:
            self._loads[replica] -= sequences

    def forget(self, replica: int) -> None:
        """Forgets the adapters of a replica that has restarted."""
        self._held[replica].clear()
