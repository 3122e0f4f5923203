"""Adapter placement: how many replicas keep a copy of each adapter, and which ones.

An engine step reads the weights of every distinct adapter in its batch. So an adapter gets the
fewest copies that can carry its load, and it is moved only if the replicas are clearly unbalanced.

Loads are measured in units of one replica's even share of the cluster's work.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from cluster.control.demand import AdapterDemand

COPY_LOAD = 0.5  # an adapter gets more copies when each would carry more load than this
SHRINK_LOAD = 0.35  # copies are removed once fewer copies would each carry at most this
# The difference between two replicas' loads, on top of statistical noise, that causes no move.
# Routing evens out that much.
TOLERATED_GAP = 0.3
SMALLEST_MOVE = 0.02  # moving less load than this is not worth loading an adapter
MOVES_PER_REPLICA = 4  # limits the rebalancing moves in one round
# The most adapters planned for one replica. That leaves slots for a whole batch of unplanned ones.
MAX_ADAPTERS = 256


@dataclass
class ReplicaBudget:
    """A ready replica's capacity, and what the current planning round has assigned to it."""

    id: str
    room: int  # the pages that planned adapters may take
    resident: Set[str]  # digests of the adapters that it has loaded
    open_sequences: int
    # `Placement.plan` fills in the remaining fields. The mean `load` of all replicas is at most 1.
    loads: dict[str, float] = field(default_factory=dict)  # of each assigned copy, by digest
    load: float = 0  # the sum of `loads`
    pages: int = 0  # the total size of the assigned adapters


class Placement:
    """The current plan. Each call of `plan` starts from it, so that few adapters move."""

    def __init__(self) -> None:
        self.copies: dict[str, list[str]] = {}  # replica ids by adapter digest
        self.moves = 0  # a running count of planned copies that were not already resident

    def plan(
        self,
        demands: Mapping[str, AdapterDemand],
        budgets: Mapping[str, ReplicaBudget],
        pinned: Set[str],
    ) -> None:
        """Update `copies` for one round. With no replica, the plan stays as it is.

        `demands` and `pinned` are by digest. `budgets` are by replica id, and are filled in here,
        so each call needs new ones.
        """
        if not budgets:
            return
        before, planning = self.copies, _Round(demands, budgets)
        counts = {
            digest: _copy_count(demand, len(before.get(digest, ())), len(budgets))
            for digest, demand in demands.items()
        }
        for digest in demands:
            kept = [budgets[name] for name in before.get(digest, ()) if name in budgets]
            planning.start(digest, counts[digest], kept[: counts[digest]])
        for digest in sorted(planning.lacking, key=lambda digest: -demands[digest].share):
            # A new, unpinned adapter with one copy is placed only where it is already resident.
            # Otherwise its next request loads it, on the least busy replica.
            planning.complete(digest, counts[digest] > 1 or digest in pinned or digest in before)
        planning.level()
        planning.trim(pinned)
        self.copies = {digest: names for digest, names in planning.copies.items() if names}
        self.moves += sum(
            name not in before.get(digest, ()) and digest not in budgets[name].resident
            for digest, names in self.copies.items()
            for name in names
        )


def _copy_count(demand: AdapterDemand, count: int, replicas: int) -> int:
    """How many copies an adapter gets, if it has `count` now."""
    needed = math.ceil(demand.share_lower_bound * replicas / COPY_LOAD)
    enough = math.ceil(demand.share * replicas / SHRINK_LOAD)
    return min(max(1, needed, min(count, enough)), replicas)


class _Round:
    """The working state of one `Placement.plan` call. Its public methods are the phases."""

    def __init__(
        self, demands: Mapping[str, AdapterDemand], budgets: Mapping[str, ReplicaBudget]
    ) -> None:
        self._demands, self._budgets = demands, list(budgets.values())
        self.copies: dict[str, list[str]] = {}
        self.lacking: dict[str, int] = {}  # copies still to be placed, by digest
        self._copy_loads: dict[str, float] = {}  # the load of one copy, by digest
        # The replicas where each digest is resident.
        self._holders: defaultdict[str, list[ReplicaBudget]] = defaultdict(list)
        for budget in self._budgets:
            for digest in budget.resident:
                self._holders[digest].append(budget)

    def start(self, digest: str, count: int, kept: list[ReplicaBudget]) -> None:
        """Divide an adapter's load among `count` copies, and keep its existing copies on `kept`."""
        self.copies[digest] = []
        self._copy_loads[digest] = self._demands[digest].share * len(self._budgets) / count
        for budget in kept:
            self._add(digest, budget)
        if len(kept) < count:
            self.lacking[digest] = count - len(kept)

    def complete(self, digest: str, may_load: bool) -> None:
        """Place an adapter's missing copies on the least loaded replicas.

        Replicas where it is resident are preferred. Unless `may_load`, only those are considered.
        """
        pages = self._demands[digest].adapter.pages

        def cost(budget: ReplicaBudget) -> tuple[float, bool, int, int]:
            load = budget.load + TOLERATED_GAP * (digest not in budget.resident)
            return (
                round(load, 1),
                budget.pages + pages > budget.room,
                budget.open_sequences,
                budget.pages,
            )

        for _ in range(self.lacking[digest]):
            budgets = self._budgets if may_load else self._holders.get(digest, [])
            if candidates := [budget for budget in budgets if digest not in budget.loads]:
                self._add(digest, min(candidates, key=cost))

    def level(self) -> None:
        """Move adapters from the most loaded replicas to the least loaded, if the gap is too wide.

        Once moves start, they continue until the gap is half of the tolerated one, so that noise
        does not trigger more moves in the next round.
        """
        size = len(self._budgets)
        noise = math.sqrt(size * sum(demand.variance for demand in self._demands.values()))
        tolerated = TOLERATED_GAP + (3 + math.log(size)) * noise
        donors, bound = list(self._budgets), tolerated
        for _ in range(MOVES_PER_REPLICA * size):
            donor, taker = max(donors, key=_load), min(self._budgets, key=_load)
            if donor.load - taker.load <= bound:
                return
            if digest := self._best_move(donor, taker):
                self._remove(digest, donor)
                self._add(digest, taker)
                bound = tolerated / 2
            else:
                donors.remove(donor)

    def trim(self, pinned: Set[str]) -> None:
        """On each replica that is over budget, drop the adapters with the fewest requests per page.

        Pinned adapters and a replica's last adapter are never dropped.
        """
        for budget in self._budgets:
            if budget.pages <= budget.room and len(budget.loads) <= MAX_ADAPTERS:
                continue
            requests_per_page = {
                d: self._demands[d].requests_per_page / len(self.copies[d]) for d in budget.loads
            }
            for digest in sorted(requests_per_page, key=requests_per_page.__getitem__):
                fits = budget.pages <= budget.room and len(budget.loads) <= MAX_ADAPTERS
                if not (fits or digest in pinned or len(budget.loads) == 1):
                    self._remove(digest, budget)

    def _best_move(self, donor: ReplicaBudget, taker: ReplicaBudget) -> str | None:
        """The digest of the donor's adapter that moves the most load per page loaded, if any."""
        # Moving much more than half of the gap would only reverse the imbalance.
        most = 0.6 * (donor.load - taker.load)
        gains = {
            digest: load / (1 if digest in taker.resident else self._demands[digest].adapter.pages)
            for digest, load in donor.loads.items()
            if SMALLEST_MOVE <= load <= most and digest not in taker.loads
        }
        return max(gains, key=gains.__getitem__, default=None)

    def _add(self, digest: str, budget: ReplicaBudget) -> None:
        self.copies[digest].append(budget.id)
        budget.loads[digest] = self._copy_loads[digest]
        budget.load += self._copy_loads[digest]
        budget.pages += self._demands[digest].adapter.pages

    def _remove(self, digest: str, budget: ReplicaBudget) -> None:
        self.copies[digest].remove(budget.id)
        budget.load -= budget.loads.pop(digest)
        budget.pages -= self._demands[digest].adapter.pages


def _load(budget: ReplicaBudget) -> float:
    return budget.load
