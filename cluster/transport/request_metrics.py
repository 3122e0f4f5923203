"""A replica's Prometheus metrics for request latency and token counts.

The replicas do the counting, and not the ingresses, so that any ingress can report the whole
cluster's metrics.
"""

import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from cluster.control.messages import MetricsReport
from worker.messages import Abort, AdapterAssignment, EngineCoreOutput, Request

# Histogram buckets, from 2 ms to 3 minutes.
SECONDS = [round(0.002 * 2 ** (step / 2), 4) for step in range(34)]
TOKENS = [first * 10**power for power in range(6) for first in (1, 2, 5)]
SUCCESSES = "stop", "length", "abort"  # a stop string ends a sequence by an abort
ENDINGS = "stop", "length", "error", "full", "abort"  # the values of the `ending` label


@dataclass(slots=True)
class _Timer:
    """The timing state of one open sequence. Times are monotonic."""

    arrival: float
    prompt_tokens: int
    latest: float | None = None  # the time of its latest output
    generated: int = 0


class RequestMetrics:
    """Derives the metrics from the messages that pass to and from the engine."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._timers: dict[str, _Timer] = {}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = SECONDS if name.endswith("seconds") else TOKENS
            return Histogram(name, meaning, buckets=buckets, registry=registry)

        self._time_to_first_token = histogram(
            "polyrank_time_to_first_token_seconds", "From reaching a replica to the first token."
        )
        self._inter_token_latency = histogram(
            "polyrank_inter_token_latency_seconds", "From one token of a sequence to the next."
        )
        self._latency = histogram(
            "vllm:e2e_request_latency_seconds", "From reaching a replica to the last token."
        )
        self._queue_time = histogram(
            "vllm:request_queue_time_seconds", "From reaching an engine to its batch."
        )
        self._prompt_sizes = histogram("vllm:request_prompt_tokens", "A sequence's prompt.")
        self._output_sizes = histogram("vllm:request_generation_tokens", "A sequence's output.")
        self._prompted = counter("polyrank_prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = counter(
            "polyrank_cached_tokens", "Prompt tokens that the prefix cache held."
        )
        self._generated = counter("polyrank_generated_tokens", "Output tokens.")
        self._failovers = counter("polyrank_failovers", "Sequences taken over from a lost replica.")
        self._ended = counter("polyrank_sequences", "Sequences that have ended.", "ending")
        self._succeeded = counter(
            "vllm:request_success", "Sequences that gave an answer.", "finished_reason"
        )
        # Create each series at 0. Prometheus's `rate` misses the count with which a series first
        # appears.
        for ending in ENDINGS:
            self._ended.labels(ending)
        for ending in SUCCESSES:
            self._succeeded.labels(ending)

    def sent(self, message: Request | Abort | AdapterAssignment) -> None:
        """Record a message that is sent to the engine."""
        if isinstance(message, Request):
            length = len(message.prompt) + len(message.output)
            self._timers[message.id] = _Timer(time.monotonic(), length)
            self._failovers.inc(message.failed_over)
        elif isinstance(message, Abort) and message.id in self._timers:
            self._end(message.id, "abort")

    def received(self, outputs: list[EngineCoreOutput]) -> None:
        """Record one step's outputs from the engine."""
        now, tokens = time.monotonic(), 0
        for output in outputs:
            if (timer := self._timers.get(output.id)) is None:
                continue
            if output.token >= 0 or output.pooled:
                if timer.latest is None:
                    self._time_to_first_token.observe(now - timer.arrival)
                    self._queue_time.observe(output.queued_s)
                    self._prompted.inc(timer.prompt_tokens)
                    self._cached.inc(output.cached_tokens)
                else:
                    self._inter_token_latency.observe(now - timer.latest)
                timer.latest = now
            if output.token >= 0:
                tokens, timer.generated = tokens + 1, timer.generated + 1
            if output.finish:
                self._end(output.id, output.finish)
        self._generated.inc(tokens)

    def _end(self, request_id: str, ending: str) -> None:
        timer = self._timers.pop(request_id)
        self._ended.labels(ending).inc()
        if ending in SUCCESSES and timer.latest is not None:
            self._succeeded.labels(ending).inc()
            self._latency.observe(timer.latest - timer.arrival)
            self._prompt_sizes.observe(timer.prompt_tokens)
            self._output_sizes.observe(timer.generated)

    def read(self) -> MetricsReport:
        return MetricsReport(list(self._registry.collect()))
