"""The ingress's side of the transport: a `Dispatcher` with a channel to each replica."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing, suppress
from typing import Self

from cluster.config import ServiceConfig
from cluster.control.dispatch import Dispatcher, DispatchLimits
from cluster.control.messages import (
    STATUS_S,
    MetricsReport,
    Pause,
    ReplicaFailure,
    ReplicaInfo,
    ReplicaOutput,
    ReplicaStatus,
    RoutingTable,
    UnavailableError,
)
from cluster.control.routing import ByPlacement, LeastLoaded, Router
from cluster.logs import logger
from cluster.transport.channel import Channel, dial
from cluster.transport.client import ClusterOverview
from worker.messages import Abort, Capacity, Ping, Request, ResetPrefixCache

STATUS_TIMEOUT_S = 2  # seconds that `refresh` waits for a status; a replica may be in a long step


class ClusterClient:
    """Implements `EngineClient` for the API, and `Transport` for its own dispatcher.

    Create and use it on one running event loop. It learns of replicas only through
    `apply_routing_table`.
    """

    def __init__(self, router: Router, limits: DispatchLimits, signature: str = "") -> None:
        self.dispatcher = Dispatcher(self, router, limits, signature)
        self._wait_s = limits.wait_s
        self.controller_pid: int | None = None
        self.starting = 0  # as in `ClusterOverview`
        self._routing_table = RoutingTable()
        self._metrics_reports: dict[str, MetricsReport] = {}
        self._capacity: Capacity | None = None
        self._started = asyncio.Event()  # set once a replica is known
        # Outputs that `generate` has yet to yield, by request id. The next three are by replica id.
        self._inboxes: dict[str, asyncio.Queue[ReplicaOutput | UnavailableError]] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._channels: dict[str, Channel] = {}
        self._status_waiters: dict[str, asyncio.Future[None]] = {}
        self._ticker = asyncio.create_task(self._tick_forever())

    @classmethod
    def for_service(cls, config: ServiceConfig) -> Self:
        engine, by_placement = config.engine, config.routing == "placement"
        router = ByPlacement(engine.max_num_seqs) if by_placement else LeastLoaded()
        limits = DispatchLimits(
            engine.max_queued_requests, config.failover_timeout, config.replicas.least
        )
        return cls(router, limits, config.signature)

    def close(self) -> None:
        for task in self._ticker, *self._readers.values():
            task.cancel()

    def apply_routing_table(self, routing_table: RoutingTable) -> None:
        """Apply a routing table: connect to new replicas, and update the routes and capacity."""
        self.dispatcher.apply_routing_table(routing_table)
        self._routing_table = routing_table
        if replicas := self.dispatcher.replicas.values():
            capacities = (replica.info.capacity for replica in replicas)
            self._capacity = min(capacities, key=lambda capacity: capacity.pages)
            self._started.set()

    # The `EngineClient` protocol:

    @property
    def ready(self) -> bool:
        return bool(self.dispatcher.serving)

    @property
    def paused(self) -> bool:
        return any(r.status and r.status.paused for r in self.dispatcher.replicas.values())

    async def broadcast(self, message: Pause | ResetPrefixCache) -> None:
        for channel in self._channels.values():
            channel.send(message)
        for _ in range(2):  # the first may be ended by a status that was already on its way
            await self.refresh()

    async def capacity(self) -> Capacity:
        if self._capacity is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._started.wait(), self._wait_s)
        if self._capacity is None:
            raise UnavailableError("no replica has started")
        return self._capacity

    async def generate(self, request: Request) -> AsyncGenerator[ReplicaOutput]:
        inbox = self._inboxes[request.id] = asyncio.Queue()
        try:
            self.dispatcher.submit(request)
            while isinstance(item := await inbox.get(), ReplicaOutput):
                yield item
                if item.output.finish:
                    return
            raise item
        finally:
            self.dispatcher.cancel(request.id)
            del self._inboxes[request.id]

    async def refresh(self) -> None:
        for replica_id, channel in self._channels.items():
            self._status_waiters.setdefault(replica_id, asyncio.get_running_loop().create_future())
            channel.send(Ping())
        if self._status_waiters:
            await asyncio.wait(list(self._status_waiters.values()), timeout=STATUS_TIMEOUT_S)

    def overview(self) -> ClusterOverview:
        dispatcher = self.dispatcher
        replicas = {r.info: r.status for r in dispatcher.replicas.values() if r.status}
        return ClusterOverview(
            replicas,
            dispatcher.routes,
            self.controller_pid,
            self._routing_table.moves,
            dispatcher.failovers,
            self._routing_table.traffic,
            dict(self._metrics_reports),
            self.starting,
        )

    # The dispatcher's `Transport` protocol:

    def connect(self, info: ReplicaInfo) -> None:
        self._readers[info.id] = asyncio.create_task(self._read(info))

    def disconnect(self, replica_id: str) -> None:
        self._readers.pop(replica_id).cancel()
        self._channels.pop(replica_id, None)
        self._metrics_reports.pop(replica_id, None)
        self._wake_status_waiter(replica_id)

    def send(self, replica_id: str, message: Request | Abort) -> None:
        self._channels[replica_id].send(message)

    def deliver(self, request_id: str, news: ReplicaOutput | UnavailableError) -> None:
        self._inboxes[request_id].put_nowait(news)

    async def _read(self, info: ReplicaInfo) -> None:
        """Connect to a replica and pass its messages to the dispatcher, ending with its failure."""
        failure = ReplicaFailure("its connection closed")
        with suppress(OSError, EOFError), closing(await dial(info.address)) as channel:
            self._channels[info.id] = channel
            async for message in channel:
                if isinstance(message, ReplicaFailure):
                    failure = message
                    break
                if isinstance(message, MetricsReport):
                    self._metrics_reports[info.id] = message
                    continue
                self.dispatcher.receive(info.id, message)
                if isinstance(message, ReplicaStatus):
                    self._wake_status_waiter(info.id)
        if sequences := self.dispatcher.replicas[info.id].own.sequences:
            logger.warning("Replica %s left %d sequences: %s", info.id, sequences, failure.cause)
        self.dispatcher.receive(info.id, failure)

    def _wake_status_waiter(self, replica_id: str) -> None:
        if waiter := self._status_waiters.pop(replica_id, None):
            waiter.set_result(None)

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(STATUS_S)
            self.dispatcher.tick()
