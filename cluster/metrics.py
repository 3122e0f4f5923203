"""The replicas' state as Prometheus text."""

from collections.abc import Callable, Mapping

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from worker.messages import Stats

GAUGES: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "vllm:num_requests_running": ("Sequences that hold a place in the batch.", lambda s: s.running),
    "vllm:num_requests_waiting": ("Sequences in the queue.", lambda s: s.waiting),
    "vllm:kv_cache_usage_perc": (
        "Share of the arena that holds running sequences' KV, from 0 to 1.",
        lambda s: s.kv_pages / s.pages,
    ),
    "polyrank_arena_pages": ("Pages in each rank's arena.", lambda s: s.pages),
    "polyrank_adapter_pages": ("Pages that hold adapters.", lambda s: s.adapter_pages),
    "polyrank_batch_adapters": (
        "Distinct adapters in the last step, with the base model as one.",
        lambda s: s.batch_adapters,
    ),
}


def exposition(replicas: Mapping[str, Stats], model_name: str) -> bytes:
    registry = CollectorRegistry()
    for name, (meaning, read) in GAUGES.items():
        gauge = Gauge(name, meaning, ["model_name", "replica"], registry=registry)
        for replica, stats in replicas.items():
            gauge.labels(model_name, replica).set(read(stats))
    return generate_latest(registry)
