"""`EngineClient`, the interface through which the API reaches the replicas' engines."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cluster.control.messages import (
    Asked,
    MetricsReport,
    Pause,
    ReplicaInfo,
    ReplicaOutput,
    ReplicaStatus,
    Routes,
)
from worker.messages import Capacity, Request, ResetPrefixCache


@dataclass(frozen=True)
class ClusterOverview:
    """One ingress's view of the cluster, for the status page and the metrics."""

    replicas: dict[ReplicaInfo, ReplicaStatus]
    routes: Routes
    controller_pid: int | None  # `None` if the controller does not answer
    moves: int  # how many adapter loads the controller's placement has caused
    failovers: int  # how often this ingress has retried a request after losing its replica
    traffic: Mapping[Asked, float] = field(default_factory=dict)  # sequences per second
    metrics_reports: Mapping[str, MetricsReport] = field(default_factory=dict)  # by replica id
    starting: int = 0  # replicas that Serve is starting in place of missing ones


class EngineClient(Protocol):
    """Runs requests on the replicas. Use it from one event loop. `ClusterClient` implements it."""

    @property
    def ready(self) -> bool:
        """Whether at least one replica takes requests."""

    @property
    def paused(self) -> bool:
        """Whether new requests should wait."""

    async def broadcast(self, message: Pause | ResetPrefixCache) -> None:
        """Send a message to every replica, and wait a short time until each has acted on it."""

    async def capacity(self) -> Capacity:
        """The capacity of the replica with the fewest pages.

        Waits for a first replica to start, and raises `UnavailableError` if none does in time.
        """

    def generate(self, request: Request) -> AsyncGenerator[ReplicaOutput]:
        """Yield a request's outputs until it finishes, continuing across failovers.

        Closing the generator aborts the request. Raises `UnavailableError` if no replica can serve
        it, or its subclass `OverloadedError` if the queues are full.
        """

    async def refresh(self) -> None:
        """Fetch each replica's current status and metrics for `overview`, waiting a short time.

        Without this call, statuses may be `STATUS_S` seconds old and metrics are not updated.
        """

    def overview(self) -> ClusterOverview:
        """The latest known state of the cluster, with no I/O."""
