"""Throttles adapter loads on a CPU rank while a step runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SLICE_S = 0.002  # CPU seconds that a loader thread may use before it sleeps
REST = 6  # the sleep lasts this many times as long as the work before it


class Pacer:
    """Makes loader threads sleep for most of the time that a step is running.

    CPU kernels use every core. If a load displaces one kernel thread, all the others wait for it.
    """

    def __init__(self) -> None:
        self._between_steps = threading.Event()
        self._between_steps.set()

    @contextmanager
    def step(self) -> Iterator[None]:
        """The context in which the step loop runs a step. Outside it, loads run at full speed."""
        self._between_steps.clear()
        try:
            yield
        finally:
            self._between_steps.set()

    def pauses(self) -> Callable[[], None]:
        """Return a function for the calling thread to call between small pieces of work.

        The function sleeps once the thread has used `SLICE_S`, but never past the end of the step.
        """
        rested = time.thread_time()

        def pause() -> None:
            nonlocal rested
            if (worked := time.thread_time() - rested) >= SLICE_S:
                self._between_steps.wait(REST * worked)
                rested = time.thread_time()

        return pause
