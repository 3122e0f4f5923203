"""The Prometheus metrics of the whole cluster, which any ingress serves at `/metrics`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from cluster.transport.client import ClusterOverview
from worker.messages import BLOCK_TOKENS, DraftCounts, SchedulerStats

MAX_LISTED = 512  # the most adapter names to list in one label's value

# Per-replica metrics: name -> (help text, function that reads the value from `SchedulerStats`).
FROM_STATS: dict[str, tuple[str, Callable[[SchedulerStats], float]]] = {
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
    "polyrank_adapter_loads_total": ("Loads of adapters into the arena.", lambda s: s.loads),
    "polyrank_adapter_evictions_total": ("Adapters that left the arena.", lambda s: s.evictions),
    "polyrank_preemptions_total": ("Sequences stopped to free pages.", lambda s: s.preemptions),
    "vllm:spec_decode_num_draft_tokens_total": ("Draft tokens run.", lambda s: s.drafts.drafted),
    "vllm:spec_decode_num_accepted_tokens_total": (
        "Draft tokens accepted.",
        lambda s: s.drafts.accepted,
    ),
}

# Metric families that are also served under vLLM's names, for its dashboards and autoscalers.
VLLM_NAMES = {
    "polyrank_time_to_first_token_seconds": ["time_to_first_token_seconds"],
    "polyrank_inter_token_latency_seconds": ["inter_token_latency_seconds"],
    "polyrank_prompt_tokens": ["prompt_tokens", "prefix_cache_queries"],
    "polyrank_cached_tokens": ["prefix_cache_hits"],
    "polyrank_generated_tokens": ["generation_tokens"],
    "polyrank_preemptions": ["num_preemptions"],
}

Series = Iterable[tuple[dict[str, str], float]]


@dataclass(frozen=True)
class GatewayCollector:
    """The cluster's load as one vLLM server would report it, for an inference gateway.

    A gateway reads only the first series of a metric, and sends no key. So each metric here has one
    series, and nothing names a model, an adapter or a replica.
    """

    overview: ClusterOverview

    def collect(self) -> Iterator[Metric]:
        stats = [status.stats for status in self.overview.replicas.values()]
        pages, kv_pages = sum(s.pages for s in stats), sum(s.kv_pages for s in stats)
        for name, value in [
            ("vllm:num_requests_running", sum(s.running for s in stats)),
            ("vllm:num_requests_waiting", sum(s.waiting for s in stats)),
            # With no replica the cluster reads as full, so that a gateway prefers any other.
            ("vllm:kv_cache_usage_perc", kv_pages / pages if pages else 1),
        ]:
            yield GaugeMetricFamily(name, FROM_STATS[name][0], value)
        cache = Metric("vllm:cache_config_info", "The arenas' pages.", "gauge")
        cache.add_sample(cache.name, _cache_labels(self.overview), 1)
        yield cache


def _cache_labels(overview: ClusterOverview) -> dict[str, str]:
    pages = sum(info.capacity.pages for info in overview.replicas)
    sizes = {"block_size": BLOCK_TOKENS, "num_gpu_blocks": pages}
    return {k: str(v) for k, v in (sizes | {"kv_cache_size_tokens": pages * BLOCK_TOKENS}).items()}


def _renamed(metric: Metric, name: str) -> Metric:
    copy = Metric(name, metric.documentation, metric.type)
    copy.samples = [
        s._replace(name=name + s.name.removeprefix(metric.name)) for s in metric.samples
    ]
    return copy


@dataclass(frozen=True)
class ClusterCollector:
    """A Prometheus collector for one scrape."""

    overview: ClusterOverview
    model_name: str
    names: Mapping[str, list[str]]  # digest -> the adapter's names
    traffic: Mapping[str, float]  # by name
    # Whether to leave out the replicas' own metrics. They count every tenant's tokens, and would
    # show the length of another tenant's prompts.
    for_tenant: bool

    def collect(self) -> Iterator[Metric]:
        for metric in () if self.for_tenant else self._of_replicas():
            yield metric
            yield from (_renamed(metric, f"vllm:{n}") for n in VLLM_NAMES.get(metric.name, ()))
        yield from self._of_cluster()
        yield from self._for_gateways()

    def _of_replicas(self) -> Iterator[Metric]:
        """Each replica's scheduler stats and request metrics, with a `replica` label."""
        stats = [({"replica": m.id}, s.stats) for m, s in self.overview.replicas.items()]
        for name, (meaning, read) in FROM_STATS.items():
            yield self._metric(name, meaning, ((labels, read(values)) for labels, values in stats))
        failed = [(info.id, info.capacity.fallbacks) for info in self.overview.replicas]
        yield self._metric(
            "polyrank_fallbacks",
            "How many kernels, or CUDA graphs, failed the self-test. The label names them.",
            (({"replica": own, "failed": ",".join(names)}, len(names)) for own, names in failed),
        )
        yield self._metric(
            "polyrank_adapter_draft_acceptance",
            "The share of draft tokens that were accepted, for the busiest adapters.",
            self._acceptance(),
        )
        merged: dict[str, Metric] = {}
        for replica, metrics_reports in self.overview.metrics_reports.items():
            labels = {"model_name": self.model_name, "replica": replica}
            for reported in metrics_reports.metrics:
                metric = merged.setdefault(
                    reported.name, Metric(reported.name, reported.documentation, reported.type)
                )
                for sample in reported.samples:
                    if not sample.name.endswith("_created"):
                        metric.add_sample(sample.name, labels | sample.labels, sample.value)
        yield from merged.values()

    def _acceptance(self) -> Series:
        totals = defaultdict[str, DraftCounts](DraftCounts)
        for status in self.overview.replicas.values():
            for digest, counts in status.stats.adapter_drafts.items():
                for name in self.traffic.keys() & self.names.get(digest, ()):
                    totals[name] = totals[name].plus(*counts)
        return (({"adapter": name}, own.accepted / own.drafted) for name, own in totals.items())

    def _of_cluster(self) -> Iterator[Metric]:
        overview = self.overview
        ready = sum(status.state == "ready" for status in overview.replicas.values())
        for name, meaning, value in [
            ("replicas_ready", "Replicas that take requests.", ready),
            ("controller_up", "1 if the controller answers.", overview.controller_pid is not None),
            ("adapters", "Adapter names in the registry.", sum(map(len, self.names.values()))),
            ("placement_moves_total", "Adapter loads that placement asked for.", overview.moves),
        ]:
            yield self._metric(f"polyrank_{name}", meaning, [({}, value)])
        yield self._metric(
            "polyrank_adapter_requests_per_second",
            "Sequences a second, smoothed, of the busiest adapters.",
            (({"adapter": name}, rate) for name, rate in self.traffic.items()),
        )

    def _for_gateways(self) -> Iterator[Metric]:
        """vLLM's info metrics, which inference gateways read to route requests.

        A gateway sees the cluster as one server, so these metrics have no `replica` label.
        """
        replicas, labels = self.overview.replicas, _cache_labels(self.overview)
        yield self._metric("vllm:cache_config_info", "The arenas' pages.", [(labels, 1)])
        labels = {
            "max_lora": str(sum(info.capacity.adapter_slots for info in replicas)),
            "running_lora_adapters": self._listed(s.stats.resident for s in replicas.values()),
            "waiting_lora_adapters": self._listed(s.stats.queued for s in replicas.values()),
        }
        meaning = "Adapters that are resident, and those with queued requests."
        yield self._metric("vllm:lora_requests_info", meaning, [(labels, time.time())])

    def _listed(self, groups: Iterable[frozenset[str]]) -> str:
        """The names of these digests, joined by commas. Names that contain a comma are left out."""
        names = {name for digests in groups for d in digests for name in self.names.get(d, ())}
        return ",".join(sorted(name for name in names if "," not in name)[:MAX_LISTED])

    def _metric(self, name: str, meaning: str, series: Series) -> Metric:
        """A metric with the `model_name` label: a counter if named `*_total`, else a gauge."""
        family = name.removesuffix("_total")
        metric = Metric(family, meaning, "gauge" if family == name else "counter")
        for labels, value in series:
            metric.add_sample(name, {"model_name": self.model_name} | labels, value)
        return metric
