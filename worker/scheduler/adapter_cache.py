"""Bookkeeping for the adapters in the arena: their slots, their users and their eviction order."""

from collections import OrderedDict
from dataclasses import dataclass

from worker.messages import Adapter, AdapterAssignment

# Eviction priorities, from the controller's `AdapterAssignment`. Idle adapters with a lower
# priority are evicted first.
UNASSIGNED, ASSIGNED, PINNED = range(3)


@dataclass
class ResidentAdapter:
    """An adapter that has a slot and pages in the arena. It may still be loading."""

    adapter: Adapter
    slot: int  # its row in each rank's adapter directory
    pages: list[int]
    users: int = 0  # number of running sequences that use the adapter
    ready: bool = False  # every rank has finished loading it


class AdapterCache:
    """Tracks the resident adapters and which of them may be evicted.

    An adapter is idle when it has finished loading and no running sequence uses it. Otherwise it is
    busy. Only idle adapters may be evicted. `CacheManager` allocates and frees the pages that are
    recorded here.
    """

    def __init__(self, slots: int) -> None:
        self.residents: dict[str, ResidentAdapter] = {}  # keyed by digest, like the other maps
        self.idle: OrderedDict[str, ResidentAdapter] = OrderedDict()  # least recently used first
        self.to_prefetch: OrderedDict[str, Adapter] = OrderedDict()  # assigned but not yet loaded
        self.free_slots = list(reversed(range(slots)))
        self.held_pages = self.idle_pages = 0  # pages of all resident adapters; of the idle ones
        self.loads = 0  # total number of loads started
        self._priorities: dict[str, int] = {}

    @property
    def ready(self) -> frozenset[str]:
        """Digests of the adapters that every rank has finished loading."""
        return frozenset(digest for digest, resident in self.residents.items() if resident.ready)

    def assign(self, assignment: AdapterAssignment) -> None:
        """Replace the list of adapters to prefetch and to evict last with the controller's latest.

        An assigned adapter that was loaded and then evicted is prefetched again only if it is
        pinned. Otherwise the prefetch and the KV that displaced the adapter would keep evicting
        each other.
        """
        prefetched = self._priorities.keys() - self.to_prefetch.keys() - assignment.pinned
        self.to_prefetch = OrderedDict(
            (adapter.digest, adapter)
            for adapter in assignment.adapters
            if adapter.digest not in prefetched and adapter.digest not in self.residents
        )
        self._priorities = {
            adapter.digest: PINNED if adapter.digest in assignment.pinned else ASSIGNED
            for adapter in assignment.adapters
        }

    def priority(self, digest: str) -> int:
        return self._priorities.get(digest, UNASSIGNED)

    def add(self, adapter: Adapter, pages: list[int]) -> ResidentAdapter:
        """Give a free slot to an adapter whose load is starting. It is busy until `mark_ready`."""
        resident = ResidentAdapter(adapter, self.free_slots.pop(), pages)
        self.residents[adapter.digest] = resident
        self.to_prefetch.pop(adapter.digest, None)
        self.held_pages += len(pages)
        self.loads += 1
        return resident

    def remove(self, digest: str) -> list[int]:
        """Free an adapter's slot, and return its pages."""
        self._mark_busy(digest)
        resident = self.residents.pop(digest)
        self.free_slots.append(resident.slot)
        self.held_pages -= len(resident.pages)
        return resident.pages

    def mark_ready(self, digest: str) -> None:
        self.residents[digest].ready = True
        self._mark_if_idle(digest)

    def acquire(self, digest: str) -> ResidentAdapter:
        """Count one more user, which protects the adapter from eviction."""
        self._mark_busy(digest)
        self.residents[digest].users += 1
        return self.residents[digest]

    def release(self, digest: str) -> None:
        self.residents[digest].users -= 1
        self._mark_if_idle(digest)

    def _mark_if_idle(self, digest: str) -> None:
        resident = self.residents[digest]
        if resident.ready and resident.users == 0:
            self.idle[digest] = resident
            self.idle_pages += len(resident.pages)

    def _mark_busy(self, digest: str) -> None:
        if resident := self.idle.pop(digest, None):
            self.idle_pages -= len(resident.pages)
