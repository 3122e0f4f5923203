"""Which replica a request goes to."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cluster.control.load_counter import LoadCounter
from cluster.control.messages import ReplicaInfo, ReplicaLoad, ReplicaStatus, Routes
from worker.messages import Request

# Costs are in sequences. One more slows a step about as much as reading this many adapter pages.
SEQUENCE_PAGES = 64
STRAY_COST = 4  # of going where the adapter lies, but not by plan
LOAD_COST = 12  # of going where it must be loaded, when it lies elsewhere

BLOCK_TOKENS = 128
BLOCK_GAIN, MOST_GAIN = 0.5, 8  # of going where a prompt's beginning is cached
COMMON_AFTER = 3  # uses, when a beginning is worth caching on every replica
REMEMBERED_BLOCKS = 100_000


@dataclass(eq=False)
class ReplicaState:
    """A replica as one ingress knows it."""

    info: ReplicaInfo
    status: ReplicaStatus | None = None
    own: LoadCounter = field(default_factory=LoadCounter)
    resident: set[str] = field(default_factory=set)
    chosen: int = 0  # when it last was, so that equals take turns
    silence: int = 0  # ticks

    @property
    def others(self) -> ReplicaLoad:
        return self.status.others if self.status else ReplicaLoad()

    @property
    def sequences(self) -> int:
        return self.own.sequences + self.others.sequences

    def holds(self, digest: str) -> bool:
        return digest in self.resident or digest in self.own.users


class Router(Protocol):
    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState: ...


class LeastLoaded:
    """Blind to adapters. It is there to compare with."""

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        return min(replicas, key=lambda replica: (replica.sequences, replica.chosen))


class ByPlacement:
    """Where the request adds least: load, plus the price of a detour, less what is cached."""

    def __init__(self, max_num_seqs: int) -> None:
        # No detour is worth waiting behind a whole batch.
        self._stray, self._load = min(STRAY_COST, max_num_seqs), min(LOAD_COST, 2 * max_num_seqs)
        self._prefixes = PrefixIndex()

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        adapter, keys = request.adapter, self._prefixes.keys(request)
        own_routes = routes.get(request.digest or "", ())
        cached_at, gain = self._prefixes.find(keys)

        def cost(replica: ReplicaState) -> tuple[float, int]:
            pages, price = replica.own.pages + replica.others.pages, 0.0
            if adapter:
                pages += adapter.pages * (adapter.digest not in replica.own.users)
                price += self._stray * (replica.info.id not in own_routes)
                price += (self._load - self._stray) * (not replica.holds(adapter.digest))
            price -= gain * (replica.info.id == cached_at)
            return replica.sequences + pages / SEQUENCE_PAGES + price, replica.chosen

        best = min(replicas, key=cost)
        self._prefixes.note(keys, best.info.id)
        return best


class PrefixIndex:
    """Where recent prompts went, block by block. A wrong guess costs only a prefill."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, tuple[str, int]] = OrderedDict()  # the replica, and uses

    def keys(self, request: Request) -> list[int]:
        keys, key, prompt = [], hash((request.digest, request.cache_salt)), request.prompt
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            keys.append(key := hash((key, *prompt[end - BLOCK_TOKENS : end])))
        return keys

    def find(self, keys: list[int]) -> tuple[str, float]:
        """The replica with the longest beginning, and what going there is worth."""
        for blocks in range(len(keys), 0, -1):
            if seen := self._seen.get(keys[blocks - 1]):
                replica_id, uses = seen
                return replica_id, min(blocks * BLOCK_GAIN, MOST_GAIN) * (uses < COMMON_AFTER)
        return "", 0

    def note(self, keys: list[int], replica_id: str) -> None:
        for key in keys:
            self._seen[key] = replica_id, self._seen.pop(key, ("", 0))[1] + 1
        while len(self._seen) > REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
