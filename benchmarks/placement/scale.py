"""Finds the highest request rate that each routing policy sustains on a simulated cluster.

Adapter popularity follows a Zipf distribution whose ranking changes over time.
"""

import logging
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple

from benchmarks.placement.baselines import BoundedHashing, StickyLru
from benchmarks.placement.costs import Costs
from benchmarks.placement.simulator import MAX_NUM_SEQS, SimCluster
from cluster.control.routing import ByPlacement, LeastLoaded, Router
from worker.messages import Adapter, Request, SamplingParams

logger = logging.getLogger("polyrank")

OURS = "Polyrank"
PRECISION = 1.01  # the search for the highest rate stops when its bounds are within this ratio


@dataclass(frozen=True)
class Scenario:
    costs: Costs
    p99_s: float  # limit on the P99 end-to-end latency, in seconds
    replicas: int = 64
    pages: int = 5825  # pages in each replica's arena: the default on a CPU, for SmolLM2-135M
    adapters: int = 10_000
    zipf: float = 1.0  # exponent of the popularity distribution
    shift_s: float = 60  # seconds between changes of the popularity ranking
    shifted: float = 0.1  # fraction of the adapters that swap popularity at each change
    warm_up_s: float = 300
    measured_s: float = 300


class ScaleResult(NamedTuple):
    rate: float  # requests per second
    p99_s: float  # infinite if the cluster was overloaded
    loads: float  # adapter loads per request
    first_uses: float  # first uses of an adapter per request: loads that no policy can avoid
    slowest_round_s: float  # real time of the controller's slowest planning round


class Policy(NamedTuple):
    name: str
    tuning: str
    router: Callable[[], Router]


def policies() -> Iterator[Policy]:
    yield Policy("Least loaded", "", LeastLoaded)
    for factor in 1.1, 1.05, 1.15, 1.25, 1.5, 2:
        yield Policy("Bounded-load hashing", f"factor {factor}", partial(BoundedHashing, factor))
    for most in 24, 20, 28, 22, 26, 16, 32, 12, 40, 8, 48, 64:
        yield Policy("Sticky LRU", f"{most} ongoing", partial(StickyLru, most))
    yield Policy(OURS, "", partial(ByPlacement, MAX_NUM_SEQS))


def best_tunings(scenario: Scenario) -> dict[str, tuple[Policy, ScaleResult]]:
    """For each kind of policy, the tuning that sustains the highest rate."""
    best: dict[str, tuple[Policy, ScaleResult]] = {}
    for policy in policies():
        if policy.name in best:
            outcome = highest_rate(scenario, policy, best[policy.name][1].rate * PRECISION)
        else:  # the other policies' best rate is only a starting point for the search
            known = max((outcome.rate for _, outcome in best.values()), default=None)
            outcome = highest_rate(scenario, policy, known) or highest_rate(scenario, policy, None)
        if outcome:
            best[policy.name] = policy, outcome
            logger.info("%s %s sustains %.1f requests/s", *policy[:2], outcome.rate)
    return best


def highest_rate(scenario: Scenario, policy: Policy, least: float | None) -> ScaleResult | None:
    """Search for the highest request rate at which the P99 latency is within the limit.

    The search starts at `least`, or at a low rate if that is `None`. Returns `None` if the starting
    rate already exceeds the limit.
    """
    costs = scenario.costs
    # An upper bound: the rate if an average request cost only its 64 prompt and 64 output tokens.
    high = scenario.replicas / (64 * (costs.decode_row + costs.prompt_row))
    best = simulate(scenario, policy, least or high / 20)
    if best.p99_s > scenario.p99_s:
        return None
    # From a known rate, begin with small steps, since another tuning is seldom much better.
    stride = 0.02 * least if least else high
    while high > best.rate * PRECISION:
        outcome = simulate(scenario, policy, min(best.rate + stride, (best.rate + high) / 2))
        stride *= 2
        if outcome.p99_s > scenario.p99_s:
            high = outcome.rate
        else:
            best = outcome
    return best


def simulate(scenario: Scenario, policy: Policy, rate: float) -> ScaleResult:
    """Simulate Poisson arrivals at `rate` per second. Every policy gets the same requests."""
    cluster = SimCluster(
        scenario.costs, scenario.replicas, scenario.pages, policy.router(), policy.name == OURS
    )
    start, end = scenario.warm_up_s, scenario.warm_up_s + scenario.measured_s
    latencies: dict[str, float] = {}
    seen, marks = set[str | None](), list[tuple[int, int]]()

    def arrive() -> None:
        (gap, request), asked = next(requests), cluster.now

        def answered() -> None:
            if request.id in latencies:
                latencies[request.id] = cluster.now - asked

        if start <= asked < end:
            latencies[request.id] = math.inf
        seen.add(request.digest)
        cluster.ask(request, answered)
        cluster.after(gap, arrive)

    requests = _requests(scenario, rate)
    cluster.after(0, arrive)
    for moment in start, end:
        cluster.after(moment, lambda: marks.append((cluster.loads, len(seen))))
    # Stop early above this many in-flight requests: by Little's law, even the mean latency is then
    # over the limit.
    max_inflight = 1.2 * rate * scenario.p99_s + 20
    inflight_requests, last = cluster.dispatcher.inflight_requests, end + 1.1 * scenario.p99_s
    cluster.run(until=lambda: cluster.now > last or len(inflight_requests) > max_inflight)
    if len(inflight_requests) > max_inflight:
        return ScaleResult(rate, math.inf, math.nan, math.nan, cluster.slowest_round)
    p99 = sorted(latencies.values())[int(0.99 * len(latencies))]
    loads, first_uses = ((b - a) / len(latencies) for a, b in zip(*marks, strict=True))
    return ScaleResult(rate, p99, loads, first_uses, cluster.slowest_round)


def without_adapters(scenario: Scenario) -> Scenario:
    """The scenario with adapters free to read and to load: an upper bound for any placement."""
    return replace(scenario, costs=scenario.costs._replace(adapter_page=0, load=0, load_page=0))


def _requests(scenario: Scenario, rate: float) -> Iterator[tuple[float, Request]]:
    """Yield (seconds until the next arrival, request). Prompts and outputs have 32 to 96 tokens."""
    rng, shift_rng, sizes = random.Random(0), random.Random(1), scenario.costs.pages_by_rank
    ranked = [Adapter(str(n), "", sizes[n % len(sizes)]) for n in range(scenario.adapters)]
    weights = list(accumulate(rank**-scenario.zipf for rank in range(1, len(ranked) + 1)))
    now, next_shift = 0.0, scenario.shift_s
    for serial in count():
        if now >= next_shift:
            next_shift += scenario.shift_s
            places = shift_rng.sample(range(len(ranked)), int(scenario.shifted * len(ranked)))
            for one, other in zip(places[::2], places[1::2], strict=False):
                ranked[one], ranked[other] = ranked[other], ranked[one]
        (adapter,), gap = rng.choices(ranked, cum_weights=weights), rng.expovariate(rate)
        prompt, sampling = [0] * rng.randint(32, 96), SamplingParams(rng.randint(32, 96))
        yield gap, Request(str(serial), prompt, adapter, sampling)
        now += gap
