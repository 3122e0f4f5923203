"""Baseline routing policies. They see the same exact, current replica loads as Polyrank's."""

import hashlib
import math
from bisect import bisect
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from cluster.control.messages import Routes
from cluster.control.routing import LeastLoaded, ReplicaState
from worker.messages import Request

POINTS = 100  # virtual nodes on the hash ring, per replica


class BoundedHashing:
    """Consistent hashing with bounded loads.

    It starts at the adapter's position on the hash ring, and takes the first replica that has fewer
    sequences than `factor` times the mean.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._ring: list[tuple[int, int]] = []

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        if len(self._ring) != POINTS * len(replicas):
            places = ((index, point) for index in range(len(replicas)) for point in range(POINTS))
            self._ring = sorted((_hash(f"{index} {point}"), index) for index, point in places)
        bound = math.ceil(
            self._factor * (1 + sum(replica.sequences for replica in replicas)) / len(replicas)
        )
        at = bisect(self._ring, (_hash(request.digest or ""), 0))
        while (replica := replicas[self._ring[at % len(self._ring)][1]]).sequences >= bound:
            at += 1
        return replica


class StickyLru:
    """Like Ray Serve's model multiplexing: prefer a replica that already holds the adapter.

    If every such replica has `most_ongoing` sequences or more, it takes the least loaded of all
    replicas. That favours this baseline, since Serve only compares two random replicas.
    """

    def __init__(self, most_ongoing: float) -> None:
        self._most_ongoing = most_ongoing

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        digest = request.digest or ""
        holders = [p for p in replicas if p.holds(digest) and p.sequences < self._most_ongoing]
        return LeastLoaded().choose(request, holders or replicas, routes)


class SentPrompts:
    """The last `size` distinct system prompts, and chats, that were sent to each replica."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._prompts: defaultdict[ReplicaState, OrderedDict[str | None, None]]
        self._prompts = defaultdict(OrderedDict)
        self._chats: dict[int, tuple[ReplicaState, int]] = {}  # the last turn's replica and length

    def match(self, request: Request, replica: ReplicaState) -> float:
        """The fraction of the prompt that the replica has seen."""
        prompt = request.prompt
        if request.digest not in self._prompts[replica]:
            return 0
        last, length = self._chats.get(prompt[-1], (None, 0))
        return (length if last is replica else bisect(prompt, 0)) / len(prompt)

    def note(self, request: Request, replica: ReplicaState) -> ReplicaState:
        prompts = self._prompts[replica]
        prompts[request.digest] = prompts.pop(request.digest, None)
        if len(prompts) > self._size:
            prompts.popitem(last=False)
        self._chats[request.prompt[-1]] = replica, len(request.prompt)
        return replica


class CacheAware:
    """Like SGLang's cache-aware router: the replica with the longest match of the prompt.

    While the replicas' loads differ by more than `gap` sequences, it takes the least loaded. Of
    equal matches it takes the least loaded too.
    """

    def __init__(self, gap: int, size: int) -> None:
        self._gap, self._sent = gap, SentPrompts(size)

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        loads = [replica.sequences for replica in replicas]
        if max(loads) - min(loads) > self._gap:
            return self._sent.note(request, LeastLoaded().choose(request, replicas, routes))
        best = min(replicas, key=lambda r: (-self._sent.match(request, r), r.sequences, r.chosen))
        return self._sent.note(request, best)


class PrefixScore:
    """Like llm-d's weighted scorers: a whole prompt's match is worth `weight` open sequences."""

    def __init__(self, weight: float, size: int) -> None:
        self._weight, self._sent = weight, SentPrompts(size)

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        def cost(replica: ReplicaState) -> tuple[float, int]:
            gain = self._weight * self._sent.match(request, replica)
            return replica.sequences - gain, replica.chosen

        return self._sent.note(request, min(replicas, key=cost))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
