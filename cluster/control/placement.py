"""How many copies each adapter gets, and where.

A step reads every distinct adapter in its batch, so an adapter gets the fewest copies that can
carry its load, and stays where it is unless that leaves the replicas clearly uneven.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from cluster.control.demand import AdapterDemand

COPY_LOAD = 0.5  # the most of a replica's work that one adapter should be
REQUESTS_PER_COPY = 4  # of late; a trickle needs no copies, however large its share
SHRINK_LOAD, SHRINK_ROUNDS = 0.35, 30  # copies go once fewer would be this idle for this long
TOLERATED_GAP = 0.3  # between two replicas' loads, beyond chance. Routing evens out that much
SMALLEST_MOVE = 0.02  # of a replica's work; less is not worth a load
MOVES_PER_REPLICA = 4  # in one round
MOST_ADAPTERS = 256  # planned for one replica, which leaves slots for a whole batch of others


@dataclass
class ReplicaBudget:
    """A replica that may be planned for."""

    id: str
    room: int  # pages
    resident: Set[str]
    open_sequences: int
    # What one round has given it. Loads are in replicas, so their mean is at most 1.
    loads: dict[str, float] = field(default_factory=dict)
    load: float = 0
    pages: int = 0


class Placement:
    def __init__(self) -> None:
        self.copies: dict[str, list[str]] = {}  # replicas by digest
        self.moves = 0  # copies that had to be loaded
        self._calm: Counter[str] = Counter()

    def plan(
        self,
        demands: Mapping[str, AdapterDemand],
        budgets: Mapping[str, ReplicaBudget],
        pinned: Set[str],
    ) -> None:
        if not budgets:
            return
        before, turn = self.copies, _Round(demands, budgets)
        counts = {
            digest: self._count(digest, demand, budgets) for digest, demand in demands.items()
        }
        self._calm = Counter({d: calm for d, calm in self._calm.items() if d in demands})
        for digest in demands:
            kept = [budgets[name] for name in before.get(digest, ()) if name in budgets]
            turn.start(digest, counts[digest], kept[: counts[digest]])
        for digest in sorted(turn.lacking, key=lambda digest: -demands[digest].share):
            # Others wait for their next request, which will load them where there is least to do.
            turn.complete(digest, counts[digest] > 1 or digest in pinned or digest in before)
        turn.level()
        turn.trim(pinned)
        self.copies = {digest: names for digest, names in turn.copies.items() if names}
        self.moves += sum(
            name not in before.get(digest, ()) and digest not in budgets[name].resident
            for digest, names in self.copies.items()
            for name in names
        )

    def _count(
        self, digest: str, demand: AdapterDemand, budgets: Mapping[str, ReplicaBudget]
    ) -> int:
        """More copies at once, and fewer only after a while."""
        size, count = len(budgets), len(self.copies.get(digest, ()))
        justified = 1 + int(demand.requests / REQUESTS_PER_COPY)
        needed = min(math.ceil(demand.sure_share * size / COPY_LOAD), justified)
        enough = max(1, needed, math.ceil(demand.share * size / SHRINK_LOAD))
        if count <= enough:
            self._calm.pop(digest, None)
        elif (calm := self._calm[digest] + 1) < SHRINK_ROUNDS:
            self._calm[digest] = calm
        else:
            count = enough
        return min(max(1, count, needed), size)


class _Round:
    def __init__(
        self, demands: Mapping[str, AdapterDemand], budgets: Mapping[str, ReplicaBudget]
    ) -> None:
        self._demands, self._budgets = demands, list(budgets.values())
        self.copies: dict[str, list[str]] = {}
        self.lacking: dict[str, int] = {}
        self._copy_loads: dict[str, float] = {}
        self._holders: defaultdict[str, list[ReplicaBudget]] = defaultdict(list)
        for budget in self._budgets:
            for digest in budget.resident:
                self._holders[digest].append(budget)

    def start(self, digest: str, count: int, kept: list[ReplicaBudget]) -> None:
        self.copies[digest] = []
        self._copy_loads[digest] = self._demands[digest].share * len(self._budgets) / count
        for budget in kept:
            self._add(digest, budget)
        if len(kept) < count:
            self.lacking[digest] = count - len(kept)

    def complete(self, digest: str, may_load: bool) -> None:
        """Add the copies that it lacks: where it lies already, or else where there is room."""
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
        """Once the gap is too wide, close it to half of that, so that chance cannot reopen it."""
        size = len(self._budgets)
        chance = math.sqrt(size * sum(demand.variance for demand in self._demands.values()))
        tolerated = TOLERATED_GAP + (3 + math.log(size)) * chance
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
        """Leave each replica the adapters that are most worth their pages."""
        for budget in self._budgets:
            if budget.pages <= budget.room and len(budget.loads) <= MOST_ADAPTERS:
                continue
            worth = {d: self._demands[d].worth / len(self.copies[d]) for d in budget.loads}
            for digest in sorted(worth, key=worth.__getitem__):
                fits = budget.pages <= budget.room and len(budget.loads) <= MOST_ADAPTERS
                if not (fits or digest in pinned or len(budget.loads) == 1):
                    self._remove(digest, budget)

    def _best_move(self, donor: ReplicaBudget, taker: ReplicaBudget) -> str | None:
        """What moves the most load for the fewest bytes, and does not just swap the two."""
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
