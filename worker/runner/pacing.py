"""Keeping loads from taking a CPU rank's cores while it runs a step."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SLICE_S = 0.002  # of work, before a rest
REST = 6  # times as long as the work


class Pacer:
    """Kernels use every core, and all their threads wait for one that a load has displaced."""

    def __init__(self) -> None:
        self._between_steps = threading.Event()
        self._between_steps.set()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._between_steps.clear()
        try:
            yield
        finally:
            self._between_steps.set()

    def pauses(self) -> Callable[[], None]:
        """What one thread calls between pieces of work. A rest ends with the step at the latest."""
        rested = time.thread_time()

        def pause() -> None:
            nonlocal rested
            if (worked := time.thread_time() - rested) >= SLICE_S:
                self._between_steps.wait(REST * worked)
                rested = time.thread_time()

        return pause
