"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count


class Clock:
    """A queue of events. `now` is in seconds."""

    def __init__(self) -> None:
        self.now, self._serials = 0.0, count()
        self._events: list[tuple[float, int, Callable[[], None]]] = []

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._serials), action))

    def run_to(self, time: float) -> None:
        """Run the events up to `time`, in order."""
        events = self._events
        while events and events[0][0] <= time:
            self.now, _, action = heapq.heappop(events)
            action()
        self.now = time
