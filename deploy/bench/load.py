"""Sending calls, and the figures of their answers."""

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
    """One answer, as its client saw it."""

    asked: float
    chunks: list[float] = field(default_factory=list)  # when each came, if it was streamed
    tokens: int = 0
    error: str = ""


Ask = Callable[[BenchRequest, Timing], Awaitable[None]]


@dataclass(frozen=True)
class Run:
    seconds: float
    timings: list[Timing]

    @property
    def tokens_per_second(self) -> float:
        """Of output, with the time for prompts included."""
        return sum(timing.tokens for timing in self.timings) / self.seconds

    @property
    def errors(self) -> Counter[str]:
        return Counter(timing.error for timing in self.timings if timing.error)

    @property
    def latencies(self) -> dict[str, list[float]]:
        streams = [timing for timing in self.timings if timing.chunks]
        return {
            "time_to_first_token": [timing.chunks[0] - timing.asked for timing in streams],
            "inter_token_latency": [b - a for own in streams for a, b in pairwise(own.chunks)],
        }

    def figures(self) -> dict[str, Any]:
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
        if self.errors:
            raise ValueError(f"a request failed: {min(self.errors)}")
        return self


async def drive(ask: Ask, calls: list[BenchRequest], clients: int) -> Run:
    """Each client takes the next call once it is free, and sends it when it is due."""
    start, queue, timings = time.perf_counter(), iter(calls), []

    async def client() -> None:
        for call in queue:
            due = start + call.due
            await asyncio.sleep(due - time.perf_counter())
            # From when it was due, so that a generator which falls behind hides no delay.
            timings.append(timing := Timing(due if call.due else time.perf_counter()))
            await ask(call, timing)
            if timing.tokens != call.tokens and not timing.error:
                timing.error = f"the answer did not have its {call.tokens} tokens"

    await asyncio.gather(*(client() for _ in range(clients)))
    return Run(time.perf_counter() - start, timings)
