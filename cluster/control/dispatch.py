"""An ingress's part: it sees each request to its one end, whatever becomes of the replicas.

A request that was in a crash, or has been through two losses, may be their cause. Such a suspect
is tried with no other suspect beside it, and only while some replica has none. If its replica is
lost before it has made a token, it is given up, and the others were only bystanders.
"""

from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

from cluster.control.messages import (
    SILENCE_S,
    STATUS_S,
    OverloadedError,
    ReplicaFailure,
    ReplicaInfo,
    ReplicaOutput,
    ReplicaStatus,
    Routes,
    RoutingTable,
    UnavailableError,
)
from cluster.control.routing import ReplicaState, Router
from worker.messages import Abort, EngineCoreOutput, Request

MOST_LOSSES = 5
MOST_REFUSALS = 3  # by replicas that are full, or cannot load the adapter

Message = list[EngineCoreOutput] | ReplicaStatus | ReplicaFailure


class Transport(Protocol):
    """What a dispatcher asks of the world."""

    def connect(self, info: ReplicaInfo) -> None: ...

    def disconnect(self, replica_id: str) -> None: ...

    def send(self, replica_id: str, message: Request | Abort) -> None: ...

    def deliver(self, request_id: str, news: ReplicaOutput | UnavailableError) -> None: ...


@dataclass(frozen=True)
class DispatchLimits:
    queue: int  # of each replica
    wait_s: float  # for a replica to go to
    replicas: int  # the fewest that the service is meant to have


@dataclass(eq=False)
class InflightRequest:
    request: Request
    output: list[int] = field(default_factory=list)
    replica: ReplicaState | None = None
    attempt: str = ""  # its id on the wire, so that a late word from an earlier one is ignored
    refused_by: set[str] = field(default_factory=set)
    losses: int = 0
    suspect: bool = False
    spares: int = 0  # replicas that a suspect must leave alone
    waited_s: float = 0
    cause: str = "no replica is ready"


class Dispatcher:
    def __init__(
        self, transport: Transport, router: Router, limits: DispatchLimits, signature: str = ""
    ) -> None:
        """Only replicas with this `signature` get requests."""
        self._signature = signature
        self.replicas: dict[str, ReplicaState] = {}
        self.inflight_requests: dict[str, InflightRequest] = {}
        self.routes: Routes = {}
        self.epoch = self.failovers = 0
        self._transport, self._router, self._limits = transport, router, limits
        self._attempts: dict[str, InflightRequest] = {}
        self._parked: dict[InflightRequest, None] = {}  # in order
        self._on_trial: dict[ReplicaState, InflightRequest] = {}
        self._serials = count(1)

    @property
    def ready(self) -> list[ReplicaState]:
        return [p for p in self.replicas.values() if p.status and p.status.state == "ready"]

    def submit(self, request: Request) -> None:
        inflight = self.inflight_requests[request.id] = InflightRequest(request)
        if not self._send(inflight):
            self._parked[inflight] = None
            room = self._limits.queue * self._limits.replicas
            if len(self._parked) > room and not request.accepted:
                self._end(inflight, OverloadedError(self._limits.queue))

    def cancel(self, request_id: str) -> None:
        if inflight := self.inflight_requests.get(request_id):
            if inflight.replica:
                self._transport.send(inflight.replica.info.id, Abort(inflight.attempt))
            self._end(inflight)

    def follow(self, routing_table: RoutingTable) -> None:
        if routing_table.epoch <= self.epoch:
            return
        self.epoch, self.routes = (
            routing_table.epoch,
            self.routes if routing_table.routes is None else routing_table.routes,
        )
        for info in routing_table.replicas:
            if info.id not in self.replicas and info.signature == self._signature:
                self.replicas[info.id] = ReplicaState(info)
                self._transport.connect(info)

    def receive(self, replica_id: str, message: Message) -> None:
        replica = self.replicas[replica_id]
        replica.silence = 0
        if isinstance(message, ReplicaFailure):
            self._lose(replica, message)
        elif isinstance(message, ReplicaStatus):
            is_first = replica.status is None
            replica.status, replica.resident = message, set(message.stats.resident)
            if is_first:
                self._unpark()
        else:
            for output in message:
                if inflight := self._attempts.get(output.id):
                    self._advance(inflight, replica, output)

    def tick(self) -> None:
        """Silence is counted in ticks, so a pause of this process is not blamed on a replica."""
        for replica in list(self.replicas.values()):
            replica.silence += 1
            if replica.silence * STATUS_S > SILENCE_S:
                self._lose(replica, ReplicaFailure(f"a replica was silent for {SILENCE_S} s"))
        self._unpark()
        for inflight in list(self._parked):
            if not (inflight.suspect and self._on_trial):  # or else its turn is coming
                inflight.waited_s += STATUS_S
            if inflight.waited_s > self._limits.wait_s:
                waited = f"{inflight.cause}, and none could take it in {self._limits.wait_s:g} s"
                self._end(inflight, UnavailableError(waited))

    def _send(self, inflight: InflightRequest) -> bool:
        if not (replicas := self._candidates(inflight)):
            return False
        request, serial = inflight.request, next(self._serials)
        inflight.replica = replica = self._router.choose(request, replicas, self.routes)
        inflight.attempt, inflight.waited_s, replica.chosen = f"{request.id}/{serial}", 0, serial
        self._attempts[inflight.attempt] = inflight
        replica.own.add(request.adapter)
        if inflight.suspect:
            self._on_trial[replica] = inflight
        sent = replace(request, id=inflight.attempt, output=tuple(inflight.output))
        if inflight.losses:
            sent = replace(sent, accepted=True, failed_over=True)
        self._transport.send(replica.info.id, sent)
        return True

    def _candidates(self, inflight: InflightRequest) -> list[ReplicaState]:
        replicas = [replica for replica in self.ready if replica.info.id not in inflight.refused_by]
        if inflight.suspect:
            free = [replica for replica in replicas if replica not in self._on_trial]
            return free if len(free) > inflight.spares else []
        if inflight.refused_by:
            return [
                replica
                for replica in replicas
                if replica.status and replica.status.stats.waiting < self._limits.queue
            ]
        if inflight.request.accepted and not replicas:  # a service that stops finishes its answers
            return [replica for replica in self.replicas.values() if replica.status]
        routes = (
            self.replicas.get(name) for name in self.routes.get(inflight.request.digest or "", ())
        )
        return replicas + [p for p in routes if p and p.status and p.status.state == "leaving"]

    def _advance(
        self, inflight: InflightRequest, replica: ReplicaState, output: EngineCoreOutput
    ) -> None:
        if output.finish == "full" or output.unloadable:
            self._ground(inflight)
            inflight.refused_by.add(replica.info.id)
            if len(inflight.refused_by) < MOST_REFUSALS and self._send(inflight):
                return
            if output.finish == "full":
                self._end(inflight, OverloadedError(self._limits.queue))
                return
        inflight.output.append(output.token)
        if not output.error and (digest := inflight.request.digest):
            replica.resident.add(digest)  # sooner than its status would say so
        self._transport.deliver(inflight.request.id, ReplicaOutput(replica.info.id, output))
        was_on_trial = self._leave_trial(inflight)
        if output.finish:
            self._end(inflight)
        if was_on_trial:
            self._unpark()

    def _lose(self, replica: ReplicaState, failure: ReplicaFailure) -> None:
        del self.replicas[replica.info.id]
        self._transport.disconnect(replica.info.id)
        culprit = self._on_trial.get(replica)
        for inflight in [
            inflight for inflight in self.inflight_requests.values() if inflight.replica is replica
        ]:
            self._ground(inflight)
            inflight.losses += 1
            inflight.refused_by.clear()
            inflight.cause = f"its replica was lost ({failure.cause})"
            inflight.spares = 1 if self.ready or self._limits.replicas > 1 else inflight.spares
            inflight.suspect |= failure.crashed or inflight.losses > 1
            if inflight is culprit or inflight.losses == MOST_LOSSES:
                given_up = f"{inflight.cause} after {inflight.losses - 1} others, so it is given up"
                self._end(inflight, UnavailableError(given_up))
            else:
                self.failovers += 1
                self._parked[inflight] = None
        self._unpark()

    def _unpark(self) -> None:
        for inflight in list(self._parked):
            if self._send(inflight):
                del self._parked[inflight]

    def _leave_trial(self, inflight: InflightRequest) -> bool:
        if inflight.replica is None or self._on_trial.get(inflight.replica) is not inflight:
            return False
        del self._on_trial[inflight.replica]
        return True

    def _ground(self, inflight: InflightRequest) -> None:
        self._leave_trial(inflight)
        if inflight.replica:
            inflight.replica.own.remove(inflight.request.adapter)
            del self._attempts[inflight.attempt]
            inflight.replica = None

    def _end(self, inflight: InflightRequest, error: UnavailableError | None = None) -> None:
        self._ground(inflight)
        self._parked.pop(inflight, None)
        del self.inflight_requests[inflight.request.id]
        if error:
            self._transport.deliver(inflight.request.id, error)
