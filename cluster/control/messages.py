"""What ingresses, replicas and the controller say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from worker.distributed.link import Address
from worker.messages import Adapter, Capacity, Hold, Stats, Update

ROUND_S = 1.0  # between heartbeats, and between the controller's ticks
STATUS_S = 0.5  # between a replica's statuses, and between an ingress's ticks
SILENCE_S = 10  # after which a replica counts as lost

# A replica that is "leaving" serves its adapters until they are warm elsewhere.
State = Literal["ready", "leaving", "draining"]
Homes = Mapping[str, tuple[str, ...]]  # replicas by digest


@dataclass(frozen=True)
class Member:
    """What never changes about a replica."""

    id: str
    node: str
    address: Address
    pid: int
    rank_pids: tuple[int, ...]
    capacity: Capacity
    signature: str = ""  # of its model and settings, which differ during a rolling update


class Burden(NamedTuple):
    """Open sequences, and the pages of their distinct adapters."""

    sequences: int = 0
    pages: int = 0


@dataclass(frozen=True)
class Status:
    """From a replica to an ingress."""

    state: State
    stats: Stats
    others: Burden  # what other ingresses add to this one's


@dataclass(frozen=True)
class Readings:
    """A replica's Prometheus metrics, for an ingress that has asked."""

    metrics: list[Any]


@dataclass(frozen=True)
class Failure:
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

    member: Member
    state: State
    stats: Stats
    hold: Hold
    usage: Mapping[Adapter | None, Usage]  # since the last one, with every open request's adapter
    epoch: int


@dataclass(frozen=True)
class Orders:
    """The controller's answer to a heartbeat."""

    epoch: int
    hold: Hold


@dataclass(frozen=True)
class View:
    """The controller's answer to an ingress."""

    epoch: int = 0
    members: tuple[Member, ...] = ()
    homes: Homes | None = None  # unless a new controller is still hearing from the replicas
    moves: int = 0
    traffic: Mapping[str, float] = field(default_factory=dict)  # the busiest digests' requests/s


class UnavailableError(RuntimeError):
    """No engine can answer now. The request itself may be fine."""


class OverloadedError(UnavailableError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the queue is full, at {limit} for each replica; try again shortly")


class Progress(NamedTuple):
    replica: str
    update: Update
