"""The production controller, dispatcher, relays and residency, around engines that only cost."""

import heapq
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from benchmarks.placement.costs import Costs
from cluster.control.controller import Controller
from cluster.control.dispatch import Dispatcher, Limits
from cluster.control.load_counter import Tally
from cluster.control.messages import ROUND_S, STATUS_S, Member, Progress, UnavailableError, View
from cluster.control.replica_core import Relay
from cluster.control.routing import Router
from worker.config import EngineConfig
from worker.distributed.link import Address
from worker.messages import PAGE_TOKENS, Abort, Capacity, Hold, Request, Stats, Update
from worker.scheduler.adapter_cache import Residency
from worker.scheduler.page_pool import Pages
from worker.scheduler.step import Load

SEATS = EngineConfig.max_num_seqs


@dataclass(order=True)
class Running:
    last_step: int
    serial: int
    request: Request
    pages: list[int]


class Replica:
    """A load takes its time out of the replica's steps, as it does on a CPU."""

    def __init__(self, cluster: "Cluster", member: Member) -> None:
        self._cluster, self.name, capacity = cluster, member.id, member.capacity
        self._arena = Pages(capacity.pages)
        self.adapters = Residency(self._arena, 2 * SEATS, capacity.adapter_pages)
        self._waiting: deque[Request] = deque()
        self._running: list[Running] = []
        self._batch, self._row_pages = Tally(), 0
        self._steps, self._busy = 0, False
        self.relay = Relay[None](member, self.stats(), self._obey)
        self.relay.connect(None)

    def stats(self) -> Stats:
        running, adapters = len(self._running), self.adapters
        return Stats(running, len(self._waiting), 1, 0, 0, 0, 0, adapters.loads, adapters.ready)

    def _obey(self, message: Request | Abort | Hold) -> None:
        if isinstance(message, Hold):
            self.adapters.hold(message)
        elif isinstance(message, Request):
            self._waiting.append(message)
        if not self._busy:
            self._start_step()

    def _start_step(self) -> None:
        loads: list[Load] = []
        decoded, row_pages, prompted = len(self._running), self._row_pages, 0
        while self._waiting and self._admit(request := self._waiting[0], loads):
            self._waiting.popleft()
            prompted += len(request.prompt)
            row_pages += len(request.prompt) * _pages(request)
        self.adapters.warm(loads)
        self._busy = bool(self._running or loads)
        if self._busy:
            costs = self._cluster.costs
            seconds = sum(costs.of_load(load.adapter.pages) for load in loads)
            if self._running:
                seconds += costs.of_step(decoded, prompted, self._batch.pages, row_pages)
            self._cluster.after(seconds, lambda: self._end_step(loads))

    def _admit(self, request: Request, loads: list[Load]) -> bool:
        adapter, tokens = request.adapter, request.sampling.max_tokens
        pages = -(-(len(request.prompt) + tokens) // PAGE_TOKENS)
        if len(self._running) == SEATS or pages > self.adapters.spare_pages(adapter):
            return False
        if adapter:
            if not self.adapters.within_share(adapter):
                return False
            if adapter.digest not in self.adapters.residents:
                self.adapters.load(adapter, loads)
            self.adapters.acquire(adapter.digest)
        serial, own = next(self._cluster.serials), self.adapters.allocate(pages)
        heapq.heappush(self._running, Running(self._steps + tokens, serial, request, own))
        self._batch.add(adapter)
        self._row_pages += _pages(request)
        return True

    def _end_step(self, loads: list[Load]) -> None:
        self._steps += 1
        for load in loads:
            self.adapters.loaded(load.adapter.digest)
        updates = []
        while self._running and self._running[0].last_step <= self._steps:
            ended = heapq.heappop(self._running)
            self._arena.release(ended.pages)
            if digest := ended.request.digest:
                self.adapters.release(digest)
            self._batch.remove(ended.request.adapter)
            self._row_pages -= _pages(ended.request)
            updates.append(Update(ended.request.id, 0, "length"))
        if updates:
            self._cluster.dispatcher.receive(self.name, self.relay.sort(updates)[None])
        self._start_step()


class Cluster:
    """One ingress and its replicas. Without `planned`, no controller runs."""

    def __init__(self, costs: Costs, size: int, pages: int, router: Router, planned: bool) -> None:
        self.costs, self.now, self.serials = costs, 0.0, count()
        self.slowest_round = 0.0  # of planning, in real seconds
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._controller = Controller()
        self.dispatcher = Dispatcher(self, router, Limits(10**9, 10**9, size))
        capacity, nowhere = Capacity(pages, 1, 10**9), Address("", 0, b"")
        members = [Member(str(index), "", nowhere, 0, (), capacity) for index in range(size)]
        self._replicas = {member.id: Replica(self, member) for member in members}
        self.dispatcher.follow(View(1, tuple(members)))
        self._report()
        if planned:
            self._plan()

    @property
    def loads(self) -> int:
        return sum(replica.adapters.loads for replica in self._replicas.values())

    def ask(self, request: Request, answered: Callable[[], None]) -> None:
        self._callbacks[request.id] = answered
        self.dispatcher.submit(request)

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self.serials), action))

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _report(self) -> None:
        for name, replica in self._replicas.items():
            replica.relay.stats = replica.stats()
            self.dispatcher.receive(name, replica.relay.status(None))
        self.after(STATUS_S, self._report)

    def _plan(self) -> None:
        for replica in self._replicas.values():
            replica.relay.obey(self._controller.heartbeat(replica.relay.heartbeat()))
        start = time.perf_counter()
        self._controller.tick()
        self.slowest_round = max(self.slowest_round, time.perf_counter() - start)
        self.dispatcher.follow(self._controller.view(self.dispatcher.epoch, []))
        self.after(ROUND_S, self._plan)

    # As the dispatcher's `Wires`, with no delay and no faults:

    def connect(self, member: Member) -> None: ...

    def disconnect(self, replica: str) -> None: ...

    def send(self, replica: str, message: Request | Abort) -> None:
        self._replicas[replica].relay.receive(None, message)

    def deliver(self, request_id: str, news: Progress | UnavailableError) -> None:
        self.after(0, self._callbacks.pop(request_id))


def _pages(request: Request) -> int:
    return request.adapter.pages if request.adapter else 0
