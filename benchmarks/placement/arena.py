"""A simulated replica's memory: the engine's eviction rules, over counts of pages."""

from collections import OrderedDict
from collections.abc import Hashable

from worker.messages import Adapter, Capacity
from worker.scheduler.cache_manager import CacheManager
from worker.scheduler.page_pool import PagePool


class CountingPool(PagePool):
    """A `PagePool` that caches whole runs of pages, which is much faster than single pages.

    A run is a system prompt, or the rest of a conversation. As in the engine, the least recently
    used run is evicted first, from its end.
    """

    def __init__(self, count: int) -> None:
        super().__init__(0)
        self.count = self.free = count
        self._cached: OrderedDict[Hashable, int] = OrderedDict()  # pages of each run with no user
        self._cached_pages = 0
        self._busy: dict[Hashable, tuple[int, int]] = {}  # each other run's pages and users

    @property
    def available(self) -> int:
        return self.free + self._cached_pages

    def allocate(self, count: int) -> list[int]:
        while self.free < count:
            run, pages = next(iter(self._cached.items()))
            taken = min(pages, count - self.free)
            self._cached[run] -= taken
            if taken == pages:
                del self._cached[run]
            self.free, self._cached_pages = self.free + taken, self._cached_pages - taken
        self.free -= count
        return [0] * count

    def release(self, pages: list[int]) -> None:
        self.free += len(pages)

    def busy_pages(self, run: Hashable) -> int:
        return self._busy.get(run, (0, 0))[0]

    def open(self, run: Hashable, pages: int) -> int:
        """Add a user to a run. Returns how many of its `pages` exist; the caller adds the rest."""
        cached = self._cached.pop(run, 0)
        self._cached_pages -= cached
        found, users = self._busy.get(run, (cached, 0))
        self._busy[run] = max(found, pages), users + 1
        return min(found, pages)

    def close(self, run: Hashable) -> None:
        pages, users = self._busy.pop(run)
        if users > 1:
            self._busy[run] = pages, users - 1
        else:
            self._cached[run] = pages
            self._cached_pages += pages


class Arena(CacheManager):
    """The production `CacheManager`, on a `CountingPool`."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(Capacity(0, 0, 0), capacity.adapter_slots)
        self.pages = self.pool = CountingPool(capacity.pages)
        self._adapter_limit = capacity.adapter_pages


class HostCache:
    """Which adapters are in host memory: the most recently loaded that fit in `pages`."""

    def __init__(self, pages: int) -> None:
        self._room = pages
        self._pages: OrderedDict[str, int] = OrderedDict()

    def load(self, adapter: Adapter) -> bool:
        """Record a load, and return whether it came from here."""
        was_cached = adapter.digest in self._pages
        self._room += self._pages.pop(adapter.digest, 0) - adapter.pages
        self._pages[adapter.digest] = adapter.pages
        while self._room < 0:
            self._room += self._pages.popitem(last=False)[1]
        return was_cached
