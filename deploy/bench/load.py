"""The load generator: sends requests from concurrent clients, and summarizes their timings."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from deploy.bench.traffic import BenchRequest


@dataclass
class Timing:
    """The client's measurements of one request. Times are `time.perf_counter` values."""

    asked: float  # when the request was sent, or was due to be
    chunks: list[float] = field(default_factory=list)  # arrival time of each streamed chunk
    tokens: int = 0
    error: str = ""


# Sends one request, and fills in its `Timing`.
Ask = Callable[[BenchRequest, Timing], Awaitable[None]]


@dataclass(frozen=True)
class Run:
    """The result of one load test: its duration and the timing of each request."""

    seconds: float
    timings: list[Timing]

    @property
    def tokens_per_second(self) -> float:
        """Output tokens per second over the whole run, prefill time included."""
        return sum(timing.tokens for timing in self.timings) / self.seconds

    @property
    def errors(self) -> Counter[str]:
        return Counter(timing.error for timing in self.timings if timing.error)

    @property
    def latencies(self) -> dict[str, list[float]]:
        """Latency samples in seconds. Only streamed requests have any."""
        streams = [timing for timing in self.timings if timing.chunks]
        return {
            "time_to_first_token": [timing.chunks[0] - timing.asked for timing in streams],
            "inter_token_latency": [
                b - a for stream in streams for a, b in pairwise(stream.chunks)
            ],
        }

    def figures(self) -> dict[str, Any]:
        """The summary that `--json` saves: throughput, errors, and P50 and P99 latencies."""
        answered = len(self.timings) - self.errors.total()
        return {
            "seconds": self.seconds,
            "requests_per_second": answered / self.seconds,
            "tokens_per_second": self.tokens_per_second,
            "errors": dict(self.errors),
        } | {
            name: {f"p{share}": float(np.percentile(values, share)) for share in (50, 99)}
            for name, values in self.latencies.items()
            if values
        }

    def checked(self) -> "Run":
        """Return this run, or raise `ValueError` if any request failed."""
        if self.errors:
            raise ValueError(f"a request failed: {min(self.errors)}")
        return self


async def drive(ask: Ask, calls: list[BenchRequest], clients: int) -> Run:
    """Send `calls` through `ask`, with at most `clients` in flight.

    A free client takes the next request and waits until it is due. A response with the wrong number
    of tokens counts as an error.
    """
    start, queue, timings = time.perf_counter(), iter(calls), []

    async def client() -> None:
        for call in queue:
            due = start + call.due
            await asyncio.sleep(due - time.perf_counter())
            # Measure from the due time, not the send time, so that a load generator that falls
            # behind does not hide the delay (coordinated omission).
            timings.append(timing := Timing(due if call.due else time.perf_counter()))
            await ask(call, timing)
            if timing.tokens != call.tokens and not timing.error:
                timing.error = f"the answer did not have its {call.tokens} tokens"

    await asyncio.gather(*(client() for _ in range(clients)))
    return Run(time.perf_counter() - start, timings)
