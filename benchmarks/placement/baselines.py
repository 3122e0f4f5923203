"""Baseline routing policies. They see the same exact, current replica loads as Polyrank's."""

import hashlib
import math
from bisect import bisect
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


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
