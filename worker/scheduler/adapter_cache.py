"""Which adapters lie in the arena, and which leave to make room."""

from collections import OrderedDict
from dataclasses import dataclass

from worker.messages import Adapter, AdapterAssignment
from worker.scheduler.page_pool import PagePool
from worker.scheduler.step import AdapterLoad

UNPLANNED, PLANNED, PINNED = range(3)  # the order in which idle adapters are evicted


@dataclass
class ResidentAdapter:
    slot: int
    pages: list[int]
    adapter: Adapter  # as it was asked for, with the folder that is read
    users: int = 0
    ready: bool = False


class AdapterCache:
    """An adapter is busy while it is loading or has users, and only an idle one is evicted."""

    def __init__(self, pages: PagePool, slots: int, limit: int) -> None:
        self.residents: dict[str, ResidentAdapter] = {}
        self.held_pages = self.loads = 0
        self._pages, self._limit = pages, limit
        self._free_slots = list(reversed(range(slots)))
        self._idle: OrderedDict[str, ResidentAdapter] = OrderedDict()  # least recently used first
        self._idle_pages = 0
        self._standing: dict[str, int] = {}
        self._cold: OrderedDict[str, Adapter] = OrderedDict()  # to be loaded ahead of requests
        self._warming = ""  # the last that was

    @property
    def ready(self) -> frozenset[str]:
        return frozenset(digest for digest, own in self.residents.items() if own.ready)

    def assign(self, assignment: AdapterAssignment) -> None:
        """Follow a new plan. An adapter that KV pushed out is not loaded again unless pinned."""
        warmed = self._standing.keys() - self._cold.keys() - assignment.pinned
        self._cold = OrderedDict(
            (adapter.digest, adapter)
            for adapter in assignment.adapters
            if adapter.digest not in warmed and adapter.digest not in self.residents
        )
        self._standing = {
            adapter.digest: PINNED if adapter.digest in assignment.pinned else PLANNED
            for adapter in assignment.adapters
        }

    def warm(self, loads: list[AdapterLoad]) -> None:
        """Start to load one planned adapter, if that takes nothing from one of equal standing."""
        last = self.residents.get(self._warming)
        if not self._cold or (last and not last.ready):
            return
        digest, adapter = next(iter(self._cold.items()))
        self._cold.move_to_end(digest)  # if it does not fit, the next one may
        if self.displaces_only_below(adapter, self._standing[digest]):
            self._warming = digest
            self.load(adapter, loads)

    def displaces_only_below(self, adapter: Adapter, standing: int) -> bool:
        """Whether an absent adapter fits once idle ones of lower standing are evicted."""
        lesser = [own for other, own in self._idle.items() if self._standing_of(other) < standing]
        room = min(self._pages.available, self._limit - self.held_pages)
        room += sum(len(own.pages) for own in lesser)
        return bool(lesser or self._free_slots) and adapter.pages <= room

    def within_share(self, adapter: Adapter) -> bool:
        """Whether the adapter may become busy beside those that are."""
        if adapter.digest in self.residents:
            return True
        busy = self.held_pages - self._idle_pages
        has_slot = bool(self._free_slots or self._idle)
        return has_slot and (busy == 0 or busy + adapter.pages <= self._limit)

    def spare_pages(self, adapter: Adapter | None = None) -> int:
        """The most pages that could be allocated, once `adapter` had been acquired."""
        spare = self._pages.available + self._idle_pages
        if adapter is None or (
            adapter.digest in self.residents and adapter.digest not in self._idle
        ):
            return spare
        return spare - adapter.pages

    def load(self, adapter: Adapter, loads: list[AdapterLoad]) -> None:
        """Make room for an absent adapter, and add its load to `loads`."""
        while self._idle and (
            not self._free_slots or self.held_pages + adapter.pages > self._limit
        ):
            self._evict_one()
        pages = self.allocate(adapter.pages)
        resident = self.residents[adapter.digest] = ResidentAdapter(
            self._free_slots.pop(), pages, adapter
        )
        self.held_pages += adapter.pages
        self.loads += 1
        self._cold.pop(adapter.digest, None)
        loads.append(AdapterLoad(adapter, resident.slot, pages))

    def acquire(self, digest: str) -> ResidentAdapter:
        """Count one more user of a resident adapter."""
        self._unlist(digest)
        self.residents[digest].users += 1
        return self.residents[digest]

    def release(self, digest: str) -> None:
        self.residents[digest].users -= 1
        self._list_if_idle(digest)

    def loaded(self, digest: str) -> None:
        self.residents[digest].ready = True
        self._list_if_idle(digest)

    def allocate(self, count: int) -> list[int]:
        """Pages for any use. Cached prefixes make way first, then idle adapters."""
        while self._pages.available < count:
            self._evict_one()
        return self._pages.allocate(count)

    def evict(self, digest: str) -> None:
        self._unlist(digest)
        resident = self.residents.pop(digest)
        self.held_pages -= len(resident.pages)
        self._pages.release(resident.pages)
        self._free_slots.append(resident.slot)

    def _evict_one(self) -> None:
        self.evict(min(self._idle, key=self._standing_of))

    def _standing_of(self, digest: str) -> int:
        return self._standing.get(digest, UNPLANNED)

    def _list_if_idle(self, digest: str) -> None:
        resident = self.residents[digest]
        if resident.ready and resident.users == 0:
            self._idle[digest] = resident
            self._idle_pages += len(resident.pages)

    def _unlist(self, digest: str) -> None:
        if resident := self._idle.pop(digest, None):
            self._idle_pages -= len(resident.pages)
