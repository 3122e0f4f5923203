"""Threads for a request's blocking work, in pools, so that slow work delays only its own kind."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

THREADS = 128  # in all, which is far more than the pools that are busy at once can use
LARGE_BYTES = 256 << 10  # of a prompt or of an answer
SIZES = 2 << 10, 32 << 10, LARGE_BYTES  # the largest work of each pool of `by_size` but the last
THREADS_BY_SIZE = 4, 2, 1, 1  # large work runs one piece at a time, which bounds its memory

Result = TypeVar("Result")


class ThreadPools:
    """A pool is a semaphore over shared threads, and exists only while it has work."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "request")
        self._pools: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, pool: Hashable, threads: int, work: Callable[[], Result]) -> Result:
        """At most `threads` calls run in a pool at once, counting those whose caller has left."""
        semaphore = self._pools.setdefault(pool, asyncio.Semaphore(threads))
        await semaphore.acquire()
        done = asyncio.get_running_loop().run_in_executor(self._threads, work)
        done.add_done_callback(lambda _: semaphore.release())
        return await asyncio.shield(done)

    async def by_size(self, size: int, work: Callable[[], Result]) -> Result:
        """For work that grows with a number of bytes. It waits only for work of a like size."""
        pool = bisect_left(SIZES, size)
        return await self.run(pool, THREADS_BY_SIZE[pool], work)
