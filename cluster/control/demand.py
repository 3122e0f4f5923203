"""Estimates each adapter's share of the cluster's work, from the usage in heartbeats.

Counts decay exponentially over several time scales, so that the estimate follows a real change in
traffic quickly and ignores random variation.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cluster.control.messages import ROUND_S, Usage
from worker.messages import Adapter

# Decay factors per round, for time constants of 5 seconds, 30 seconds and 5 minutes.
FAST, SLOW, LASTING = (math.exp(-ROUND_S / seconds) for seconds in (5, 30, 300))
# A difference within this many standard deviations of a Poisson count is treated as noise.
DEVIATIONS = 2
FORGOTTEN = 0.1  # an idle adapter is dropped once its `lasting` request count decays to this


@dataclass(slots=True)
class DemandStats:
    """Exponentially decaying usage counts of one adapter."""

    adapter: Adapter | None  # `None` for the base model
    fast: float = 0  # tokens, decayed by `FAST`
    slow: float = 0  # tokens, decayed by `SLOW`
    requests: float = 0  # requests, decayed by `SLOW`
    lasting: float = 0  # requests, decayed by `LASTING`


class AdapterDemand(NamedTuple):
    """What placement needs to know about one adapter's traffic."""

    adapter: Adapter
    share: float  # its fraction of all tokens, the base model's included
    share_lower_bound: float  # a lower confidence bound on `share`
    variance: float  # the variance of `share`
    requests_per_page: float  # the value of keeping it resident; over about 5 minutes


class DemandTracker:
    """Accumulates usage by adapter digest. Call `tick` once a round to decay it."""

    def __init__(self) -> None:
        self._records: dict[str | None, DemandStats] = {}

    def add(self, usage: Mapping[Adapter | None, Usage]) -> None:
        for adapter, used in usage.items():
            digest = adapter.digest if adapter else None
            record = self._records.setdefault(digest, DemandStats(adapter))
            record.adapter = adapter  # the same digest may now be stored in another folder
            record.fast += used.tokens
            record.slow += used.tokens
            record.requests += used.requests
            record.lasting += used.requests

    def track(self, adapter: Adapter) -> None:
        """Start tracking an adapter as if it had had one request, unless it is tracked already."""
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

    def demands(self) -> dict[str, AdapterDemand]:
        """The current estimate for each tracked adapter, by digest."""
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
    """Estimate an adapter's share: the slow average, clamped to the fast one's confidence interval.

    So the estimate is steady under constant traffic, and still follows a sudden change.
    """
    request_tokens = max(1, record.slow / max(record.requests, 1))  # mean per request
    margin = DEVIATIONS * math.sqrt(request_tokens * record.fast)
    least = (record.fast - margin) / all_fast
    most = (record.fast + margin + DEVIATIONS**2 * request_tokens) / all_fast
    share = min(max(record.slow / all_slow, least), most)
    deviation = math.sqrt(request_tokens * record.slow) / all_slow
    sure = max(least, share - DEVIATIONS * deviation)
    return AdapterDemand(adapter, share, sure, deviation**2, record.lasting / adapter.pages)
