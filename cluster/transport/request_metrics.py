"""What a replica counts of its requests. Ingresses count nothing, so each can report it all."""

import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from cluster.control.messages import MetricsReport
from worker.messages import Abort, AdapterAssignment, EngineCoreOutput, Request

SECONDS = [round(0.002 * 2 ** (step / 2), 4) for step in range(34)]  # from 2 ms to 3 minutes
ENDINGS = "stop", "length", "error", "full", "abort"


@dataclass(slots=True)
class _Timer:
    since: float
    prompt_tokens: int  # until its first token


class RequestMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._watches: dict[str, _Timer] = {}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"polyrank_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"polyrank_{name}_seconds", meaning, buckets=SECONDS, registry=registry
            )

        self._first = seconds("time_to_first_token", "From reaching a replica to the first token.")
        self._next = seconds("inter_token_latency", "From one token of a sequence to the next.")
        self._prompted = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = counter("cached_tokens", "Prompt tokens that the prefix cache held.")
        self._generated = counter("generated_tokens", "Output tokens.")
        self._failovers = counter("failovers", "Sequences taken over from a lost replica.")
        self._ended = counter("sequences", "Sequences that have ended.", "ending")
        for ending in ENDINGS:  # a series that appears with its first count hides that count
            self._ended.labels(ending)

    def sent(self, message: Request | Abort | AdapterAssignment) -> None:
        if isinstance(message, Request):
            length = len(message.prompt) + len(message.output)
            self._watches[message.id] = _Timer(time.monotonic(), length)
            self._failovers.inc(message.failed_over)
        elif isinstance(message, Abort) and message.id in self._watches:
            del self._watches[message.id]
            self._ended.labels("abort").inc()

    def received(self, outputs: list[EngineCoreOutput]) -> None:
        now, tokens = time.monotonic(), 0
        for output in outputs:
            if (watch := self._watches.get(output.id)) is None:
                continue
            if output.token >= 0:
                tokens += 1
                (self._first if watch.prompt_tokens else self._next).observe(now - watch.since)
                if watch.prompt_tokens:
                    self._prompted.inc(watch.prompt_tokens)
                    self._cached.inc(output.cached_tokens)
                watch.since, watch.prompt_tokens = now, 0
            if output.finish:
                del self._watches[output.id]
                self._ended.labels(output.finish).inc()
        self._generated.inc(tokens)

    def read(self) -> MetricsReport:
        return MetricsReport(list(self._registry.collect()))
