"""Tells a step that hangs from one that is only long: a long one keeps using the CPU."""

import threading
from collections.abc import Callable
from typing import Any

# In samples, which are a second apart. A process that was suspended as a whole takes none, and so is not blamed.
STALLED_AFTER = 20
STALLED_ON_GPU_AFTER = 120  # waiting for a GPU spins, so there only the end of a step counts
DEAD_AFTER = 300
DEAD_IN_LOCKSTEP_AFTER = 8
SAMPLE_S = 1.0


class Watchdog:
    def __init__(
        self, activity: Callable[[], Any], on_gpu: bool, on_dead: Callable[[str], None], patient: bool = True
    ) -> None:
        """`activity` gives a value that changes for as long as the workers compute.

        Ranks in lockstep get no time to recover, since one holds up the requests of all.
        """
        self._dead_after = DEAD_AFTER if patient else DEAD_IN_LOCKSTEP_AFTER
        self._activity = activity
        self._on_gpu = on_gpu
        self._on_dead = on_dead
        self.work: object = None  # the engine's thread sets a new object for each step or command, and None when idle
        self._stalled: tuple[object, str] | None = None
        self._closed = threading.Event()

    @property
    def stalled(self) -> str | None:
        """Why the engine is taken to hang."""
        found = self._stalled
        return found[1] if found and found[0] is self.work else None

    def start(self) -> None:
        threading.Thread(target=self._run, name="compile_engine watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        work: object = None
        activity: object = None
        same_work = still = 0
        while not self._closed.wait(SAMPLE_S):
            if self.work is None or self.work is not work:
                work = self.work
                activity = None
                same_work = 0
                still = 0
                self._stalled = None
                continue
            earlier = activity
            activity = self._activity()
            same_work = same_work + 1
            still = still + 1 if activity == earlier else 0
            samples = same_work if self._on_gpu and same_work >= STALLED_ON_GPU_AFTER else still
            reason = f"A step has made no progress for {samples * SAMPLE_S:.0f} s. A rank or a device may hang."
            self._stalled = (work, reason) if samples >= STALLED_AFTER else None
            if samples >= self._dead_after:
                return self._on_dead(reason)
