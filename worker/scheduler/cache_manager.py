"""Shares the arena's pages among KV, recurrent state and adapters, and decides what is evicted."""

from worker.messages import Adapter, Capacity
from worker.scheduler.adapter_cache import AdapterCache
from worker.scheduler.page_pool import PagePool
from worker.scheduler.step import AdapterLoad


class CacheManager:
    """Owns the page pool and the adapter cache.

    When free pages run out, cached prefixes are evicted first, and then idle adapters. Preempting a
    running sequence is the last resort, and is left to `Scheduler`.
    """

    def __init__(self, capacity: Capacity, adapter_slots: int) -> None:
        self.pages, self.adapters = PagePool(capacity.pages), AdapterCache(adapter_slots)
        self._adapter_limit = capacity.adapter_pages  # page limit for all adapters together
        self._last_prefetch = ""  # digest of the latest prefetch; only one runs at a time

    def spare_pages(self, adapter: Adapter | None = None) -> int:
        """The most pages that `allocate` could return, by evicting everything that is evictable.

        If `adapter` is given, the count leaves out the pages that it needs to be resident.
        """
        adapters = self.adapters
        spare = self.pages.available + adapters.idle_pages
        if adapter and (
            adapter.digest in adapters.idle or adapter.digest not in adapters.residents
        ):
            return spare - adapter.pages
        return spare

    def allocate(self, count: int) -> list[int]:
        """Allocate pages for any use, evicting as needed. The caller must check `spare_pages`."""
        while self.pages.available < count:
            self._evict_idle_adapter()
        return self.pages.allocate(count)

    def within_adapter_limits(self, adapter: Adapter) -> bool:
        """Whether `adapter` is resident, or could be loaded without evicting a busy adapter.

        This checks the slots and the adapters' share of the arena, not the free pages. An adapter
        may exceed that share when no other is busy, or a very large one could never run.
        """
        adapters = self.adapters
        if adapter.digest in adapters.residents:
            return True
        busy_pages = adapters.held_pages - adapters.idle_pages
        has_slot = bool(adapters.free_slots or adapters.idle)
        return has_slot and (busy_pages == 0 or busy_pages + adapter.pages <= self._adapter_limit)

    def fits_by_evicting_below(self, adapter: Adapter, priority: int) -> bool:
        """Whether a non-resident adapter fits if only adapters below `priority` are evicted."""
        adapters = self.adapters
        victims = [r for digest, r in adapters.idle.items() if adapters.priority(digest) < priority]
        room = min(self.pages.available, self._adapter_limit - adapters.held_pages)
        room += sum(len(victim.pages) for victim in victims)
        return bool(victims or adapters.free_slots) and adapter.pages <= room

    def load_adapter(self, adapter: Adapter) -> AdapterLoad:
        """Reserve a slot and pages for a non-resident adapter, evicting as needed.

        The caller must have checked that the adapter fits. Returns the load for the ranks to run.
        """
        adapters = self.adapters
        while adapters.idle and (
            not adapters.free_slots or adapters.held_pages + adapter.pages > self._adapter_limit
        ):
            self._evict_idle_adapter()
        resident = adapters.add(adapter, self.allocate(adapter.pages))
        return AdapterLoad(adapter, resident.slot, resident.pages)

    def prefetch(self) -> list[AdapterLoad]:
        """Start loading the next assigned adapter, if it fits and the last prefetch has finished.

        Returns at most one load. A prefetch evicts only adapters of a lower priority than its own.
        """
        adapters = self.adapters
        last = adapters.residents.get(self._last_prefetch)
        if not adapters.to_prefetch or (last and not last.ready):
            return []
        digest, adapter = next(iter(adapters.to_prefetch.items()))
        adapters.to_prefetch.move_to_end(digest)  # if it does not fit, the next step tries another
        if not self.fits_by_evicting_below(adapter, adapters.priority(digest)):
            return []
        self._last_prefetch = digest
        return [self.load_adapter(adapter)]

    def evict_adapter(self, digest: str) -> None:
        self.pages.release(self.adapters.remove(digest))

    def _evict_idle_adapter(self) -> None:
        """Evict the least recently used of the idle adapters with the lowest priority."""
        self.evict_adapter(min(self.adapters.idle, key=self.adapters.priority))
