"""Throttles adapter loads while the step loop is busy."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SLICE_S = 0.002  # CPU seconds that a loader thread may use before it sleeps
GPU_SLICE_S = 0.0002  # the same on a GPU, where launching a step takes only a few milliseconds
REST = 6  # the sleep lasts this many times as long as the work before it


class Pacer:
    """Makes loader threads sleep for most of the time that a step is running.

    CPU kernels use every core. If a load displaces one kernel thread, all the others wait for it.
    On a GPU, each launch gives up the GIL, and must get it back from any load that is running.
    """

    def __init__(self, on_gpu: bool = False) -> None:
        self._slice_s = GPU_SLICE_S if on_gpu else SLICE_S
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

        The function sleeps once the thread has used its slice, but never past the end of the step.
        """
        rested = time.thread_time()

        def pause() -> None:
            nonlocal rested
            if (worked := time.thread_time() - rested) >= self._slice_s:
                self._between_steps.wait(REST * worked)
                rested = time.thread_time()

        return pause
