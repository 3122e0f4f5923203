"""Each adapter's share of the work, smoothed so that it follows a shift and ignores chance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import nlargest
from typing import NamedTuple

from cluster.control.messages import ROUND_S, Usage
from worker.messages import Adapter

# What is left after one round, for memories of 5 seconds, 30 seconds and 5 minutes.
FAST, SLOW, LASTING = (math.exp(-ROUND_S / seconds) for seconds in (5, 30, 300))
DEVIATIONS = 2  # of a Poisson count, within which a difference is put down to chance
FORGOTTEN = 0.1  # of one request


@dataclass(slots=True)
class DemandStats:
    adapter: Adapter | None
    fast: float = 0  # tokens
    slow: float = 0
    requests: float = 0  # that made the slow tokens
    lasting: float = 0  # requests


class AdapterDemand(NamedTuple):
    adapter: Adapter
    share: float  # of all work, the base model's included
    sure_share: float  # the least that chance allows
    variance: float  # of the share
    requests: float  # of late
    worth: float  # of keeping it resident: the loads saved for each page


class DemandTracker:
    def __init__(self) -> None:
        self._records: dict[str | None, DemandStats] = {}

    def add(self, usage: Mapping[Adapter | None, Usage]) -> None:
        for adapter, used in usage.items():
            digest = adapter.digest if adapter else None
            record = self._records.setdefault(digest, DemandStats(adapter))
            record.adapter = adapter  # its files may since have been stored anew
            record.fast += used.tokens
            record.slow += used.tokens
            record.requests += used.requests
            record.lasting += used.requests

    def assume(self, adapter: Adapter) -> None:
        """Remember an adapter as if it had been asked for once."""
        self._records.setdefault(adapter.digest, DemandStats(adapter, lasting=1))

    def tick(self) -> None:
        for record in self._records.values():
            record.fast *= FAST
            record.slow *= SLOW
            record.requests *= SLOW
            record.lasting *= LASTING
        self._records = {
            digest: record
            for digest, record in self._records.items()
            if record.lasting > FORGOTTEN or record.fast > 1
        }

    def busiest(self, count: int) -> dict[str, float]:
        """Requests a second, by digest. A mixture has no name, so it is left out."""
        named = [(r.adapter, r) for r in self._records.values() if r.adapter]
        rates = {a.digest: r.requests * (1 - SLOW) / ROUND_S for a, r in named if not a.parts}
        return {d: rates[d] for d in nlargest(count, rates, key=rates.__getitem__) if rates[d]}

    def demands(self) -> dict[str, AdapterDemand]:
        fast = max(1, sum(record.fast for record in self._records.values()))
        slow = max(1, sum(record.slow for record in self._records.values()))
        return {
            record.adapter.digest: _demand(record.adapter, record, fast, slow)
            for record in self._records.values()
            if record.adapter
        }


def _demand(
    adapter: Adapter, record: DemandStats, all_fast: float, all_slow: float
) -> AdapterDemand:
    """The slow share stands, unless the fast one differs from it by more than chance."""
    size = max(1, record.slow / max(record.requests, 1))  # of one request
    doubt = DEVIATIONS * math.sqrt(size * record.fast)
    least = (record.fast - doubt) / all_fast
    most = (record.fast + doubt + DEVIATIONS**2 * size) / all_fast
    share = min(max(record.slow / all_slow, least), most)
    deviation = math.sqrt(size * record.slow) / all_slow
    sure = max(least, share - DEVIATIONS * deviation)
    return AdapterDemand(
        adapter, share, sure, deviation**2, record.requests, record.lasting / adapter.pages
    )
