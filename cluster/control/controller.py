"""The controller: from heartbeats to a plan, and from the plan to orders and routes.

Its word is a hint. Any replica can load any adapter, so without it serving only stops adapting.
"""

from collections import defaultdict
from collections.abc import Iterable

from cluster.control.demand import DemandTracker
from cluster.control.messages import ROUND_S, SILENCE_S, Heartbeat, HeartbeatReply, RoutingTable
from cluster.control.placement import Placement, ReplicaBudget
from worker.messages import Adapter, AdapterAssignment

LISTENING_ROUNDS = 3  # for which a new controller leaves the last one's plan in force
REPORTED_ADAPTERS = 20
PLANNED_SHARE = 0.8  # of the room for adapters. The rest is for those that come and go


class PlacementController:
    """Each answer has a higher epoch than its asker has seen, from this controller or another."""

    def __init__(self) -> None:
        self.placement = Placement()
        self._demand = DemandTracker()
        self._beats: dict[str, Heartbeat] = {}
        self._heard: dict[str, int] = {}  # in which round
        self._pinned: list[Adapter] = []
        self._routes: dict[str, tuple[str, ...]] = {}
        self._assignments: dict[str, AdapterAssignment] = {}
        self._traffic: dict[str, float] = {}
        self._round = self._epoch = 0

    @property
    def in_use(self) -> set[str]:
        used = [adapter for beat in self._beats.values() for adapter in beat.usage if adapter]
        used += [part for adapter in used for part, _ in adapter.parts]
        return {adapter.digest for adapter in used}

    def heartbeat(self, beat: Heartbeat) -> HeartbeatReply:
        name = beat.info.id
        if (last := self._beats.get(name)) is None:
            self._adopt(name, beat.assignment)
        if last is None or beat.epoch >= last.epoch:
            self._beats[name], self._heard[name] = beat, self._round
            self._demand.add(beat.usage)
        return HeartbeatReply(self._after(beat.epoch), self._assignments[name])

    def routing_table(self, epoch: int, pinned: Iterable[Adapter]) -> RoutingTable:
        """Ingresses tell of pinned adapters, since only they can work out an adapter's size."""
        self._pinned = list(pinned)
        replicas = tuple(beat.info for beat in self._beats.values())
        routes = self._routes if self._round > LISTENING_ROUNDS else None
        return RoutingTable(
            self._after(epoch), replicas, routes, self.placement.moves, self._traffic
        )

    def tick(self) -> None:
        self._round += 1
        for name, heard in list(self._heard.items()):
            if (self._round - heard) * ROUND_S > SILENCE_S:
                del self._beats[name], self._heard[name], self._assignments[name]
        if self._round > LISTENING_ROUNDS:
            self._plan()
        self._traffic = self._demand.busiest(REPORTED_ADAPTERS)
        self._demand.tick()

    def _adopt(self, name: str, assignment: AdapterAssignment) -> None:
        self._assignments[name] = assignment
        for adapter in assignment.adapters:
            self._demand.assume(adapter)
            copies = self.placement.copies.setdefault(adapter.digest, [])
            if name not in copies:
                copies.append(name)
                self._routes[adapter.digest] = (*self._routes.get(adapter.digest, ()), name)

    def _plan(self) -> None:
        for adapter in self._pinned:
            self._demand.assume(adapter)
        demands, pinned = self._demand.demands(), frozenset(own.digest for own in self._pinned)
        budgets = {
            name: _budget(beat) for name, beat in self._beats.items() if beat.state == "ready"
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
            for name in self._beats
        }

    def _routes_for(self, digest: str, planned: list[str]) -> tuple[str, ...]:
        """Traffic reaches a copy once it is warm, and leaves the old ones once all are."""
        old = self._routes.get(digest, ())
        warm = [n for n in planned if n in old or digest in self._beats[n].stats.resident]
        if len(warm) == len(planned):
            return tuple(warm)
        staying = [name for name in old if name in self._beats]
        return tuple(dict.fromkeys(staying + warm))

    def _after(self, epoch: int) -> int:
        self._epoch = max(self._epoch, epoch) + 1
        return self._epoch


def _budget(beat: Heartbeat) -> ReplicaBudget:
    room, stats = int(beat.info.capacity.adapter_pages * PLANNED_SHARE), beat.stats
    return ReplicaBudget(beat.info.id, room, stats.resident, stats.running + stats.waiting)
