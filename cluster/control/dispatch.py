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
    Failure,
    Homes,
    Member,
    OverloadedError,
    Progress,
    Status,
    UnavailableError,
    View,
)
from cluster.control.routing import Peer, Router
from worker.messages import Abort, Request, Update

MOST_LOSSES = 5
MOST_REFUSALS = 3  # by replicas that are full, or cannot load the adapter

Message = list[Update] | Status | Failure


class Wires(Protocol):
    """What a dispatcher asks of the world."""

    def connect(self, member: Member) -> None: ...

    def disconnect(self, replica: str) -> None: ...

    def send(self, replica: str, message: Request | Abort) -> None: ...

    def deliver(self, request_id: str, news: Progress | UnavailableError) -> None: ...


@dataclass(frozen=True)
class Limits:
    queue: int  # of each replica
    wait_s: float  # for a replica to go to
    replicas: int  # the fewest that the service is meant to have


@dataclass(eq=False)
class Flight:
    request: Request
    output: list[int] = field(default_factory=list)
    peer: Peer | None = None
    attempt: str = ""  # its id on the wire, so that a late word from an earlier one is ignored
    refused_by: set[str] = field(default_factory=set)
    losses: int = 0
    suspect: bool = False
    spares: int = 0  # replicas that a suspect must leave alone
    waited_s: float = 0
    cause: str = "no replica is ready"


class Dispatcher:
    def __init__(self, wires: Wires, router: Router, limits: Limits, signature: str = "") -> None:
        """Only replicas with this `signature` get requests."""
        self._signature = signature
        self.peers: dict[str, Peer] = {}
        self.flights: dict[str, Flight] = {}
        self.homes: Homes = {}
        self.epoch = self.failovers = 0
        self._wires, self._router, self._limits = wires, router, limits
        self._attempts: dict[str, Flight] = {}
        self._parked: dict[Flight, None] = {}  # in order
        self._on_trial: dict[Peer, Flight] = {}
        self._serials = count(1)

    @property
    def ready(self) -> list[Peer]:
        return [p for p in self.peers.values() if p.status and p.status.state == "ready"]

    def submit(self, request: Request) -> None:
        flight = self.flights[request.id] = Flight(request)
        if not self._send(flight):
            self._parked[flight] = None
            room = self._limits.queue * self._limits.replicas
            if len(self._parked) > room and not request.accepted:
                self._end(flight, OverloadedError(self._limits.queue))

    def cancel(self, request_id: str) -> None:
        if flight := self.flights.get(request_id):
            if flight.peer:
                self._wires.send(flight.peer.member.id, Abort(flight.attempt))
            self._end(flight)

    def follow(self, view: View) -> None:
        if view.epoch <= self.epoch:
            return
        self.epoch, self.homes = view.epoch, self.homes if view.homes is None else view.homes
        for member in view.members:
            if member.id not in self.peers and member.signature == self._signature:
                self.peers[member.id] = Peer(member)
                self._wires.connect(member)

    def receive(self, replica: str, message: Message) -> None:
        peer = self.peers[replica]
        peer.silence = 0
        if isinstance(message, Failure):
            self._lose(peer, message)
        elif isinstance(message, Status):
            is_first = peer.status is None
            peer.status, peer.resident = message, set(message.stats.resident)
            if is_first:
                self._unpark()
        else:
            for update in message:
                if flight := self._attempts.get(update.id):
                    self._advance(flight, peer, update)

    def tick(self) -> None:
        """Silence is counted in ticks, so a pause of this process is not blamed on a replica."""
        for peer in list(self.peers.values()):
            peer.silence += 1
            if peer.silence * STATUS_S > SILENCE_S:
                self._lose(peer, Failure(f"a replica was silent for {SILENCE_S} s"))
        self._unpark()
        for flight in list(self._parked):
            if not (flight.suspect and self._on_trial):  # or else its turn is coming
                flight.waited_s += STATUS_S
            if flight.waited_s > self._limits.wait_s:
                waited = f"{flight.cause}, and none could take it in {self._limits.wait_s:g} s"
                self._end(flight, UnavailableError(waited))

    def _send(self, flight: Flight) -> bool:
        if not (peers := self._candidates(flight)):
            return False
        request, serial = flight.request, next(self._serials)
        flight.peer = peer = self._router.choose(request, peers, self.homes)
        flight.attempt, flight.waited_s, peer.chosen = f"{request.id}/{serial}", 0, serial
        self._attempts[flight.attempt] = flight
        peer.own.add(request.adapter)
        if flight.suspect:
            self._on_trial[peer] = flight
        sent = replace(request, id=flight.attempt, output=tuple(flight.output))
        if flight.losses:
            sent = replace(sent, accepted=True, failed_over=True)
        self._wires.send(peer.member.id, sent)
        return True

    def _candidates(self, flight: Flight) -> list[Peer]:
        peers = [peer for peer in self.ready if peer.member.id not in flight.refused_by]
        if flight.suspect:
            free = [peer for peer in peers if peer not in self._on_trial]
            return free if len(free) > flight.spares else []
        if flight.refused_by:
            return [
                peer
                for peer in peers
                if peer.status and peer.status.stats.waiting < self._limits.queue
            ]
        if flight.request.accepted and not peers:  # a service that stops finishes its answers
            return [peer for peer in self.peers.values() if peer.status]
        homes = (self.peers.get(name) for name in self.homes.get(flight.request.digest or "", ()))
        return peers + [p for p in homes if p and p.status and p.status.state == "leaving"]

    def _advance(self, flight: Flight, peer: Peer, update: Update) -> None:
        if update.finish == "full" or update.unloadable:
            self._ground(flight)
            flight.refused_by.add(peer.member.id)
            if len(flight.refused_by) < MOST_REFUSALS and self._send(flight):
                return
            if update.finish == "full":
                self._end(flight, OverloadedError(self._limits.queue))
                return
        flight.output.append(update.token)
        if not update.error and (digest := flight.request.digest):
            peer.resident.add(digest)  # sooner than its status would say so
        self._wires.deliver(flight.request.id, Progress(peer.member.id, update))
        was_on_trial = self._leave_trial(flight)
        if update.finish:
            self._end(flight)
        if was_on_trial:
            self._unpark()

    def _lose(self, peer: Peer, failure: Failure) -> None:
        del self.peers[peer.member.id]
        self._wires.disconnect(peer.member.id)
        culprit = self._on_trial.get(peer)
        for flight in [flight for flight in self.flights.values() if flight.peer is peer]:
            self._ground(flight)
            flight.losses += 1
            flight.refused_by.clear()
            flight.cause = f"its replica was lost ({failure.cause})"
            flight.spares = 1 if self.ready or self._limits.replicas > 1 else flight.spares
            flight.suspect |= failure.crashed or flight.losses > 1
            if flight is culprit or flight.losses == MOST_LOSSES:
                given_up = f"{flight.cause} after {flight.losses - 1} others, so it is given up"
                self._end(flight, UnavailableError(given_up))
            else:
                self.failovers += 1
                self._parked[flight] = None
        self._unpark()

    def _unpark(self) -> None:
        for flight in list(self._parked):
            if self._send(flight):
                del self._parked[flight]

    def _leave_trial(self, flight: Flight) -> bool:
        if flight.peer is None or self._on_trial.get(flight.peer) is not flight:
            return False
        del self._on_trial[flight.peer]
        return True

    def _ground(self, flight: Flight) -> None:
        self._leave_trial(flight)
        if flight.peer:
            flight.peer.own.remove(flight.request.adapter)
            del self._attempts[flight.attempt]
            flight.peer = None

    def _end(self, flight: Flight, error: UnavailableError | None = None) -> None:
        self._ground(flight)
        self._parked.pop(flight, None)
        del self.flights[flight.request.id]
        if error:
            self._wires.deliver(flight.request.id, error)
