"""This module finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopScanner:
    """A StopScanner passes text on up to the first stop string.

    The result does not depend on the pieces.
    """

    def __init__(self, stops: Sequence[str], inclusive: bool = False) -> None:
        self._stops = sorted(stops)
        self._inclusive = inclusive
        self.held = ""  # This text may yet turn out to begin a stop string.
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, text: str) -> str:
        """Returns the text that is certain to come before any stop string, and that string if `inclusive`."""
        num_held = len(self.held)
        text = self.held + text
        matches = []
        for stop in self._stops:
            # A stop string that has not been found yet must end in the new text.
            position = text.find(stop, max(num_held + 1 - len(stop), 0))
            if position >= 0:
                matches.append((position, stop))
        if matches:
            end, self.found = min(matches)
            self.held = ""
            if self._inclusive:
                end += len(self.found)
            return text[:end]
        # Each character that this passes over leaves the held text, so it is passed over only once.
        num_safe = 0
        while num_safe < len(text) and not self._begins_a_stop(text[num_safe:]):
            num_safe += 1
        self.held = text[num_safe:]
        return text[:num_safe]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
