"""The controller's logic: it turns heartbeats into adapter assignments and a routing table.

Both are only hints. Any replica can load any adapter, so serving continues while the controller is
down; placement just stops adapting to demand.
"""

from collections import defaultdict
from collections.abc import Iterable

from cluster.control.demand import DemandTracker
from cluster.control.messages import (
    ROUND_S,
    SILENCE_S,
    Asked,
    Heartbeat,
    HeartbeatReply,
    RoutingTable,
)
from cluster.control.placement import Placement, ReplicaBudget
from cluster.control.traffic import TrafficMeter
from worker.messages import Adapter, AdapterAssignment

# A new controller only collects heartbeats for this many rounds, and leaves the previous
# controller's plan in force.
LISTENING_ROUNDS = 3
# The fraction of a replica's adapter pages that the plan may fill. The rest is for adapters that
# are loaded on demand.
PLANNED_SHARE = 0.8


class PlacementController:
    """Decides which replicas keep which adapters. Call `tick` every `ROUND_S` seconds.

    It persists nothing, and rebuilds the plan from heartbeats after a restart. Each reply has a
    higher epoch than the caller has seen from any controller, so callers can ignore late replies.
    """

    def __init__(self) -> None:
        self.placement = Placement()
        self._demand = DemandTracker()
        self._heartbeats: dict[str, Heartbeat] = {}  # the latest, by replica id
        self._last_heard: dict[str, int] = {}  # the round of each replica's latest heartbeat
        self._pinned: list[Adapter] = []
        self._routes: dict[str, tuple[str, ...]] = {}  # replica ids by adapter digest
        self._assignments: dict[str, AdapterAssignment] = {}  # by replica id
        self._meter, self._traffic = TrafficMeter(), dict[Asked, float]()
        self._round = self._epoch = 0

    @property
    def in_use(self) -> set[str]:
        """Digests of the adapters, and mixtures' parts, with open or just finished requests."""
        used = [adapter for beat in self._heartbeats.values() for adapter in beat.usage if adapter]
        used += [part for adapter in used for part, _ in adapter.parts]
        return {adapter.files_digest for adapter in used}

    def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        """Record a replica's heartbeat, and reply with the adapters that it should keep loaded."""
        replica_id = beat.info.id
        if (last := self._heartbeats.get(replica_id)) is None:
            self._adopt_assignment(replica_id, beat.assignment)
        if last is None or beat.epoch >= last.epoch:
            self._heartbeats[replica_id], self._last_heard[replica_id] = beat, self._round
            self._demand.add(beat.usage)
            self._meter.add(beat.asked)
        relieved = beat.state != "ready" and any(
            other.state == "ready" and name != replica_id
            for name, other in self._heartbeats.items()
        )
        return HeartbeatReply(self._next_epoch(beat.epoch), self._assignments[replica_id], relieved)

    def routing_table(self, epoch: int, pinned: Iterable[Adapter] | None) -> RoutingTable:
        """Answer an ingress's poll. `epoch` is the highest that the ingress has seen.

        The ingress supplies the pinned adapters, because only an ingress reads their stored files
        and can compute their size in pages. A new ingress sends `None` until it has read them.
        """
        if pinned is not None:
            self._pinned = list(pinned)
        replicas = tuple(beat.info for beat in self._heartbeats.values())
        routes = self._routes if self._round > LISTENING_ROUNDS else None
        return RoutingTable(
            self._next_epoch(epoch), replicas, routes, self.placement.moves, self._traffic
        )

    def tick(self) -> None:
        """Run one round: forget silent replicas, plan again, and decay the demand statistics."""
        self._round += 1
        for replica_id, heard in list(self._last_heard.items()):
            if (self._round - heard) * ROUND_S > SILENCE_S:
                del (
                    self._heartbeats[replica_id],
                    self._last_heard[replica_id],
                    self._assignments[replica_id],
                )
        if self._round > LISTENING_ROUNDS:
            self._plan()
        self._traffic = self._meter.busiest()
        self._meter.tick()
        self._demand.tick()

    def _adopt_assignment(self, replica_id: str, assignment: AdapterAssignment) -> None:
        """Add to the plan what a newly seen replica was assigned by an earlier controller."""
        self._assignments[replica_id] = assignment
        for adapter in assignment.adapters:
            self._demand.track(adapter)
            copies = self.placement.copies.setdefault(adapter.digest, [])
            if replica_id not in copies:
                copies.append(replica_id)
                self._routes[adapter.digest] = (*self._routes.get(adapter.digest, ()), replica_id)

    def _plan(self) -> None:
        """Update the placement, and derive the routes and each replica's assignment from it."""
        for adapter in self._pinned:
            self._demand.track(adapter)
        demands = self._demand.demands()
        pinned = frozenset(adapter.digest for adapter in self._pinned)
        budgets = {
            name: _budget(beat) for name, beat in self._heartbeats.items() if beat.state == "ready"
        }
        self.placement.plan(demands, budgets, pinned)
        assignments, routes = defaultdict(list), {}
        for digest, planned in self.placement.copies.items() if budgets else ():
            if targets := self._routes_for(digest, planned):
                routes[digest] = targets
            for name in dict.fromkeys([*planned, *targets]):
                assignments[name].append(demands[digest].adapter)
        self._routes = routes
        self._assignments = {
            name: AdapterAssignment(
                tuple(assignments[name]), pinned.intersection(a.digest for a in assignments[name])
            )
            for name in self._heartbeats
        }

    def _routes_for(self, digest: str, planned: list[str]) -> tuple[str, ...]:
        """The replicas that should get an adapter's requests while it moves to `planned`.

        A planned replica is added once it has loaded the adapter. The previous replicas are dropped
        once all the planned ones have loaded it.
        """
        old = self._routes.get(digest, ())
        warm = [n for n in planned if n in old or digest in self._heartbeats[n].stats.resident]
        if len(warm) == len(planned):
            return tuple(warm)
        staying = [name for name in old if name in self._heartbeats]
        return tuple(dict.fromkeys(staying + warm))

    def _next_epoch(self, epoch: int) -> int:
        self._epoch = max(self._epoch, epoch) + 1
        return self._epoch


def _budget(beat: Heartbeat) -> ReplicaBudget:
    room, stats = int(beat.info.capacity.adapter_pages * PLANNED_SHARE), beat.stats
    return ReplicaBudget(beat.info.id, room, stats.resident, stats.running + stats.waiting)
