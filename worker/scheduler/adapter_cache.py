"""Bookkeeping for the adapters in the arena: their slots, their users and their eviction order."""

from collections import OrderedDict
from dataclasses import dataclass

from worker.messages import Adapter, AdapterAssignment

# Eviction priorities: idle adapters with a lower one are evicted first.
UNASSIGNED, ASSIGNED, PINNED = range(3)


@dataclass
class ResidentAdapter:
    adapter: Adapter
    slot: int  # its row in each rank's adapter directory
    pages: list[int]
    users: int = 0  # running sequences
    ready: bool = False  # every rank has finished loading it


class AdapterCache:
    """An adapter is idle once it is loaded and has no users. Only idle adapters may be evicted.

    `CacheManager` allocates and frees the pages that are recorded here.
    """

    def __init__(self, slots: int) -> None:
        self.residents: dict[str, ResidentAdapter] = {}  # by digest, as are the other maps
        self.idle: OrderedDict[str, ResidentAdapter] = OrderedDict()  # least recently used first
        self.to_prefetch: OrderedDict[str, Adapter] = OrderedDict()  # assigned, and not resident
        self.free_slots = list(reversed(range(slots)))
        self.held_pages = self.idle_pages = 0
        self.loads = 0  # since the start
        self._priorities: dict[str, int] = {}

    @property
    def ready(self) -> frozenset[str]:
        return frozenset(digest for digest, resident in self.residents.items() if resident.ready)

    def assign(self, assignment: AdapterAssignment) -> None:
        """Take the controller's latest list of adapters to prefetch and to evict last.

        An adapter that was prefetched and then evicted for KV is prefetched again only if it is
        pinned. Otherwise the two would keep displacing each other.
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
        """Give an adapter a free slot. It stays busy until `mark_ready`."""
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
