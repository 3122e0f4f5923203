"""Threads for a request's work, in lanes, so that slow work waits only behind its own kind."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

THREADS = 128  # far more than the lanes that are busy at once can fill
HEAVY_BYTES = 256 << 10  # of a prompt or of an answer
SIZES = 2 << 10, 32 << 10, HEAVY_BYTES  # the largest work in each lane but the last
WIDTHS = 4, 2, 1, 1  # large pieces take turns, which bounds their memory

Result = TypeVar("Result")


class Lanes:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "lane")
        self._turns: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, lane: Hashable, width: int, work: Callable[[], Result]) -> Result:
        """At most `width` calls run in a lane at once, counting those whose caller has left."""
        turn = self._turns.setdefault(lane, asyncio.Semaphore(width))
        await turn.acquire()
        done = asyncio.get_running_loop().run_in_executor(self._threads, work)
        done.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(done)

    async def by_size(self, size: int, work: Callable[[], Result]) -> Result:
        """For work that grows with a number of bytes. It waits only for work of a like size."""
        lane = bisect_left(SIZES, size)
        return await self.run(lane, WIDTHS[lane], work)
