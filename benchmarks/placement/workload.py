"""Workload P: the clusters and the traffic on which routing policies are compared."""

import random
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from benchmarks.placement.costs import FITTED, Costs
from benchmarks.placement.hardware import LLAMA_8B, LLAMA_70B, Gpu
from benchmarks.placement.replica import Machine
from worker.messages import Adapter, Request, SamplingParams

TURN_GAP = 750  # a chat's next turn comes this many requests after its last one


@dataclass(frozen=True)
class Scenario:
    """Poisson arrivals, for adapters whose Zipf popularity changes its ranking over time."""

    machine: Machine
    p99_s: float  # limit on the P99 end-to-end latency
    replicas: int = 8
    adapters: int = 2000
    zipf: float = 1.0  # exponent of the popularity distribution
    shift_every: int = 5000  # requests between changes of the ranking
    shifted: float = 0.1  # fraction of the adapters that swap popularity at each change
    system_tokens: tuple[int, int] = (500, 2000)  # the range of an adapter's system prompt
    tokens: tuple[int, int] = (8, 511)  # of a question, and of an answer, as in S-LoRA's trace
    follow_ups: float = 0  # fraction of the requests that continue a chat
    surge: float = 0  # fraction of the later half of the measured requests that one adapter takes
    joining: int = 0  # replicas that join halfway through the warm-up, as the rate rises to match
    warm_up: int = 8000  # requests
    measured: int = 12_000
    seed: int = 0


class Arrival(NamedTuple):
    time: float  # at one request a second
    adapter: Adapter
    system_tokens: int
    conversation: int
    prompt_tokens: int  # after the system prompt
    sampling: SamplingParams

    def request(self, name: str) -> Request:
        prompt = [0] * self.system_tokens + [self.conversation] * self.prompt_tokens
        return Request(name, prompt, self.adapter, self.sampling)


@lru_cache(1)
def arrivals(scenario: Scenario) -> list[Arrival]:
    """The warm-up, the measured requests, and a quarter as many to keep up the load meanwhile."""
    rng, sizes = random.Random(scenario.seed), scenario.machine.costs.pages_by_rank
    ranked = [
        (Adapter(str(n), "", rng.choice(sizes)), rng.randint(*scenario.system_tokens))
        for n in range(scenario.adapters)
    ]
    weights = list(accumulate(rank**-scenario.zipf for rank in range(1, len(ranked) + 1)))
    surging, surge_start = ranked[-1], scenario.warm_up + scenario.measured // 2
    time, trace = 0.0, list[Arrival]()
    for serial in range(1, scenario.warm_up + scenario.measured * 5 // 4):
        if serial % scenario.shift_every == 0:
            places = rng.sample(range(len(ranked)), int(scenario.shifted * len(ranked)))
            for one, other in zip(places[::2], places[1::2], strict=False):
                ranked[one], ranked[other] = ranked[other], ranked[one]
        is_early = serial <= scenario.warm_up // 2
        time += rng.expovariate(1 - is_early * scenario.joining / scenario.replicas)
        ((adapter, system),) = rng.choices(ranked, cum_weights=weights)
        if rng.random() < scenario.surge and serial > surge_start:
            adapter, system = surging
        conversation, question = serial, rng.randint(*scenario.tokens)
        if rng.random() < scenario.follow_ups and serial > TURN_GAP:
            _, adapter, system, conversation, asked, answered = trace[-TURN_GAP]
            question += asked + answered.max_tokens
        sampling = SamplingParams(rng.randint(*scenario.tokens))
        trace.append(Arrival(time, adapter, system, conversation, question, sampling))
    return trace


def pooled(scenario: Scenario, unlimited_memory: bool) -> Scenario:
    """A GPU scenario with its replicas as one: perfect balance, and one copy of everything.

    With unlimited memory, each system prompt is also computed only once. That is an upper bound
    for any policy that does not know an answer's length.
    """
    machine, count = scenario.machine, scenario.replicas
    assert isinstance(machine.costs, Gpu)
    pages = 10**9 if unlimited_memory else machine.pages * count
    seats = max(machine.max_num_seqs * count, scenario.adapters)
    whole = Machine(machine.costs.pooled(count), pages, 0, seats, machine.token_budget * count)
    return replace(scenario, machine=whole, replicas=1)


def _machine(gpu: Gpu) -> Machine:
    return Machine(gpu, gpu.arena_bytes // gpu.page_bytes, gpu.host_bytes // gpu.page_bytes)


# The limits on latency are about 20 and 40 ms a token for the longest answers.
P_8B, P_70B = Scenario(_machine(LLAMA_8B), 10), Scenario(_machine(LLAMA_70B), 20)
# SmolLM2-135M on one core, with the default arena.
_CPU = Machine(Costs.read(FITTED), 5825, token_budget=512)
_SMALL = replace(P_8B, replicas=4, adapters=200, warm_up=3000, measured=6000)
SCENARIOS = {
    "8b": P_8B,
    "70b": P_70B,
    # The others are not workload P. They hold what its steady traffic does not show.
    "surge": replace(_SMALL, replicas=8, surge=0.5),
    "join": replace(_SMALL, joining=2),
    "chat": replace(_SMALL, adapters=16, follow_ups=0.6),
    "pair": replace(_SMALL, replicas=2, adapters=500),
    "cpu": Scenario(
        _CPU, 20, 4, 625, system_tokens=(0, 0), tokens=(32, 96), warm_up=1000, measured=3000
    ),
}
