"""Generates a benchmark's requests: their adapters, prompts and arrival times."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, cycle
from typing import Literal, NamedTuple

Popularity = Literal["in-turn", "uniform", "zipf", "shifting"]

SHIFTS = 4  # with "shifting" popularity, the number of different adapter rankings in a run


class BenchRequest(NamedTuple):
    model: str
    prompt: list[int]
    tokens: int  # output tokens to generate
    due: float = 0  # when to send the request, in seconds after the run starts


@dataclass(frozen=True)
class Traffic:
    """The shape of a load. The defaults are those of workload W (see docs/performance.md)."""

    requests: int = 64
    concurrency: int = 32  # requests in flight (closed loop); ignored if `rate` is set
    rate: float | None = None  # requests per second, sent without waiting for responses (open loop)
    cv: float = 1  # coefficient of variation of the inter-arrival times; 1 is Poisson
    popularity: Popularity = "in-turn"
    prompt_tokens: int = 64
    output_tokens: int = 64
    vocabulary: int = 10_000  # prompts are random token ids below this value

    @property
    def clients(self) -> int:
        return self.requests if self.rate else self.concurrency

    def calls(self, models: list[str], draw: random.Random) -> list[BenchRequest]:
        """Generate the requests. Prompts are random, so that none benefits from a prefix cache."""
        names, due, calls = self._names(models, draw), 0.0, []
        for _ in range(self.requests):
            prompt = draw.choices(range(self.vocabulary), k=self.prompt_tokens)
            calls.append(BenchRequest(next(names), prompt, self.output_tokens, due))
            if self.rate:
                due += draw.gammavariate(self.cv**-2, self.cv**2 / self.rate)
        return calls

    def _names(self, models: list[str], draw: random.Random) -> Iterator[str]:
        """An endless sequence of model names, chosen according to `popularity`."""
        if self.popularity == "in-turn":
            yield from cycle(models)
        exponent, ranked = self.popularity != "uniform", list(models)
        weights = list(accumulate(rank**-exponent for rank in range(1, len(models) + 1)))
        while True:
            yield from draw.choices(ranked, cum_weights=weights, k=-(-self.requests // SHIFTS))
            if self.popularity == "shifting":
                draw.shuffle(ranked)
