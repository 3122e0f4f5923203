"""Compares Polyrank's throughput with llama.cpp's server and PEFT on workload W.

Every round runs every case, and ratios are taken within a round, so that drift in the machine's
speed affects both sides alike.
"""

import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch

from cluster.logs import logger
from deploy.bench.bare import bare_engine
from deploy.bench.ceiling import Machine
from deploy.bench.load import Run
from deploy.bench.server import BenchServer, polyrank_server
from deploy.bench.traffic import BenchRequest, Traffic
from deploy.bench.workload import ADAPTERS, RANKS, write_adapters
from worker.config import Device, EngineConfig
from worker.models.files import fetch_weights, locate
from worker.rank_plan import RankPlan

# A system under test: takes the requests and the number of concurrent clients.
System = Callable[[list[BenchRequest], int], Run]

OURS, BARE, LLAMA, PEFT = "Polyrank", "Polyrank, no Ray or HTTP", "llama-server", "PEFT"
CEILING = "Ceiling"
WORKLOADS = {
    "32 adapters": Traffic(),
    "Base only": Traffic(),
    "One stream": Traffic(requests=len(RANKS), concurrency=1),
}
MIXED, BASE, SINGLE = WORKLOADS


class Case(NamedTuple):
    system: str
    workload: str


# The cases run in this order, which keeps the two sides of each ratio close in time.
CASES = {
    "peft": Case(PEFT, MIXED),
    "llama": Case(LLAMA, MIXED),
    "engine": Case(BARE, MIXED),
    "adapters": Case(OURS, MIXED),
    "base": Case(OURS, BASE),
    "single": Case(OURS, SINGLE),
    "llama_single": Case(LLAMA, SINGLE),
    "llama_base": Case(LLAMA, BASE),
}


def compare(model: str, rounds: int, stream: bool, peft: bool, llama: str | None) -> dict[str, Any]:
    """Run the comparison, and return the results that `--json` saves.

    `peft` says whether to include PEFT. `llama` is the `llama-server` program, or `None` to leave
    it out. Raises `ValueError` if a request fails.
    """
    fetch_weights(model)
    device: Device = "cuda" if torch.cuda.is_available() else "cpu"
    # Greedy answers to random prompts repeat themselves, so drafts would flatter the engine.
    config = EngineConfig(str(locate(model).absolute()), device, speculation="off")
    rank_plan, rng = RankPlan(config), random.Random(0)
    vocabulary = rank_plan.spec.vocabulary.width
    runs: dict[str, list[Run]] = defaultdict(list)
    machines, memory = list[Machine](), list[int]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-bench-")))
        adapters, systems = write_adapters(rank_plan, folder), dict[str, System]()
        if llama:
            from deploy.bench.llama_server import llama_server

            endpoint = stack.enter_context(llama_server(llama, model, folder))
            systems[LLAMA] = partial(endpoint.run, stream=stream)
        if peft:
            from deploy.bench.peft_batch import MixedBatch

            systems[PEFT] = MixedBatch(model, folder).run
        if not config.on_gpu:  # on a GPU, the server's arena leaves no room for a second engine
            systems[BARE] = stack.enter_context(bare_engine(config, adapters))
        for system in systems.values():
            _load_adapters(system)
        ours = partial(_our_server, model, folder, stream, memory)
        cases = [key for key, case in CASES.items() if case.system in {OURS, *systems}]
        for number in range(1, rounds + 1):
            machines += [] if config.on_gpu else [Machine.measure()]
            for name, keys in groupby(cases, key=lambda key: CASES[key].system):
                with ours() if name == OURS else nullcontext(systems[name]) as system:
                    for key in keys:
                        workload = CASES[key].workload
                        traffic = replace(WORKLOADS[workload], vocabulary=vocabulary)
                        calls = traffic.calls([model] if workload == BASE else ADAPTERS, rng)
                        runs[key].append(system(calls, traffic.clients).checked())
                        rate = runs[key][-1].tokens_per_second
                        logger.info("Round %d, %s, %s: %.1f tokens/s", number, name, workload, rate)
    about = {"version": 1, "model": model, "stream": stream, "peak_resident_bytes": max(memory)}
    return about | _figures(runs) | (_ceilings(machines, rank_plan) if machines else {})


def _figures(runs: dict[str, list[Run]]) -> dict[str, Any]:
    """Each case's throughput in each round, and the median ratios between cases."""
    rates = {key: [run.tokens_per_second for run in rounds] for key, rounds in runs.items()}

    def ratio(ours: str, theirs: str) -> float:
        return median(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))

    return {
        "tokens_per_second": rates,
        "adapters_over": {k: ratio("adapters", k) for k in ("base", "peft") if k in rates},
        "polyrank_over": {
            key: ratio(ours, key)
            for key in rates
            for ours, case in CASES.items()
            if case == (OURS, CASES[key].workload) and key != ours
        },
        "runs": {key: [run.figures() for run in rounds] for key, rounds in runs.items()},
    }


def _ceilings(machines: list[Machine], rank_plan: RankPlan) -> dict[str, Any]:
    """The roofline bound for each workload, from the best rates measured in any round."""
    best = Machine(*map(max, zip(*machines, strict=True)))
    ceilings = {
        name: best.tokens_per_second(rank_plan.spec, traffic, 0 if name == BASE else mean(RANKS))
        for name, traffic in WORKLOADS.items()
    }
    return {"machine": best._asdict(), "ceiling": ceilings}


def _load_adapters(system: System) -> None:
    """Send one short request to each adapter, so that all are loaded before timing starts."""
    system([BenchRequest(name, [0], 1) for name in ADAPTERS], len(ADAPTERS)).checked()


@contextmanager
def _our_server(model: str, adapters: Path, stream: bool, memory: list[int]) -> Iterator[System]:
    """Start a Polyrank server for one round's Polyrank cases, and stop it afterwards.

    An idle Ray would slow down the other systems, and a paused one loses its replicas.
    """
    with polyrank_server(model, "--lora-dir", str(adapters), "--speculation", "off") as server:
        _load_adapters(system := partial(_run_sampling_memory, server, stream, memory))
        yield system


def _run_sampling_memory(
    server: BenchServer, stream: bool, memory: list[int], calls: list[BenchRequest], clients: int
) -> Run:
    """Run the requests, appending the server's resident bytes to `memory` every 5 seconds."""
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(server.endpoint.run, calls, clients, stream)
        while not run.done():
            memory.append(server.resident_bytes())
            wait([run], timeout=5)
        return run.result()
