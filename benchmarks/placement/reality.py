"""Validates the simulator: runs one load on two real replicas with small arenas, and simulated."""

import random
import tempfile
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from benchmarks.placement.costs import Costs
from benchmarks.placement.replica import Machine
from benchmarks.placement.scale import LEAST_LOADED, OURS
from benchmarks.placement.simulator import SimCluster
from cluster.config import Routing
from deploy.bench.server import polyrank_server
from deploy.bench.traffic import BenchRequest, Traffic
from deploy.bench.workload import ADAPTERS, write_adapters
from worker.config import EngineConfig
from worker.messages import Adapter, Request, SamplingParams
from worker.rank_plan import RankPlan

REPLICAS, CLIENTS = 2, 16
WARM_UP, REQUESTS = 48, 128
# Each replica's arena, as a fraction of the adapters' total pages. Adapters may fill only part of
# an arena, so one replica holds about two thirds of them.
ARENA = 0.85


class CheckResult(NamedTuple):
    tokens_per_second: float
    loads: int  # adapter loads on all replicas, after the warm-up


def measure(model: str, costs: Costs, routing: Routing) -> CheckResult:
    """Run the load on a real server."""
    rank_plan = RankPlan(EngineConfig(model))
    with tempfile.TemporaryDirectory(prefix="polyrank-bench-") as folder:
        write_adapters(rank_plan, Path(folder))
        with polyrank_server(
            model, "--lora-dir", folder, "--replicas", str(REPLICAS), "--routing", routing,
            "--cache-memory", str(_pages(costs) * rank_plan.page_bytes), "--host-cache-memory", "0",
            "--speculation", "off",
        ) as server:  # fmt: skip

            def loads() -> list[int]:
                return [r["adapter_loads"] for r in server.endpoint.get("/v1/cluster")["replicas"]]

            while len(loads()) < REPLICAS:
                time.sleep(1)
            warm_up, calls = _calls()
            server.endpoint.run(warm_up, CLIENTS, stream=False).checked()
            before = sum(loads())
            run = server.endpoint.run(calls, CLIENTS, stream=False).checked()
            return CheckResult(run.tokens_per_second, sum(loads()) - before)


def predict(costs: Costs, routing: Routing) -> CheckResult:
    """Run the same load in the simulator."""
    policy, sizes = OURS if routing == "placement" else LEAST_LOADED, costs.pages_by_rank
    machine = Machine(costs, _pages(costs), token_budget=512)
    cluster = SimCluster(machine, REPLICAS, policy.router(), policy.planned)
    clock, serials = cluster.clock, count(1)
    adapters = {name: Adapter(name, "", sizes[n % len(sizes)]) for n, name in enumerate(ADAPTERS)}

    def run(calls: list[BenchRequest]) -> CheckResult:
        left, start, loads = calls[::-1], clock.now, cluster.loads

        def ask() -> None:
            if left:
                name, prompt, tokens, _ = left.pop()
                serial, sampling = next(serials), SamplingParams(tokens)
                request = Request(str(serial), [serial] * len(prompt), adapters[name], sampling)
                cluster.ask(request, ask)

        for _ in range(CLIENTS):
            ask()
        while left or cluster.dispatcher.inflight_requests:
            clock.run_to(clock.now + 0.01)
        rate = sum(call.tokens for call in calls) / (clock.now - start)
        return CheckResult(rate, cluster.loads - loads)

    return [run(calls) for calls in _calls()][-1]


def _pages(costs: Costs) -> int:
    return int(ARENA * len(ADAPTERS) * sum(costs.pages_by_rank) / len(costs.pages_by_rank))


def _calls() -> list[list[BenchRequest]]:
    """The warm-up requests and the measured requests. They are the same on every call."""
    rng, traffic = random.Random(0), Traffic(popularity="uniform", vocabulary=256)
    return [replace(traffic, requests=n).calls(ADAPTERS, rng) for n in (WARM_UP, REQUESTS)]
