"""A discrete-event simulator of a cluster, with the real control plane and a cost model.

`PlacementController`, `Dispatcher`, `ReplicaCore` and `CacheManager` are the production classes. No
model runs: a step only advances the simulated clock by the time that `Costs` predicts.
"""

import heapq
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from benchmarks.placement.costs import Costs
from cluster.control.controller import PlacementController
from cluster.control.dispatch import Dispatcher, DispatchLimits
from cluster.control.load_counter import LoadCounter
from cluster.control.messages import (
    ROUND_S,
    STATUS_S,
    ReplicaInfo,
    ReplicaOutput,
    RoutingTable,
    UnavailableError,
)
from cluster.control.replica_core import ReplicaCore
from cluster.control.routing import Router
from worker.config import EngineConfig
from worker.distributed.link import Address
from worker.messages import (
    BLOCK_TOKENS,
    Abort,
    AdapterAssignment,
    Capacity,
    EngineCoreOutput,
    Request,
    SchedulerStats,
)
from worker.scheduler.cache_manager import CacheManager
from worker.scheduler.step import AdapterLoad

MAX_NUM_SEQS = EngineConfig.max_num_seqs


@dataclass(order=True)
class Running:
    """A running sequence, ordered by the step at which it finishes."""

    last_step: int
    serial: int
    request: Request
    pages: list[int]


class SimReplica:
    """A simulated replica. An adapter load adds to the step's time, as it does on a CPU."""

    def __init__(self, cluster: "SimCluster", info: ReplicaInfo) -> None:
        self._cluster, self.name, capacity = cluster, info.id, info.capacity
        self._cache = CacheManager(capacity, 2 * MAX_NUM_SEQS)
        self.adapters = self._cache.adapters
        self._waiting: deque[Request] = deque()
        self._running: list[Running] = []
        self._batch, self._row_pages = LoadCounter(), 0
        self._steps, self._busy = 0, False
        self.core = ReplicaCore[None](info, self.stats(), self._handle)
        self.core.connect(None)

    def stats(self) -> SchedulerStats:
        running, adapters = len(self._running), self.adapters
        return SchedulerStats(
            running, len(self._waiting), 1, 0, 0, 0, 0, adapters.loads, adapters.ready
        )

    def _handle(self, message: Request | Abort | AdapterAssignment) -> None:
        if isinstance(message, AdapterAssignment):
            self.adapters.assign(message)
        elif isinstance(message, Request):
            self._waiting.append(message)
        if not self._busy:
            self._start_step()

    def _start_step(self) -> None:
        loads: list[AdapterLoad] = []
        decoded, row_pages, prompted = len(self._running), self._row_pages, 0
        while self._waiting and self._admit(request := self._waiting[0], loads):
            self._waiting.popleft()
            prompted += len(request.prompt)
            row_pages += len(request.prompt) * _pages(request)
        loads += self._cache.prefetch()
        self._busy = bool(self._running or loads)
        if self._busy:
            costs = self._cluster.costs
            seconds = sum(costs.of_load(load.adapter.pages) for load in loads)
            if self._running:
                seconds += costs.of_step(decoded, prompted, self._batch.pages, row_pages)
            self._cluster.after(seconds, lambda: self._end_step(loads))

    def _admit(self, request: Request, loads: list[AdapterLoad]) -> bool:
        """Start the request if it fits, appending to `loads` if its adapter must be loaded."""
        adapter, tokens = request.adapter, request.sampling.max_tokens
        pages = -(-(len(request.prompt) + tokens) // BLOCK_TOKENS)
        if len(self._running) == MAX_NUM_SEQS or pages > self._cache.spare_pages(adapter):
            return False
        if adapter:
            if not self._cache.within_adapter_limits(adapter):
                return False
            if adapter.digest not in self.adapters.residents:
                loads.append(self._cache.load_adapter(adapter))
            self.adapters.acquire(adapter.digest)
        serial, kv_pages = next(self._cluster.serials), self._cache.allocate(pages)
        heapq.heappush(self._running, Running(self._steps + tokens, serial, request, kv_pages))
        self._batch.add(adapter)
        self._row_pages += _pages(request)
        return True

    def _end_step(self, loads: list[AdapterLoad]) -> None:
        self._steps += 1
        for load in loads:
            self.adapters.mark_ready(load.adapter.digest)
        outputs = []
        while self._running and self._running[0].last_step <= self._steps:
            ended = heapq.heappop(self._running)
            self._cache.pages.release(ended.pages)
            if digest := ended.request.digest:
                self.adapters.release(digest)
            self._batch.remove(ended.request.adapter)
            self._row_pages -= _pages(ended.request)
            outputs.append(EngineCoreOutput(ended.request.id, 0, "length"))
        if outputs:
            self._cluster.dispatcher.receive(self.name, self.core.by_ingress(outputs)[None])
        self._start_step()


class SimCluster:
    """One ingress and `size` replicas, each with an arena of `pages` pages.

    The placement controller runs only if `planned` is true. `now` is the simulated time in seconds.
    """

    def __init__(self, costs: Costs, size: int, pages: int, router: Router, planned: bool) -> None:
        self.costs, self.now, self.serials = costs, 0.0, count()
        self.slowest_round = 0.0  # longest planning round of the controller, in real seconds
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._controller = PlacementController()
        self.dispatcher = Dispatcher(self, router, DispatchLimits(10**9, 10**9, size))
        capacity, nowhere = Capacity(pages, 1, 10**9), Address("", 0, b"")
        replicas = [ReplicaInfo(str(index), "", nowhere, 0, (), capacity) for index in range(size)]
        self._replicas = {info.id: SimReplica(self, info) for info in replicas}
        self.dispatcher.apply_routing_table(RoutingTable(1, tuple(replicas)))
        self._report()
        if planned:
            self._plan()

    @property
    def loads(self) -> int:
        """The number of adapter loads so far, on all replicas."""
        return sum(replica.adapters.loads for replica in self._replicas.values())

    def ask(self, request: Request, answered: Callable[[], None]) -> None:
        """Submit a request. `answered` is called when it finishes."""
        self._callbacks[request.id] = answered
        self.dispatcher.submit(request)

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedule `action` to run after this many simulated seconds."""
        heapq.heappush(self._events, (self.now + seconds, next(self.serials), action))

    def run(self, until: Callable[[], bool]) -> None:
        """Process events in time order until `until()` is true."""
        while not until():
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _report(self) -> None:
        for name, replica in self._replicas.items():
            replica.core.stats = replica.stats()
            self.dispatcher.receive(name, replica.core.status(None))
        self.after(STATUS_S, self._report)

    def _plan(self) -> None:
        for replica in self._replicas.values():
            replica.core.apply(self._controller.heartbeat(replica.core.heartbeat()))
        start = time.perf_counter()
        self._controller.tick()
        self.slowest_round = max(self.slowest_round, time.perf_counter() - start)
        self.dispatcher.apply_routing_table(
            self._controller.routing_table(self.dispatcher.epoch, [])
        )
        self.after(ROUND_S, self._plan)

    # The methods below implement the dispatcher's `Transport`, with no delay and no faults.

    def connect(self, info: ReplicaInfo) -> None: ...

    def disconnect(self, replica: str) -> None: ...

    def send(self, replica: str, message: Request | Abort) -> None:
        self._replicas[replica].core.receive(None, message)

    def deliver(self, request_id: str, news: ReplicaOutput | UnavailableError) -> None:
        self.after(0, self._callbacks.pop(request_id))


def _pages(request: Request) -> int:
    return request.adapter.pages if request.adapter else 0
