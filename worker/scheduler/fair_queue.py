"""Weighted fair sharing of an engine among tenants.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models"
(OSDI 2024). Each tenant's counter grows by the tokens computed for it, divided by its weight, and
the tenant with the lowest counter is served first. A server with no tenants has one, named "".
"""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from worker.messages import Request
from worker.scheduler.queue import WaitingQueue
from worker.scheduler.sequence import QueueKey, Sequence

IDLE_STEPS = 2048  # a tenant is forgotten after this many steps with no sequence
# A tenant preempts another only while it has at most this fraction of the other's running
# sequences by weight, or has none. Preemption wastes work, and the order of admission evens out
# smaller differences.
PREEMPT_BELOW = 0.25


@dataclass(eq=False)
class TenantQueue:
    waiting: WaitingQueue = field(default_factory=WaitingQueue)
    weight: float = 1
    served: float = 0  # the virtual token counter
    last_busy: int = 0  # the last step at which it had a sequence


class FairQueue:
    """Holds each tenant's waiting sequences, and orders the tenants.

    A tenant that starts to wait may be at most `burst_tokens` behind the others. So it cannot save
    up a share while it is idle, but an occasional prompt goes first.
    """

    def __init__(self, burst_tokens: int) -> None:
        self._burst_tokens, self._now = burst_tokens, 0
        self._tenants: dict[str, TenantQueue] = {}

    def __len__(self) -> int:
        return sum(len(tenant.waiting) for tenant in self._tenants.values())

    @property
    def sequences(self) -> list[Sequence]:
        return [own for tenant in self._tenants.values() for own in tenant.waiting.sequences]

    @property
    def digests(self) -> frozenset[str]:
        return frozenset().union(*(tenant.waiting.digests for tenant in self._tenants.values()))

    @property
    def is_shared(self) -> bool:
        """Whether several tenants have had sequences in the last `IDLE_STEPS`."""
        return len(self._tenants) > 1

    def arrive(self, request: Request) -> QueueKey:
        """Note a new request, and return its sequence's sort key."""
        tenant = self._tenants.setdefault(request.tenant, TenantQueue())
        tenant.weight, tenant.last_busy = request.weight, self._now
        if not tenant.waiting:
            backlogged = [other.served for other in self._tenants.values() if other.waiting]
            level = min(backlogged or [max(other.served for other in self._tenants.values())])
            tenant.served = max(tenant.served, level - self._burst_tokens / tenant.weight)
        return tenant.waiting.key_for(request)

    def of(self, sequence: Sequence) -> TenantQueue:
        return self._tenants[sequence.request.tenant]

    def queue_of(self, sequence: Sequence) -> WaitingQueue:
        return self.of(sequence).waiting

    def charge(self, sequence: Sequence) -> None:
        """Count a sequence's newly computed positions. Recomputing after a preemption is free."""
        if (tokens := sequence.computed - sequence.charged) > 0:
            tenant, sequence.charged = self.of(sequence), sequence.computed
            tenant.served += tokens / tenant.weight

    def in_order(self) -> list[TenantQueue]:
        """The tenants that were busy as this step began, the least served first."""
        busy = (own for own in self._tenants.values() if own.last_busy == self._now)
        return sorted(busy, key=attrgetter("served"))

    def begin_step(self, running: list[Sequence]) -> None:
        """Forget idle tenants, and sort `running` so that the sequence to preempt first is last.

        That is the least urgent one of the tenant that has the most, for its weight.
        """
        self._now, counts = self._now + 1, Counter[str]()

        def place(sequence: Sequence) -> float:
            counts[sequence.request.tenant] += 1
            return counts[sequence.request.tenant] / self.of(sequence).weight

        if is_shared := self.is_shared:
            running.sort(key=attrgetter("order"))
            running.sort(key=place)
        for name, tenant in list(self._tenants.items()):
            if tenant.waiting or name in counts or not is_shared:
                tenant.last_busy = self._now
            elif self._now - tenant.last_busy > IDLE_STEPS:
                del self._tenants[name]

    def claimant(self, running: list[Sequence]) -> Sequence | None:
        """The next waiting sequence, if it may take the place of the last of `running`."""
        if not (self.is_shared and running):
            return None
        first = next((own for own in self.in_order() if own.waiting), None)
        if first is None or first.served >= (last := self.of(running[-1])).served:
            return None
        counts, claimant = Counter(map(self.of, running)), first.waiting.sequences[0]
        below = PREEMPT_BELOW if counts[first] else 1
        is_below = (counts[first] + 1) / first.weight <= below * (counts[last] - 1) / last.weight
        return claimant if is_below and not claimant.pending else None

    def place(self, sequence: Sequence) -> tuple[float, QueueKey]:
        """A sort key for waiting sequences of any tenants. Lower is more urgent."""
        return self.of(sequence).served, sequence.order

    def overflow(self, limit: int) -> list[Sequence]:
        """The sequences to reject so that at most `limit` wait. Accepted ones are never rejected.

        They come from the tails of the longest queues, by weight. So the tenant or the adapter that
        floods the engine loses its own requests, and another's new request stays.
        """
        if (excess := len(self) - limit) <= 0:
            return []
        places = [
            (place / tenant.weight, name)
            for name, tenant in self._tenants.items()
            for place in range(1, len(tenant.waiting) + 1)
        ]
        rejected = []
        for name, count in Counter(name for _, name in sorted(places)[-excess:]).items():
            rejected += [s for s in self._tenants[name].waiting.sequences if not s.accepted][
                -count:
            ]
        return rejected
