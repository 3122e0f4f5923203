"""What a benchmark asks for, and when."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, cycle
from typing import Literal, NamedTuple

Popularity = Literal["in-turn", "uniform", "zipf", "shifting"]

SHIFTS = 4  # times in a run that shifting popularity is dealt out


class BenchRequest(NamedTuple):
    model: str
    prompt: list[int]
    tokens: int
    due: float = 0  # seconds after the start


@dataclass(frozen=True)
class Traffic:
    """The defaults are workload W's."""

    requests: int = 64
    concurrency: int = 32  # unless there is a rate
    rate: float | None = None  # requests a second, whether or not the earlier ones are answered
    cv: float = 1  # of the gaps between them. 1 is Poisson
    popularity: Popularity = "in-turn"
    prompt_tokens: int = 64
    output_tokens: int = 64
    vocabulary: int = 10_000

    @property
    def clients(self) -> int:
        return self.requests if self.rate else self.concurrency

    def calls(self, models: list[str], draw: random.Random) -> list[BenchRequest]:
        """Each has a random prompt, so that none gains from a prefix cache."""
        names, due, calls = self._names(models, draw), 0.0, []
        for _ in range(self.requests):
            prompt = draw.choices(range(self.vocabulary), k=self.prompt_tokens)
            calls.append(BenchRequest(next(names), prompt, self.output_tokens, due))
            if self.rate:
                due += draw.gammavariate(self.cv**-2, self.cv**2 / self.rate)
        return calls

    def _names(self, models: list[str], draw: random.Random) -> Iterator[str]:
        if self.popularity == "in-turn":
            yield from cycle(models)
        exponent, ranked = self.popularity != "uniform", list(models)
        weights = list(accumulate(rank**-exponent for rank in range(1, len(models) + 1)))
        while True:
            yield from draw.choices(ranked, cum_weights=weights, k=-(-self.requests // SHIFTS))
            if self.popularity == "shifting":
                draw.shuffle(ranked)
