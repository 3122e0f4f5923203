"""How often each tenant asks for each adapter's name, for the status page and the metrics."""

from collections import Counter
from collections.abc import Mapping

from cluster.control.demand import FORGOTTEN, SLOW
from cluster.control.messages import ROUND_S, Asked

REPORTED_ADAPTERS = 20  # of each tenant


class TrafficMeter:
    """Exponentially decaying counts. Call `tick` once a round."""

    def __init__(self) -> None:
        self._counts: dict[Asked, float] = {}

    def add(self, asked: Mapping[Asked, int]) -> None:
        for key, count in asked.items():
            self._counts[key] = self._counts.get(key, 0) + count

    def tick(self) -> None:
        self._counts = {key: n * SLOW for key, n in self._counts.items() if n > FORGOTTEN}

    def busiest(self) -> dict[Asked, float]:
        """Sequences per second of each tenant's busiest names."""
        listed, rates = Counter[str](), {}
        for key in sorted(self._counts, key=self._counts.__getitem__, reverse=True):
            listed[key[0]] += 1
            if listed[key[0]] <= REPORTED_ADAPTERS:
                rates[key] = self._counts[key] * (1 - SLOW) / ROUND_S
        return rates
