"""A discrete-event simulator of a cluster, with the real control plane and a cost model.

`PlacementController`, `Dispatcher`, `ReplicaCore` and `CacheManager` are the production classes.
"""

from collections.abc import Callable
from functools import partial

from benchmarks.placement.clock import Clock
from benchmarks.placement.replica import Machine, SimReplica
from cluster.control.controller import PlacementController
from cluster.control.dispatch import Dispatcher, DispatchLimits
from cluster.control.messages import (
    ROUND_S,
    STATUS_S,
    ReplicaInfo,
    ReplicaOutput,
    RoutingTable,
    UnavailableError,
)
from cluster.control.routing import Router
from worker.distributed.link import Address
from worker.messages import Abort, Capacity, Request

IDLE_SLOTS = 256  # the engine's adapter slots beyond one for each sequence


class SimCluster:
    """One ingress and `size` replicas. The placement controller runs only if `planned` is true."""

    def __init__(self, machine: Machine, size: int, router: Router, planned: bool) -> None:
        self.clock = Clock()
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._controller = PlacementController()
        self.dispatcher = Dispatcher(self, router, DispatchLimits(10**9, 10**9, size))
        self.replicas: dict[str, SimReplica] = {}
        self._machine = machine
        self.grow_to(size)
        self._report()
        if planned:
            self._plan()

    @property
    def loads(self) -> int:
        """The number of adapter loads so far, on all replicas."""
        return sum(replica.adapters.loads for replica in self.replicas.values())

    def grow_to(self, size: int) -> None:
        """Add empty replicas. Each gets requests from its first status on."""
        machine, nowhere = self._machine, Address("", 0, b"")
        slots = machine.max_num_seqs + IDLE_SLOTS
        capacity = Capacity(machine.pages, 1, 10**9, adapter_slots=slots)
        for name in map(str, range(len(self.replicas), size)):
            info = ReplicaInfo(name, "", nowhere, 0, (), capacity)
            send = partial(self.dispatcher.receive, name)
            self.replicas[name] = SimReplica(info, machine, self.clock, send)
        infos = tuple(replica.info for replica in self.replicas.values())
        self.dispatcher.apply_routing_table(RoutingTable(self.dispatcher.epoch + 1, infos))

    def ask(self, request: Request, answered: Callable[[], None]) -> None:
        """Submit a request. `answered` is called when it finishes."""
        self._callbacks[request.id] = answered
        self.dispatcher.submit(request)

    def _report(self) -> None:
        for name, replica in self.replicas.items():
            replica.stats = replica.current_stats()
            self.dispatcher.receive(name, replica.status(None))
        self.clock.at(self.clock.now + STATUS_S, self._report)

    def _plan(self) -> None:
        for replica in self.replicas.values():
            replica.apply(self._controller.heartbeat(replica.heartbeat()))
        self._controller.tick()
        self.dispatcher.apply_routing_table(
            self._controller.routing_table(self.dispatcher.epoch, [])
        )
        self.clock.at(self.clock.now + ROUND_S, self._plan)

    # The methods below implement the dispatcher's `Transport`, with no delay and no faults.

    def connect(self, info: ReplicaInfo) -> None: ...

    def disconnect(self, replica: str) -> None: ...

    def send(self, replica: str, message: Request | Abort) -> None:
        self.replicas[replica].receive(None, message)

    def deliver(self, request_id: str, news: ReplicaOutput | UnavailableError) -> None:
        self.clock.at(self.clock.now, self._callbacks.pop(request_id))
