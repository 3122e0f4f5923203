"""Routing policies: how an ingress chooses a replica for each request."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cluster.control.load_counter import LoadCounter
from cluster.control.messages import ReplicaInfo, ReplicaLoad, ReplicaStatus, Routes, State
from worker.messages import BLOCK_TOKENS, Request

# Routing costs are measured in open sequences. One more sequence slows a step about as much as
# reading this many adapter pages.
SEQUENCE_PAGES = 96
WAITING_COST = 3  # added for each sequence in a replica's queue
OFF_ROUTE_COST = 4  # the cost of a replica that is not in the adapter's routes
LOAD_COST = 8  # the cost of a replica that must load the adapter
# A load costs one more for this many pages. So small adapters even out the replicas, and large
# ones stay where they are.
LOAD_PAGES = 24

KEY_TOKENS = 128  # prompts are compared in blocks of this many tokens
# The discount for each block of the prompt that a replica probably has in its prefix cache, and the
# largest total discount.
BLOCK_GAIN, MAX_GAIN = 0.5, 8
# Above this mean batch size, a load's cost and a prefix's discount grow with it. Large batches
# differ by more through chance alone, and a load or a prefill takes from more sequences.
SMALL_BATCH = 16


def block_keys(request: Request) -> list[int]:
    """A chained hash of each whole prompt block, seeded by the adapter and cache salt."""
    keys, key, prompt = [], hash((request.digest, request.cache_salt)), request.prompt
    for end in range(KEY_TOKENS, len(prompt) + 1, KEY_TOKENS):
        keys.append(key := hash((key, *prompt[end - KEY_TOKENS : end])))
    return keys


class PrefixIndex:
    """Remembers the `block_keys` last sent to one replica, to guess what its prefix cache holds.

    The replica never confirms a guess. A wrong one costs only a prefill.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently sent first

    def match(self, keys: list[int]) -> int:
        """The number of a prompt's leading blocks that the replica probably has."""
        for blocks, key in enumerate(keys):
            if key not in self._keys:
                return blocks
        return len(keys)

    def note(self, keys: list[int], pages: int) -> None:
        """Record a prompt, and forget the blocks that an arena of `pages` could no longer hold."""
        for key in reversed(keys):  # as in the engine, a prompt is evicted from its end
            self._keys[key] = self._keys.pop(key, None)
        while len(self._keys) * KEY_TOKENS > pages * BLOCK_TOKENS:
            self._keys.popitem(last=False)


@dataclass(eq=False)
class ReplicaState:
    """What one ingress knows about a replica."""

    info: ReplicaInfo
    status: ReplicaStatus | None = None  # the latest; `None` until the first arrives
    own: LoadCounter = field(default_factory=LoadCounter)  # the load from this ingress
    tenants: Counter[str] = field(default_factory=Counter)  # each one's sequences in `own`
    resident: set[str] = field(default_factory=set)  # digests of the loaded adapters
    sent: PrefixIndex = field(default_factory=PrefixIndex)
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
        self._max_num_seqs = max_num_seqs

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        adapter, keys = request.adapter, block_keys(request)
        routed = routes.get(request.digest or "", ())
        sequences = [replica.sequences for replica in replicas]
        scale = max(1, sum(sequences) / len(replicas) / SMALL_BATCH)
        if request.tenant and max(sequences) > self._max_num_seqs:
            scale = 1  # a tenant must reach every full replica, to get its share of each

        def cost(replica: ReplicaState) -> tuple[float, int]:
            total = self._load(request, replica)
            total -= scale * min(BLOCK_GAIN * replica.sent.match(keys), MAX_GAIN)
            # Each penalty stops at a batch's size, since another replica is better than a queue.
            if adapter and replica.info.id not in routed:
                total += min(OFF_ROUTE_COST, self._max_num_seqs)
            if adapter and not replica.holds(adapter.digest):
                total += scale * min(LOAD_COST + adapter.pages / LOAD_PAGES, self._max_num_seqs)
            return total, replica.chosen

        best = min(replicas, key=cost)
        best.sent.note(keys, best.info.capacity.pages)
        return best

    def _load(self, request: Request, replica: ReplicaState) -> float:
        """The work on a replica that this request would share a step with, or wait behind."""
        load: float = replica.sequences
        if request.tenant and load > self._max_num_seqs:
            # In a fair queue it waits behind its own tenant's sequences only.
            load = self._max_num_seqs + replica.tenants[request.tenant]
        elif replica.status:
            load += WAITING_COST * min(replica.status.stats.waiting, load)
        return load + (replica.own.pages + replica.others.pages) / SEQUENCE_PAGES
