"""The messages between ingresses, replicas and the controller, their timing, and their errors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from worker.distributed.link import Address
from worker.messages import Adapter, AdapterAssignment, Capacity, EngineCoreOutput, SchedulerStats

ROUND_S = 1.0  # seconds between heartbeats, and between the controller's ticks
STATUS_S = 0.5  # seconds between a replica's status messages, and between an ingress's ticks
SILENCE_S = 10  # seconds without a message after which a replica counts as lost

# A replica that shuts down is first "leaving": it gets requests only for the adapters routed to it,
# while other replicas load them, and any request that no ready replica is there to take. Then it is
# "draining": it only finishes its open requests.
State = Literal["ready", "leaving", "draining"]
Routes = Mapping[str, tuple[str, ...]]  # ids of the preferred replicas, by adapter digest
Asked = tuple[str, str]  # a tenant's name, and the name by which it asked for an adapter


@dataclass(frozen=True)
class ReplicaInfo:
    """The facts about a replica that are fixed for its lifetime."""

    id: str
    node: str  # the Ray node id
    address: Address  # where its `ReplicaServer` listens for ingresses
    pid: int
    rank_pids: tuple[int, ...]
    capacity: Capacity
    signature: str = ""  # `ServiceConfig.signature`, which tells deployments apart in an update


class ReplicaLoad(NamedTuple):
    """The number of open sequences, and the total pages of their distinct adapters."""

    sequences: int = 0
    pages: int = 0


@dataclass(frozen=True)
class ReplicaStatus:
    """Sent by a replica to each ingress every `STATUS_S` seconds, and in reply to a `Ping`."""

    state: State
    stats: SchedulerStats
    others: ReplicaLoad  # the load that other ingresses add to the receiving ingress's own
    paused: bool = False


@dataclass(frozen=True)
class Pause:
    """Sets `ReplicaStatus.paused`. Every ingress holds new requests while any replica has it."""

    paused: bool


@dataclass(frozen=True)
class MetricsReport:
    """A replica's Prometheus metric families, sent in reply to an ingress's `Ping`."""

    metrics: list[Any]


@dataclass(frozen=True)
class ReplicaFailure:
    """Tells an ingress that a replica is lost. The replica sends it, or the ingress infers it."""

    cause: str
    crashed: bool = False  # true if a step raised or hung, which a request may have caused


@dataclass
class Usage:
    """One adapter's traffic on one replica between two heartbeats."""

    requests: int = 0  # newly arrived
    tokens: float = 0  # output tokens, plus prompt tokens weighted by `PROMPT_TOKEN_WEIGHT`


@dataclass(frozen=True)
class Heartbeat:
    """Sent by a replica to the controller every `ROUND_S` seconds.

    A restarted controller rebuilds its plan from heartbeats alone.
    """

    info: ReplicaInfo
    state: State
    stats: SchedulerStats
    assignment: AdapterAssignment  # the one that the replica last applied
    # Traffic since the last heartbeat; the key `None` is the base model. The adapter of every open
    # request is listed, even with no traffic, so that its files are not deleted.
    usage: Mapping[Adapter | None, Usage]
    epoch: int  # of the last `HeartbeatReply` that the replica applied
    asked: Mapping[Asked, int] = field(default_factory=dict)  # sequences since the last heartbeat


@dataclass(frozen=True)
class HeartbeatReply:
    """The controller's reply to a heartbeat: the adapters that the replica should keep loaded."""

    epoch: int  # a sequence number; the replica ignores a reply that is not newer than its last
    assignment: AdapterAssignment
    relieved: bool = False  # whether this replica is stopping, and another one is ready


@dataclass(frozen=True)
class RoutingTable:
    """The controller's reply to an ingress's poll: the live replicas and each adapter's routes."""

    epoch: int = 0  # a sequence number; the ingress ignores a table that is not newer than its last
    replicas: tuple[ReplicaInfo, ...] = ()
    # `None` while a new controller is still collecting heartbeats. The ingress then keeps its
    # routes.
    routes: Routes | None = None
    moves: int = 0  # how many adapter loads this controller's placement has caused
    # Sequences per second of each tenant's busiest adapters.
    traffic: Mapping[Asked, float] = field(default_factory=dict)


class UnavailableError(RuntimeError):
    """No engine can answer now. The request itself may be fine."""


class OverloadedError(UnavailableError):
    """A request was rejected because a queue or a buffer is full. The caller may retry."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; try again shortly")

    @classmethod
    def of_queue(cls, limit: int) -> Self:
        return cls(f"the queue is full, at {limit} for each replica")


class RateLimitError(OverloadedError):
    """A request would pass a limit of its tenant. Unless `can_pass`, it always will."""

    def __init__(self, cause: str, retry_after_s: int, can_pass: bool = True) -> None:
        UnavailableError.__init__(self, cause)
        self.retry_after_s, self.can_pass = retry_after_s, can_pass


class ReplicaOutput(NamedTuple):
    """An engine output, with the id of the replica that produced it."""

    replica: str
    output: EngineCoreOutput
