"""How many replicas the queued work calls for."""

import math
from typing import Any

from worker.messages import SchedulerStats

MOST_PRESSURE = 4  # so that one burst of prompts cannot call for a whole cluster
SLACK = 0.6  # replicas go only if the rest would be no fuller than this


def pressure(stats: SchedulerStats, max_num_seqs: int) -> float:
    """A replica's work, in replicas. Past 1 it has a queue."""
    if stats.waiting:
        return min(1 + stats.waiting / max(stats.running, 1), MOST_PRESSURE)
    return max(stats.running / max_num_seqs, stats.kv_pages / stats.pages)


def by_pressure(context: Any) -> tuple[int, dict[str, Any]]:
    """Serve's autoscaling policy. Serve pickles it by value, and applies the delays and bounds."""
    target = context.target_num_replicas
    if not (pressures := (context.aggregated_metrics or {}).get("pressure")):
        return target, {}
    total = sum(pressures.values())
    return math.ceil(total) if total > target else min(target, int(total / SLACK) + 1), {}
