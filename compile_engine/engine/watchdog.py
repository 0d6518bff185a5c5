"""The watchdog tells a step that hangs from one that is only long: a long one keeps using the CPU."""

import threading
from collections.abc import Callable
from typing import NamedTuple

# These count samples, a second apart. A process that was suspended as a whole takes none, so it is not blamed.
STALLED_AFTER = 20
STALLED_ON_GPU_AFTER = 120  # waiting for a GPU spins, so there only the end of a step counts
DEAD_AFTER = 300
DEAD_IN_LOCKSTEP_AFTER = 8  # one rank in lockstep holds up the requests of all, so it gets no time to recover
SAMPLE_S = 1.0


class Stall(NamedTuple):
    """A stall holds only for as long as its `work` is still the watchdog's."""

    work: object
    reason: str


class Watchdog:
    def __init__(
        self, activity: Callable[[], object], *, on_gpu: bool, on_dead: Callable[[str], None], in_lockstep: bool
    ) -> None:
        """`activity` returns a value that changes for as long as the workers compute."""
        self._activity = activity
        self._on_gpu = on_gpu
        self._on_dead = on_dead
        self._dead_after = DEAD_IN_LOCKSTEP_AFTER if in_lockstep else DEAD_AFTER
        self._closed = threading.Event()
        self.work: object = None  # the engine's thread sets a new object for each step or command, and None when idle
        self.stall: Stall | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="compile_engine watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        work: object = None
        activity: object = None
        samples_of_work = 0
        samples_without_activity = 0
        while not self._closed.wait(SAMPLE_S):
            if self.work is None or self.work is not work:
                work = self.work
                activity = None
                samples_of_work = 0
                samples_without_activity = 0
                self.stall = None
                continue

            earlier_activity = activity
            activity = self._activity()
            samples_of_work += 1
            samples_without_activity = samples_without_activity + 1 if activity == earlier_activity else 0
            stalled_samples = samples_without_activity
            if self._on_gpu and samples_of_work >= STALLED_ON_GPU_AFTER:
                stalled_samples = samples_of_work

            reason = f"A step has made no progress for {stalled_samples * SAMPLE_S:.0f} s. A rank or a device may hang."
            self.stall = Stall(work, reason) if stalled_samples >= STALLED_AFTER else None
            if stalled_samples >= self._dead_after:
                self._on_dead(reason)
                return
