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
ENDINGS = "stop", "length", "error", "full", "abort"  # the values of the `ending` label


@dataclass(slots=True)
class _Timer:
    """The timing state of one open sequence."""

    since: float  # the monotonic time of its arrival, and then of its latest token
    prompt_tokens: int  # set to 0 at its first output token


class RequestMetrics:
    """Derives the metrics from the messages that pass to and from the engine."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._timers: dict[str, _Timer] = {}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"polyrank_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"polyrank_{name}_seconds", meaning, buckets=SECONDS, registry=registry
            )

        self._time_to_first_token = seconds(
            "time_to_first_token", "From reaching a replica to the first token."
        )
        self._inter_token_latency = seconds(
            "inter_token_latency", "From one token of a sequence to the next."
        )
        self._prompted = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = counter("cached_tokens", "Prompt tokens that the prefix cache held.")
        self._generated = counter("generated_tokens", "Output tokens.")
        self._failovers = counter("failovers", "Sequences taken over from a lost replica.")
        self._ended = counter("sequences", "Sequences that have ended.", "ending")
        # Create each series at 0. Prometheus's `rate` misses the count with which a series first
        # appears.
        for ending in ENDINGS:
            self._ended.labels(ending)

    def sent(self, message: Request | Abort | AdapterAssignment) -> None:
        """Record a message that is sent to the engine."""
        if isinstance(message, Request):
            length = len(message.prompt) + len(message.output)
            self._timers[message.id] = _Timer(time.monotonic(), length)
            self._failovers.inc(message.failed_over)
        elif isinstance(message, Abort) and message.id in self._timers:
            del self._timers[message.id]
            self._ended.labels("abort").inc()

    def received(self, outputs: list[EngineCoreOutput]) -> None:
        """Record one step's outputs from the engine."""
        now, tokens = time.monotonic(), 0
        for output in outputs:
            if (timer := self._timers.get(output.id)) is None:
                continue
            if output.token >= 0:
                tokens += 1
                if timer.prompt_tokens:
                    self._time_to_first_token.observe(now - timer.since)
                    self._prompted.inc(timer.prompt_tokens)
                    self._cached.inc(output.cached_tokens)
                else:
                    self._inter_token_latency.observe(now - timer.since)
                timer.since, timer.prompt_tokens = now, 0
            if output.finish:
                del self._timers[output.id]
                self._ended.labels(output.finish).inc()
        self._generated.inc(tokens)

    def read(self) -> MetricsReport:
        return MetricsReport(list(self._registry.collect()))
