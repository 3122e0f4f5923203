"""An ingress's dispatch logic: it sends requests to replicas, and retries them after failures.

Each request ends exactly once. When a replica is lost, its requests resume on another replica from
the tokens already generated.

A request may itself be what kills replicas. It becomes a suspect if it was running during a crash,
or has lost two replicas. Suspects are isolated: a replica runs one at a time until that one
produces a token, and if the service has several replicas, one is kept free of suspects. If a
replica is lost before its suspect has produced a token, the suspect fails and the replica's other
requests are retried.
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

MAX_LOSSES = 5  # a request fails when it has lost this many replicas
# A request fails when this many replicas have refused it, for a full queue or an adapter that they
# cannot load.
MAX_REFUSALS = 3

Message = list[EngineCoreOutput] | ReplicaStatus | ReplicaFailure  # from a replica to an ingress


class Transport(Protocol):
    """The dispatcher's non-blocking I/O: sockets in `ClusterClient`, and fakes in simulation."""

    def connect(self, info: ReplicaInfo) -> None:
        """Start connecting to a replica. Its messages then go to `Dispatcher.receive`."""

    def disconnect(self, replica_id: str) -> None: ...

    def send(self, replica_id: str, message: Request | Abort) -> None: ...

    def deliver(self, request_id: str, news: ReplicaOutput | UnavailableError) -> None:
        """Pass an output, or the error that ends the request, to the request's caller."""


@dataclass(frozen=True)
class DispatchLimits:
    queue: int  # the most requests that may wait on each replica
    wait_s: float  # seconds that a request may wait for a replica to take it
    replicas: int  # the service's configured minimum number of replicas


@dataclass(eq=False)
class InflightRequest:
    """A request that has not ended. It is on a replica, or parked until one can take it."""

    request: Request
    output: list[int] = field(default_factory=list)  # tokens so far, to resume from
    replica: ReplicaState | None = None  # `None` while it is parked
    # The id under which the request was last sent. Each attempt has a new one, so that late outputs
    # of an earlier attempt are ignored.
    attempt: str = ""
    refused_by: set[str] = field(default_factory=set)  # replica ids
    losses: int = 0  # how many replicas were lost while running it
    suspect: bool = False  # whether it may have caused a loss; see the module's docstring
    spares: int = 0  # how many replicas must stay free of suspects when this one is sent
    waited_s: float = 0  # time spent parked since it was last sent
    cause: str = "no replica is ready"  # why it is parked, for the error message


class Dispatcher:
    """Tracks one ingress's replicas and requests. Not thread-safe.

    Call `tick` every `STATUS_S` seconds. Outputs and errors go to `Transport.deliver`.
    """

    def __init__(
        self, transport: Transport, router: Router, limits: DispatchLimits, signature: str = ""
    ) -> None:
        """`signature` is a `ServiceConfig.signature`. Replicas with another one are ignored."""
        self._signature = signature
        self.replicas: dict[str, ReplicaState] = {}
        self.inflight_requests: dict[str, InflightRequest] = {}
        self.routes: Routes = {}
        self.epoch = self.failovers = 0
        self._transport, self._router, self._limits = transport, router, limits
        self._attempts: dict[str, InflightRequest] = {}  # by attempt id
        # Requests that wait for a replica, oldest first. The dict serves as an ordered set.
        self._parked: dict[InflightRequest, None] = {}
        # The suspect on each replica, until it produces a token.
        self._suspect_on: dict[ReplicaState, InflightRequest] = {}
        self._serials = count(1)

    @property
    def ready(self) -> list[ReplicaState]:
        return [replica for replica in self.replicas.values() if replica.is_in("ready")]

    @property
    def serving(self) -> list[ReplicaState]:
        """The replicas that take new requests: the ready ones, or else those that are leaving."""
        return self.ready or [r for r in self.replicas.values() if r.is_in("leaving")]

    def submit(self, request: Request) -> None:
        """Send a request to a replica, or park it until one can take it.

        If too many are parked, it ends with `OverloadedError`, unless it is marked `accepted`.
        """
        inflight = self.inflight_requests[request.id] = InflightRequest(request)
        if not self._send(inflight):
            self._parked[inflight] = None
            room = self._limits.queue * self._limits.replicas
            if len(self._parked) > room and not request.accepted:
                self._end(inflight, OverloadedError.of_queue(self._limits.queue))

    def cancel(self, request_id: str) -> None:
        """Abort a request, with nothing more delivered. An unknown or ended id is ignored."""
        if inflight := self.inflight_requests.get(request_id):
            if inflight.replica:
                self._transport.send(inflight.replica.info.id, Abort(inflight.attempt))
            self._end(inflight)

    def apply_routing_table(self, routing_table: RoutingTable) -> None:
        """Apply the controller's routing table, unless it is stale, and connect to new replicas."""
        if routing_table.epoch <= self.epoch:
            return
        self.epoch = routing_table.epoch
        self.routes = self.routes if routing_table.routes is None else routing_table.routes
        for info in routing_table.replicas:
            if info.id not in self.replicas and info.signature == self._signature:
                self.replicas[info.id] = ReplicaState(info)
                self._transport.connect(info)

    def receive(self, replica_id: str, message: Message) -> None:
        """Handle a message from a connected replica. Report a broken link as a `ReplicaFailure`."""
        replica = self.replicas[replica_id]
        replica.silent_ticks = 0
        if isinstance(message, ReplicaFailure):
            self._handle_loss(replica, message)
        elif isinstance(message, ReplicaStatus):
            is_first = replica.status is None
            replica.status, replica.resident = message, set(message.stats.resident)
            if is_first:
                self._unpark()
        else:
            for output in message:
                if inflight := self._attempts.get(output.id):
                    self._handle_output(inflight, replica, output)

    def tick(self) -> None:
        """Drop silent replicas, retry parked requests, and fail those that have waited too long.

        Silence is counted in ticks and not by the clock, so that a pause of this process does not
        make the replicas look dead.
        """
        for replica in list(self.replicas.values()):
            replica.silent_ticks += 1
            if replica.silent_ticks * STATUS_S > SILENCE_S:
                self._handle_loss(
                    replica, ReplicaFailure(f"a replica was silent for {SILENCE_S} s")
                )
        self._unpark()
        for inflight in list(self._parked):
            # A suspect's timeout is paused while it waits for another suspect's result.
            if not (inflight.suspect and self._suspect_on):
                inflight.waited_s += STATUS_S
            if inflight.waited_s > self._limits.wait_s:
                waited = f"{inflight.cause}, and none could take it in {self._limits.wait_s:g} s"
                self._end(inflight, UnavailableError(waited))

    def _send(self, inflight: InflightRequest) -> bool:
        """Send a new attempt to the router's choice. Returns false if no replica is eligible."""
        if not (replicas := self._candidates(inflight)):
            return False
        request, serial = inflight.request, next(self._serials)
        inflight.replica = replica = self._router.choose(request, replicas, self.routes)
        inflight.attempt, inflight.waited_s, replica.chosen = f"{request.id}/{serial}", 0, serial
        self._attempts[inflight.attempt] = inflight
        replica.own.add(request.adapter)
        replica.tenants[request.tenant] += 1
        if inflight.suspect:
            self._suspect_on[replica] = inflight
        sent = replace(request, id=inflight.attempt, output=tuple(inflight.output))
        if inflight.losses:
            sent = replace(sent, accepted=True, failed_over=True)
        self._transport.send(replica.info.id, sent)
        return True

    def _candidates(self, inflight: InflightRequest) -> list[ReplicaState]:
        """The replicas that may take this request now."""
        replicas = [r for r in self.serving if r.info.id not in inflight.refused_by]
        if inflight.suspect:
            free = [r for r in replicas if r.is_in("ready") and r not in self._suspect_on]
            return free if len(free) > inflight.spares else []
        if inflight.refused_by:
            limit = self._limits.queue
            return [r for r in replicas if r.status and r.status.stats.waiting < limit]
        # During shutdown no replica is ready, but responses that have begun must still finish.
        if inflight.request.accepted and not replicas:
            return [replica for replica in self.replicas.values() if replica.status]
        # A "leaving" replica still serves the adapters that are routed to it.
        routed = map(self.replicas.get, self.routes.get(inflight.request.digest or "", ()))
        return replicas + [r for r in routed if r and r.is_in("leaving") and r not in replicas]

    def _handle_output(
        self, inflight: InflightRequest, replica: ReplicaState, output: EngineCoreOutput
    ) -> None:
        """Deliver an output, or try another replica if this one has refused the request."""
        if output.progress:
            self._transport.deliver(inflight.request.id, ReplicaOutput(replica.info.id, output))
            return
        if output.finish == "full" or output.unloadable:
            self._detach(inflight)
            inflight.refused_by.add(replica.info.id)
            if len(inflight.refused_by) < MAX_REFUSALS and self._send(inflight):
                return
            if output.finish == "full":
                self._end(inflight, OverloadedError.of_queue(self._limits.queue))
                return
        inflight.output.append(output.token)
        if not output.error and (digest := inflight.request.digest):
            replica.resident.add(digest)  # known now, before the replica's next status reports it
        self._transport.deliver(inflight.request.id, ReplicaOutput(replica.info.id, output))
        was_isolated = self._end_isolation(inflight)
        if output.finish:
            self._end(inflight)
        if was_isolated:
            self._unpark()

    def _handle_loss(self, replica: ReplicaState, failure: ReplicaFailure) -> None:
        """Forget a lost replica, and retry or fail each request that it was running."""
        del self.replicas[replica.info.id]
        self._transport.disconnect(replica.info.id)
        culprit = self._suspect_on.get(replica)
        for inflight in [
            inflight for inflight in self.inflight_requests.values() if inflight.replica is replica
        ]:
            self._detach(inflight)
            inflight.losses += 1
            inflight.refused_by.clear()
            inflight.cause = f"its replica was lost ({failure.cause})"
            inflight.spares = 1 if self.ready or self._limits.replicas > 1 else inflight.spares
            inflight.suspect |= failure.crashed or inflight.losses > 1
            if inflight is culprit or inflight.losses == MAX_LOSSES:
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

    def _end_isolation(self, inflight: InflightRequest) -> bool:
        """Let the request's replica take another suspect. Returns whether this was its suspect."""
        if inflight.replica is None or self._suspect_on.get(inflight.replica) is not inflight:
            return False
        del self._suspect_on[inflight.replica]
        return True

    def _detach(self, inflight: InflightRequest) -> None:
        """Take a request off its replica, so that later outputs of that attempt are ignored."""
        self._end_isolation(inflight)
        if inflight.replica:
            inflight.replica.own.remove(inflight.request.adapter)
            inflight.replica.tenants[inflight.request.tenant] -= 1
            del self._attempts[inflight.attempt]
            inflight.replica = None

    def _end(self, inflight: InflightRequest, error: UnavailableError | None = None) -> None:
        self._detach(inflight)
        self._parked.pop(inflight, None)
        del self.inflight_requests[inflight.request.id]
        if error:
            self._transport.deliver(inflight.request.id, error)
