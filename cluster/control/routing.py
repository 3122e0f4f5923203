"""Routing policies: how an ingress chooses a replica for each request."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cluster.control.load_counter import LoadCounter
from cluster.control.messages import ReplicaInfo, ReplicaLoad, ReplicaStatus, Routes, State
from worker.messages import Request

# Routing costs are measured in open sequences. One more sequence slows a step about as much as
# reading this many adapter pages.
SEQUENCE_PAGES = 64
OFF_ROUTE_COST = 4  # the cost of a replica that has the adapter loaded, but is not in its routes
LOAD_COST = 12  # the cost of a replica that is not in the routes and must load the adapter

BLOCK_TOKENS = 128  # prompts are compared in blocks of this many tokens
# The discount for each block of the prompt that a replica probably has in its prefix cache, and the
# largest total discount.
BLOCK_GAIN, MAX_GAIN = 0.5, 8
# After this many uses a prefix gets no discount, because it is worth caching on every replica.
COMMON_AFTER = 3
CACHED_BLOCKS = 100_000


@dataclass(eq=False)
class ReplicaState:
    """What one ingress knows about a replica."""

    info: ReplicaInfo
    status: ReplicaStatus | None = None  # the latest; `None` until the first arrives
    own: LoadCounter = field(default_factory=LoadCounter)  # the load from this ingress
    tenants: Counter[str] = field(default_factory=Counter)  # each one's sequences in `own`
    resident: set[str] = field(default_factory=set)  # digests of the loaded adapters
    chosen: int = 0  # the serial number of the last request sent to it; breaks ties round-robin
    silent_ticks: int = 0  # dispatcher ticks since its last message

    @property
    def others(self) -> ReplicaLoad:
        """The load from other ingresses, as of the latest status."""
        return self.status.others if self.status else ReplicaLoad()

    @property
    def sequences(self) -> int:
        return self.own.sequences + self.others.sequences

    def is_in(self, state: State) -> bool:
        return self.status is not None and self.status.state == state

    def holds(self, digest: str) -> bool:
        """Whether the adapter is loaded there, or will be for an open request of this ingress."""
        return digest in self.resident or digest in self.own.users


class Router(Protocol):
    """A routing policy. `choose` returns one of `replicas`, which is never empty."""

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState: ...


class LeastLoaded:
    """Chooses the replica with the fewest open sequences, ignoring adapters.

    It is the baseline to compare `ByPlacement` with.
    """

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        return min(replicas, key=lambda replica: (replica.sequences, replica.chosen))


class ByPlacement:
    """Chooses the replica with the lowest cost.

    The cost is the replica's load, plus a penalty if it is not in the adapter's routes or must load
    the adapter, minus a discount if it probably has the prompt's prefix cached.
    """

    def __init__(self, max_num_seqs: int) -> None:
        # Cap the penalties for small batches: using another replica is better than waiting behind a
        # full batch.
        self._stray_cost = min(OFF_ROUTE_COST, max_num_seqs)
        self._load_cost = min(LOAD_COST, 2 * max_num_seqs)
        self._max_num_seqs, self._prefixes = max_num_seqs, PrefixIndex()

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        adapter, keys = request.adapter, self._prefixes.keys(request)
        adapter_routes = routes.get(request.digest or "", ())
        cached_at, gain = self._prefixes.find(keys)

        def cost(replica: ReplicaState) -> tuple[float, int]:
            pages, price = replica.own.pages + replica.others.pages, 0.0
            if adapter:
                pages += adapter.pages * (adapter.digest not in replica.own.users)
                price += self._stray_cost * (replica.info.id not in adapter_routes)
                price += (self._load_cost - self._stray_cost) * (not replica.holds(adapter.digest))
            price -= gain * (replica.info.id == cached_at)
            load = replica.sequences
            if request.tenant and load > self._max_num_seqs:
                # In a fair queue it waits behind its own tenant's sequences. Each tenant must also
                # reach every full replica, to get its share of each.
                load = self._max_num_seqs + replica.tenants[request.tenant]
            return load + pages / SEQUENCE_PAGES + price, replica.chosen

        best = min(replicas, key=cost)
        self._prefixes.note(keys, best.info.id)
        return best


class PrefixIndex:
    """Remembers where recent prompts were sent, to guess which replica has a prefix cached.

    The replicas never confirm a guess. A wrong one costs only a prefill.
    """

    def __init__(self) -> None:
        # By block key, the last replica's id and the number of uses. Least recently used first.
        self._seen: OrderedDict[int, tuple[str, int]] = OrderedDict()

    def keys(self, request: Request) -> list[int]:
        """A chained hash of each whole prompt block, seeded by the adapter and cache salt."""
        keys, key, prompt = [], hash((request.digest, request.cache_salt)), request.prompt
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            keys.append(key := hash((key, *prompt[end - BLOCK_TOKENS : end])))
        return keys

    def find(self, keys: list[int]) -> tuple[str, float]:
        """The id of the replica that last got the longest known prefix, and its cost discount.

        Returns `("", 0)` if no prefix is known.
        """
        for blocks in range(len(keys), 0, -1):
            if seen := self._seen.get(keys[blocks - 1]):
                replica_id, uses = seen
                return replica_id, min(blocks * BLOCK_GAIN, MAX_GAIN) * (uses < COMMON_AFTER)
        return "", 0

    def note(self, keys: list[int], replica_id: str) -> None:
        """Record that a prompt with these block keys was sent to a replica."""
        for key in keys:
            self._seen[key] = replica_id, self._seen.pop(key, ("", 0))[1] + 1
        while len(self._seen) > CACHED_BLOCKS:
            self._seen.popitem(last=False)
