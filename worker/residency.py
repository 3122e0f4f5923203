"""Which adapters lie in the arena, and which leave to make room."""

from collections import OrderedDict
from dataclasses import dataclass

from worker.messages import Adapter
from worker.pages import Pages
from worker.step import Load

SHARE = 0.75  # of the arena, so that adapters cannot crowd out KV. A lone adapter may take more


@dataclass
class Resident:
    slot: int
    pages: list[int]
    users: int = 0
    ready: bool = False


class Residency:
    """An adapter is busy while it is loading or has users, and only an idle one is evicted."""

    def __init__(self, pages: Pages, slots: int) -> None:
        self.residents: dict[str, Resident] = {}
        self.held_pages = 0
        self._pages = pages
        self._limit = int(pages.count * SHARE)
        self._free_slots = list(reversed(range(slots)))
        self._idle: OrderedDict[str, Resident] = OrderedDict()  # least recently used first
        self._idle_pages = 0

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

    def acquire(self, adapter: Adapter, loads: list[Load]) -> Resident:
        """Count one more user. If the adapter is absent, add its load to `loads`."""
        resident = self.residents.get(adapter.digest)
        if resident is None:
            while self._idle and (
                not self._free_slots or self.held_pages + adapter.pages > self._limit
            ):
                self.evict(next(iter(self._idle)))
            resident = Resident(pages=self.allocate(adapter.pages), slot=self._free_slots.pop())
            self.residents[adapter.digest] = resident
            self.held_pages += adapter.pages
            loads.append(Load(adapter, resident.slot, resident.pages))
        self._unlist(adapter.digest)
        resident.users += 1
        return resident

    def release(self, digest: str) -> None:
        self.residents[digest].users -= 1
        self._list_if_idle(digest)

    def loaded(self, digest: str) -> None:
        self.residents[digest].ready = True
        self._list_if_idle(digest)

    def allocate(self, count: int) -> list[int]:
        """Pages for any use. Cached prefixes make way first, then idle adapters."""
        while self._pages.available < count:
            self.evict(next(iter(self._idle)))
        return self._pages.allocate(count)

    def evict(self, digest: str) -> None:
        self._unlist(digest)
        resident = self.residents.pop(digest)
        self.held_pages -= len(resident.pages)
        self._pages.release(resident.pages)
        self._free_slots.append(resident.slot)

    def _list_if_idle(self, digest: str) -> None:
        resident = self.residents[digest]
        if resident.ready and resident.users == 0:
            self._idle[digest] = resident
            self._idle_pages += len(resident.pages)

    def _unlist(self, digest: str) -> None:
        if resident := self._idle.pop(digest, None):
            self._idle_pages -= len(resident.pages)
