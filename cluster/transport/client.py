"""What the API needs from the engines behind it."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cluster.control.messages import (
    MetricsReport,
    ReplicaInfo,
    ReplicaOutput,
    ReplicaStatus,
    Routes,
)
from worker.messages import Capacity, Request


@dataclass(frozen=True)
class ClusterOverview:
    replicas: dict[ReplicaInfo, ReplicaStatus]
    routes: Routes
    controller_pid: int | None  # unless it does not answer
    moves: int
    failovers: int  # of this ingress's requests
    traffic: Mapping[str, float] = field(default_factory=dict)  # requests a second, by digest
    metrics_reports: Mapping[str, MetricsReport] = field(default_factory=dict)  # by replica

    def traffic_by(self, names: Mapping[str, list[str]]) -> dict[str, float]:
        """Names of the same files share their traffic, which goes under the first."""
        return {names[digest][0]: rate for digest, rate in self.traffic.items() if digest in names}


class EngineClient(Protocol):
    @property
    def ready(self) -> bool:
        """Whether a request would be served now."""

    async def capacity(self) -> Capacity:
        """The smallest replica's. It waits for one to start, and may raise `UnavailableError`."""

    def generate(self, request: Request) -> AsyncGenerator[ReplicaOutput]:
        """A request's updates, from however many replicas. Closing this aborts the request."""

    async def refresh(self) -> None:
        """Ask the replicas how they are, for an overview that is not half a second old."""

    def overview(self) -> ClusterOverview: ...
