"""What ingresses, replicas and the controller say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from worker.distributed.link import Address
from worker.messages import Adapter, AdapterAssignment, Capacity, EngineCoreOutput, SchedulerStats

ROUND_S = 1.0  # between heartbeats, and between the controller's ticks
STATUS_S = 0.5  # between a replica's statuses, and between an ingress's ticks
SILENCE_S = 10  # after which a replica counts as lost

# A replica that is "leaving" serves its adapters until they are warm elsewhere.
State = Literal["ready", "leaving", "draining"]
Routes = Mapping[str, tuple[str, ...]]  # replicas by digest


@dataclass(frozen=True)
class ReplicaInfo:
    """What never changes about a replica."""

    id: str
    node: str
    address: Address
    pid: int
    rank_pids: tuple[int, ...]
    capacity: Capacity
    signature: str = ""  # of its model and settings, which differ during a rolling update


class ReplicaLoad(NamedTuple):
    """Open sequences, and the pages of their distinct adapters."""

    sequences: int = 0
    pages: int = 0


@dataclass(frozen=True)
class ReplicaStatus:
    """From a replica to an ingress."""

    state: State
    stats: SchedulerStats
    others: ReplicaLoad  # what other ingresses add to this one's


@dataclass(frozen=True)
class MetricsReport:
    """A replica's Prometheus metrics, for an ingress that has asked."""

    metrics: list[Any]


@dataclass(frozen=True)
class ReplicaFailure:
    """A replica's last word to an ingress."""

    cause: str
    crashed: bool = False  # by an exception or a hang in a step, which a request may have caused


@dataclass
class Usage:
    requests: int = 0
    tokens: float = 0


@dataclass(frozen=True)
class Heartbeat:
    """From a replica to the controller. Heartbeats are all that a new controller needs."""

    info: ReplicaInfo
    state: State
    stats: SchedulerStats
    assignment: AdapterAssignment
    usage: Mapping[Adapter | None, Usage]  # since the last one, with every open request's adapter
    epoch: int


@dataclass(frozen=True)
class HeartbeatReply:
    """The controller's answer to a heartbeat."""

    epoch: int
    assignment: AdapterAssignment


@dataclass(frozen=True)
class RoutingTable:
    """The controller's answer to an ingress."""

    epoch: int = 0
    replicas: tuple[ReplicaInfo, ...] = ()
    routes: Routes | None = None  # unless a new controller is still hearing from the replicas
    moves: int = 0
    traffic: Mapping[str, float] = field(default_factory=dict)  # the busiest digests' requests/s


class UnavailableError(RuntimeError):
    """No engine can answer now. The request itself may be fine."""


class OverloadedError(UnavailableError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the queue is full, at {limit} for each replica; try again shortly")


class ReplicaOutput(NamedTuple):
    replica: str
    output: EngineCoreOutput
