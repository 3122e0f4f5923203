"""Finds the highest request rate that each routing policy sustains on a simulated cluster."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from benchmarks.placement.baselines import BoundedHashing, CacheAware, PrefixScore, StickyLru
from benchmarks.placement.simulator import SimCluster
from benchmarks.placement.workload import Scenario, arrivals
from cluster.control.routing import ByPlacement, LeastLoaded, Router
from worker.config import EngineConfig

logger = logging.getLogger("polyrank")

PRECISION = 1.01  # the search for the highest rate stops when its bounds are within this ratio


class Outcome(NamedTuple):
    rate: float  # requests per second
    p99_s: float  # infinite if the run was cut short because it had missed the limit
    loads: float = math.nan  # adapter loads per request
    cached: float = math.nan  # the fraction of prompt tokens that were skipped


class Policy(NamedTuple):
    name: str
    router: Callable[[], Router]
    planned: bool = False  # whether the placement controller runs


OURS = Policy("Polyrank", partial(ByPlacement, EngineConfig.max_num_seqs), planned=True)
LEAST_LOADED = Policy("Least loaded", LeastLoaded)
# Each rival's tunings. The likely best are first, since a worse one then takes only one run.
RIVALS = [
    [LEAST_LOADED],
    [
        Policy(f"Bounded hashing, factor {factor}", partial(BoundedHashing, factor))
        for factor in (1.25, 1.5, 1.1, 2, 1.05, 3)
    ],
    [
        Policy(f"Sticky LRU, {most} ongoing", partial(StickyLru, most))
        for most in (128, 96, 192, 64, 256, 48, 32, 24, 16)
    ],
    [
        Policy(f"Cache-aware, gap {gap}, {size} prompts", partial(CacheAware, gap, size))
        for gap in (64, 128, 32, 256, 16)
        for size in (64, 256)
    ],
    [
        Policy(f"Prefix score, weight {weight}, {size} prompts", partial(PrefixScore, weight, size))
        for weight in (64, 32, 128, 16, 8)
        for size in (64, 256)
    ],
]


def best_tuning(
    scenario: Scenario, tunings: Iterable[Policy], guess: float
) -> tuple[Policy, Outcome]:
    """The tuning that sustains the highest rate."""
    best, *others = tunings
    outcome = highest_rate(scenario, best, guess)
    for policy in others:
        trial = simulate(scenario, policy, outcome.rate * PRECISION)
        if trial.p99_s <= scenario.p99_s:
            best, outcome = policy, highest_rate(scenario, policy, trial.rate * PRECISION, trial)
    logger.info("%s sustains %.1f requests/s", best.name, outcome.rate)
    return best, outcome


def highest_rate(
    scenario: Scenario, policy: Policy, guess: float, passed: Outcome | None = None
) -> Outcome:
    """Search from `guess` for the highest rate at which the P99 latency is within the limit.

    `passed` is a run at a lower rate that is known to be within it.
    """
    rate, failed, stride = guess, math.inf, PRECISION**2
    while not passed or failed > passed.rate * PRECISION * 1.001:
        if rate < guess / 100:
            raise ValueError(f"{policy.name} keeps P99 within {scenario.p99_s:g} s at no rate")
        outcome = simulate(scenario, policy, rate)
        if outcome.p99_s <= scenario.p99_s:
            passed = outcome
        else:
            failed = rate
        if passed:
            rate = min(passed.rate * stride, math.sqrt(passed.rate * failed))
        else:
            rate /= stride
        stride = min(stride**2, 2)
    return passed


def simulate(scenario: Scenario, policy: Policy, rate: float) -> Outcome:
    """Run the scenario at `rate` requests a second. Every policy gets the same requests."""
    size = scenario.replicas - scenario.joining
    cluster = SimCluster(scenario.machine, size, policy.router(), policy.planned)
    clock, replicas = cluster.clock, cluster.replicas.values()
    measured = range(scenario.warm_up, scenario.warm_up + scenario.measured)
    latencies, late, marks = list[float](), list[int](), list[tuple[int, int, int]]()

    def answered(serial: int, asked: float) -> None:
        if serial in measured:
            latencies.append(clock.now - asked)
            if latencies[-1] > scenario.p99_s:
                late.append(serial)

    for serial, arrival in enumerate(arrivals(scenario)):
        clock.run_to(arrival.time / rate)
        if serial == scenario.warm_up // 2:
            cluster.grow_to(scenario.replicas)
        if serial in (measured.start, measured.stop):
            prompts, cached = zip(
                *((r.prompt_tokens, r.cached_tokens) for r in replicas), strict=True
            )
            marks.append((cluster.loads, sum(prompts), sum(cached)))
        # By Little's law, with so many open requests even the mean latency is far over the limit.
        is_overloaded = len(cluster.dispatcher.inflight_requests) > 2 * rate * scenario.p99_s + 20
        if is_overloaded or len(late) > len(measured) // 100:
            return Outcome(rate, math.inf)
        if len(latencies) == len(measured) and len(marks) == 2:
            break
        cluster.ask(arrival.request(str(serial)), partial(answered, serial, clock.now))
    clock.run_to(clock.now + scenario.p99_s * (len(latencies) < len(measured)))
    latencies += [math.inf] * (len(measured) - len(latencies))
    loads, prompt_tokens, cached_tokens = (b - a for a, b in zip(*marks, strict=True))
    p99 = sorted(latencies)[-1 - len(measured) // 100]
    return Outcome(rate, p99, loads / len(measured), cached_tokens / prompt_tokens)
