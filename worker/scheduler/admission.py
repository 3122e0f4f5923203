"""Admission: chooses the waiting sequences that may start, and the adapters to load for them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from worker.messages import Adapter
from worker.scheduler.adapter_cache import ASSIGNED
from worker.scheduler.cache_manager import CacheManager
from worker.scheduler.fair_queue import TenantQueue
from worker.scheduler.images import ImageManager
from worker.scheduler.kv_manager import KVManager
from worker.scheduler.prefix_cache import PrefixHit
from worker.scheduler.progress import ProgressReporter
from worker.scheduler.sequence import Sequence
from worker.scheduler.step import SchedulerOutput

# For this many steps after it arrives, a request whose adapter does not fit may be overtaken by
# requests for other adapters.
MAX_OVERTAKEN_STEPS = 64
# Adapter loads allowed beyond one for each free req_index, so that a slow load blocks no others.
EXTRA_LOADS = 3

Admitted = Iterator[tuple[Sequence, PrefixHit]]


@dataclass
class _Scan:
    """What one pass over the waiting sequences has found so far, which binds the later ones."""

    is_stopped: bool = False  # no later sequence may start
    adapters_blocked: bool = False  # no later sequence that has an adapter may start
    loading: frozenset[str] = frozenset()  # digests of the adapters that sequences wait for
    # The tenant of each sequence that lacks only its adapter, its images or a grammar mask.
    unready: Counter[str] = field(default_factory=Counter)


class Admission:
    """Scans the scheduler's queues, once in each step that may admit.

    `running` and `free_req_indices` are the scheduler's own lists, which only it changes.
    """

    def __init__(
        self,
        cache: CacheManager,
        kv: KVManager,
        images: ImageManager,
        progress: ProgressReporter,
        running: list[Sequence],
        free_req_indices: list[int],
    ) -> None:
        self._cache, self._kv, self._images, self._progress = cache, kv, images, progress
        self._running, self._free_req_indices = running, free_req_indices
        self._scan, self._step, self._now, self._time = _Scan(), SchedulerOutput(), 0, 0.0

    @property
    def about_to_start(self) -> int:
        """How many sequences lack only an adapter, images or a mask, and have a free req_index."""
        return min(self._scan.unready.total(), len(self._free_req_indices))

    def begin_scan(self, step: SchedulerOutput, now: int, time: float) -> None:
        """`step` is given the loads to start. `now` is its number, and `time` is in seconds."""
        self._scan, self._step, self._now, self._time = _Scan(), step, now, time
        self._images.begin_scan()

    def admit(self, tenant: TenantQueue) -> Admitted:
        """Yield a tenant's sequences that may start, in queue order. Start each before the next.

        A sequence that waits for its adapter, its images or its grammar mask is skipped. One that
        lacks pages stops the scan, so that smaller requests cannot starve it.
        """
        return self._admit(tenant, self._scan, math.inf)

    def admit_short(self, tenant: TenantQueue, rows: int) -> Admitted:
        """Like `admit`, up to `rows` tokens in all. Where this stops does not stop `admit`."""
        return self._admit(tenant, replace(self._scan, unready=self._scan.unready.copy()), rows)

    def victims_for(self, claimant: Sequence) -> list[Sequence]:
        """The next running sequences to preempt so that `claimant` fits; none once it does."""
        adapter, last = claimant.request.adapter, self._running[-1]
        if adapter and not self._cache.within_adapter_limits(adapter):
            return self._users_of_one_adapter(last.request.tenant)
        fits = self._free_req_indices and self._kv.hit_if_fits(claimant, False) is not None
        return [] if fits else [last]

    def _admit(self, tenant: TenantQueue, scan: _Scan, rows: float) -> Admitted:
        index, waiting = 0, tenant.waiting.sequences
        # Each tenant that came first, and has a sequence that is not ready, keeps a req_index.
        reserved = len(scan.unready) if self._running else 0
        while index < len(waiting) and len(self._free_req_indices) > reserved:
            sequence = waiting[index]
            scan.is_stopped |= sequence.pending > 0  # preempted; its last token is not read back
            if scan.is_stopped:
                return
            if not self._has_adapter(sequence, scan):
                index += 1
                continue
            if sequence.runnable:
                rows -= sequence.length
                hit = self._kv.hit_if_fits(sequence, not self._running) if rows >= 0 else None
                if hit is None:
                    scan.is_stopped = True
                    return
                if self._images.is_ready(sequence, hit.tokens, self._step):
                    yield sequence, hit
                    continue
            scan.unready[sequence.request.tenant] += 1
            index += 1

    def _has_adapter(self, sequence: Sequence, scan: _Scan) -> bool:
        """Whether a waiting sequence may use its adapter now. If not, a load may be started."""
        if (adapter := sequence.request.adapter) is None:
            return True
        if scan.adapters_blocked or not self._cache.within_adapter_limits(adapter):
            # After `MAX_OVERTAKEN_STEPS`, admit no later sequence that has an adapter. The busy
            # adapters then become idle as their sequences finish, which makes room.
            is_overdue = self._now - sequence.arrival > MAX_OVERTAKEN_STEPS
            scan.adapters_blocked |= is_overdue or sequence.has_preempted
            return False
        resident = self._cache.adapters.residents.get(adapter.digest)
        if resident and resident.ready:
            self._progress.enter(sequence, "queue", self._time)
            return True
        if resident is None and self._may_load(adapter, len(scan.loading)):
            if self._kv.hit_if_fits(sequence, not self._running) is None:
                scan.is_stopped = True
                return False
            self._step.loads.append(self._cache.load_adapter(adapter))
            sequence.loads += 1
        self._progress.enter(sequence, "load", self._time)
        scan.loading |= {adapter.digest}
        scan.unready[sequence.request.tenant] += 1
        # A second load means that the adapter was evicted for sequences that overtook this one.
        # Stop the scan so that this cannot happen again.
        scan.is_stopped = sequence.loads > 1
        return False

    def _may_load(self, adapter: Adapter, ahead: int) -> bool:
        """Whether to start a load, when earlier sequences already wait for `ahead` other adapters.

        Each free req_index allows one load. `EXTRA_LOADS` more are allowed, but only if they evict
        no assigned or pinned adapter.
        """
        extra = ahead - len(self._free_req_indices)
        return extra < 0 or (
            extra < EXTRA_LOADS and self._cache.fits_by_evicting_below(adapter, ASSIGNED)
        )

    def _users_of_one_adapter(self, tenant: str) -> list[Sequence]:
        """The fewest running sequences whose preemption lets an adapter be evicted.

        They are all of this tenant, and at most half of its sequences. Otherwise there are none.
        """
        users = defaultdict(list)
        for sequence in (s for s in self._running if s.adapter):
            users[sequence.slot].append(sequence)
        most = sum(sequence.request.tenant == tenant for sequence in self._running) // 2
        own = (group for group in users.values() if {s.request.tenant for s in group} == {tenant})
        return min((group for group in own if len(group) <= most), key=len, default=[])
