"""The policies to compare with. Each sees the same exact, live loads as ours."""

import hashlib
import math
from bisect import bisect
from collections.abc import Sequence

from cluster.control.messages import Routes
from cluster.control.routing import LeastLoaded, ReplicaState
from worker.messages import Request

POINTS = 100  # on the ring, for each replica


class BoundedHashing:
    """The first replica along a ring whose load is within a factor of the mean."""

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
    """As Ray Serve's multiplexing: a replica that has the adapter, unless all such are full.

    It then takes the least loaded of all, which is kinder than Serve's choice between two.
    """

    def __init__(self, most_ongoing: float) -> None:
        self._most_ongoing = most_ongoing

    def choose(
        self, request: Request, replicas: Sequence[ReplicaState], routes: Routes
    ) -> ReplicaState:
        digest = request.digest or ""
        holders = [p for p in replicas if p.holds(digest) and p.sequences < self._most_ongoing]
        return LeastLoaded().choose(request, holders or replicas, routes)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
