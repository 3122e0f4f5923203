"""Our server beside its peers: interleaved rounds of each case, and their ratios."""

import logging
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch

from deploy.bench.bare import bare_engine
from deploy.bench.ceiling import Machine
from deploy.bench.load import Run
from deploy.bench.server import Server, polyrank_server
from deploy.bench.traffic import Call, Traffic
from deploy.bench.workload import ADAPTERS, RANKS, write_adapters
from worker.blueprint import Blueprint
from worker.checkpoint import fetch_weights, locate
from worker.config import EngineConfig

logger = logging.getLogger("polyrank")

System = Callable[[list[Call], int], Run]  # from calls and a number of clients

OURS, BARE, LLAMA, PEFT = "Polyrank", "Polyrank, no Ray or HTTP", "llama-server", "PEFT"
CEILING = "Ceiling"
SETTLE_S = 3  # for the chores that fell due while our server was paused
WORKLOADS = {
    "32 adapters": Traffic(),
    "Base only": Traffic(),
    "One stream": Traffic(requests=len(RANKS), concurrency=1),
}
MIXED, BASE, SINGLE = WORKLOADS


class Case(NamedTuple):
    system: str
    workload: str


# In the order in which they run, so that the two sides of a ratio lie close in time.
CASES = {
    "engine": Case(BARE, MIXED),
    "adapters": Case(OURS, MIXED),
    "base": Case(OURS, BASE),
    "llama_base": Case(LLAMA, BASE),
    "single": Case(OURS, SINGLE),
    "llama_single": Case(LLAMA, SINGLE),
    "llama": Case(LLAMA, MIXED),
    "peft": Case(PEFT, MIXED),
}


def compare(model: str, rounds: int, stream: bool, peft: bool, llama: str | None) -> dict[str, Any]:
    fetch_weights(model)
    config = EngineConfig(
        str(locate(model).absolute()), "cuda" if torch.cuda.is_available() else "cpu"
    )
    blueprint, draw = Blueprint(config), random.Random(0)
    runs: dict[str, list[Run]] = defaultdict(list)
    machines, memory = list[Machine](), list[int]()
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-bench-")))
        adapters, systems = write_adapters(blueprint, folder), dict[str, System]()
        if llama:
            from deploy.bench.llama_server import llama_server

            endpoint = held.enter_context(llama_server(llama, model, folder))
            systems[LLAMA] = partial(endpoint.run, stream=stream)
        if peft:
            from deploy.bench.peft_batch import MixedBatch

            systems[PEFT] = MixedBatch(model, folder).run
        if not config.on_gpu:  # there, the server's arena leaves no room for a second engine
            systems[BARE] = held.enter_context(bare_engine(config, adapters))
        server = held.enter_context(polyrank_server(model, "--lora-dir", str(folder)))
        systems[OURS] = partial(_watched, server, stream, memory)
        for run in systems.values():  # every adapter is loaded before any clock starts
            run([Call(name, [0], 1) for name in ADAPTERS], len(ADAPTERS)).checked()
        for number in range(1, rounds + 1):
            with server.paused():
                machines += [] if config.on_gpu else [Machine.measure()]
            for key, (system, workload) in CASES.items():
                if system in systems:
                    traffic = replace(
                        WORKLOADS[workload], vocabulary=blueprint.spec.vocabulary.width
                    )
                    calls = traffic.calls([model] if workload == BASE else ADAPTERS, draw)
                    with nullcontext() if system == OURS else server.paused():
                        runs[key].append(systems[system](calls, traffic.clients).checked())
                    rate = runs[key][-1].tokens_per_second
                    logger.info("Round %d, %s, %s: %.1f tokens/s", number, system, workload, rate)
    about = {"version": 1, "model": model, "stream": stream, "peak_resident_bytes": max(memory)}
    return about | _figures(runs) | (_ceilings(machines, blueprint) if machines else {})


def _figures(runs: dict[str, list[Run]]) -> dict[str, Any]:
    rates = {key: [run.tokens_per_second for run in own] for key, own in runs.items()}

    def ratio(ours: str, theirs: str) -> float:
        return median(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))

    return {
        "tokens_per_second": rates,
        "adapters_over": {k: ratio("adapters", k) for k in ("base", "peft") if k in rates},
        "polyrank_over": {
            key: ratio(ours, key)
            for key in rates
            for ours, own in CASES.items()
            if own == (OURS, CASES[key].workload) and key != ours
        },
        "runs": {key: [run.figures() for run in own] for key, own in runs.items()},
    }


def _ceilings(machines: list[Machine], blueprint: Blueprint) -> dict[str, Any]:
    best = Machine(*map(max, zip(*machines, strict=True)))
    ceilings = {
        name: best.tokens_per_second(blueprint.spec, traffic, 0 if name == BASE else mean(RANKS))
        for name, traffic in WORKLOADS.items()
    }
    return {"machine": best._asdict(), "ceiling": ceilings}


def _watched(
    server: Server, stream: bool, memory: list[int], calls: list[Call], clients: int
) -> Run:
    """A run, with the server's memory sampled every few seconds meanwhile."""
    time.sleep(SETTLE_S)
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(server.endpoint.run, calls, clients, stream)
        while not run.done():
            memory.append(server.resident_bytes())
            wait([run], timeout=5)
        return run.result()
