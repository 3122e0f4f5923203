"""The autoscaling metric and policy: how many replicas the running and queued work needs."""

import math
from typing import Any

from worker.messages import SchedulerStats

MAX_PRESSURE = 4  # caps a replica's metric, so that one burst cannot claim a whole cluster
SCALE_DOWN_PRESSURE = (
    0.6  # scale down only if the remaining replicas' mean pressure would be below this
)


def pressure(stats: SchedulerStats, max_num_seqs: int) -> float:
    """A replica's work as a multiple of its capacity. Above 1, requests are queued."""
    if stats.waiting:
        return min(1 + stats.waiting / max(stats.running, 1), MAX_PRESSURE)
    return max(stats.running / max_num_seqs, stats.kv_pages / stats.pages)


def by_pressure(context: Any) -> tuple[int, dict[str, Any]]:
    """A custom autoscaling policy for Serve, based on the sum of the replicas' `pressure`.

    `context` is Serve's `AutoscalingContext`. Returns the wanted number of replicas and an empty
    policy state. Serve pickles this function by value, and applies the delays and bounds itself.
    """
    target = context.target_num_replicas
    if not (pressures := (context.aggregated_metrics or {}).get("pressure")):
        return target, {}
    total = sum(pressures.values())
    if total > target:
        return math.ceil(total), {}
    return min(target, int(total / SCALE_DOWN_PRESSURE) + 1), {}
