"""A CPU's cost model: the time of a step and of an adapter load, fitted to the engine."""

import json
import random
import tempfile
import time
import uuid
from collections.abc import Sequence
from itertools import product
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from deploy.bench.traffic import Traffic
from deploy.bench.workload import RANKS, write_adapters
from worker.config import EngineConfig
from worker.distributed.rank import use_threads
from worker.engine import Engine
from worker.messages import Adapter, Request, SamplingParams
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import Checkpoint

FITTED = Path(__file__).with_name("costs.json")
REPEATS = 3
DECODE_STEPS = 6


class Costs(NamedTuple):
    """The coefficients of a linear `CostModel`. Times are in seconds."""

    step: float  # fixed cost of a step
    decode_row: float  # per decoded token
    prompt_row: float  # per prompt token
    adapter_page: float  # per page of each distinct adapter in the batch
    adapted_row_page: float  # per token, per page of that token's adapter
    load: float  # fixed cost of loading an adapter
    load_page: float  # per page loaded
    pages_by_rank: tuple[int, ...]  # an adapter's size in pages, for each LoRA rank in `RANKS`
    error: float  # the fit's median relative error on a step

    @classmethod
    def read(cls, path: Path) -> "Costs":
        fields = json.loads(path.read_text())
        return cls(**fields | {"pages_by_rank": tuple(fields["pages_by_rank"])})

    @property
    def loads_stall(self) -> bool:
        return True

    def of_step(self, decoded: int, prompted: int, pages: int, row_pages: int, kv: int) -> float:
        rows = self.decode_row * decoded + self.prompt_row * prompted
        return self.step + rows + self.adapter_page * pages + self.adapted_row_page * row_pages

    def of_load(self, pages: int, from_host: bool) -> float:
        return self.load + self.load_page * pages


def fit(model: str) -> Costs:
    """Time the real engine's steps and adapter loads, and fit the cost model to them.

    The engine uses one thread, because two replicas on a 2-core machine get one core each.
    """
    use_threads(1)
    rank_plan = RankPlan(EngineConfig(model, host_cache_memory=0, speculation="off"))
    bench = _Bench(Engine(rank_plan, Checkpoint(model, rank_plan.spec)))
    with tempfile.TemporaryDirectory(prefix="polyrank-bench-") as root:
        adapters = write_adapters(rank_plan, Path(root))
        loads = [((1, adapter.pages), bench.load(adapter)) for adapter in adapters]
        for _, rows, distinct in product(range(REPEATS), (2, 8, 16, 32), (0, 2, 8, 32)):
            bench.batch(rows, bench.draw.sample(adapters, min(rows, distinct)))
    step_costs, error = _least_squares(bench.steps)
    step, decode_row, prompt_row, page, row_page = step_costs
    load, load_page = _least_squares(loads)[0]
    sizes = tuple(adapter.pages for adapter in adapters[: len(RANKS)])
    return Costs(step, decode_row, prompt_row, page, row_page, load, load_page, sizes, error)


Sample = tuple[tuple[int, ...], float]  # the cost model's features, and the measured seconds


class _Bench:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.draw = engine, random.Random(0)
        self.steps: list[Sample] = []

    def load(self, adapter: Adapter) -> float:
        """The seconds from submitting a request for a cold adapter until its load finishes."""
        start = time.perf_counter()
        self._ask(adapter, 1, 1)
        self._engine.step()
        wait(self._engine.wakeups)
        seconds = time.perf_counter() - start
        while self._engine.scheduler.sequences:
            self._engine.step()
        return seconds

    def batch(self, rows: int, adapters: list[Adapter]) -> None:
        """Run `rows` requests through prefill and a few decode steps, adding samples to `steps`."""
        scheduler = self._engine.scheduler
        for index in range(rows):
            adapter = adapters[index % len(adapters)] if adapters else None
            self._ask(adapter, Traffic.prompt_tokens, Traffic.output_tokens)
        sequences = list(scheduler.sequences.values())
        while sequences[-1].generated < DECODE_STEPS:
            before, start = [sequence.computed for sequence in sequences], time.perf_counter()
            self._engine.step()
            seconds = time.perf_counter() - start
            ran = [
                (s.computed - n, s.request.adapter) for s, n in zip(sequences, before, strict=True)
            ]
            features = (
                1,
                sum(count == 1 for count, _ in ran),
                sum(count for count, _ in ran if count > 1),
                sum(adapter.pages for adapter in {a for count, a in ran if count and a}),
                sum(count * adapter.pages for count, adapter in ran if adapter),
            )
            self.steps.append((features, seconds))
        for sequence in sequences:
            scheduler.abort(sequence.request.id)

    def _ask(self, adapter: Adapter | None, prompt_tokens: int, tokens: int) -> None:
        prompt = self.draw.choices(range(256), k=prompt_tokens)
        self._engine.submit(Request(uuid.uuid4().hex, prompt, adapter, SamplingParams(tokens)))


def _least_squares(samples: Sequence[Sample]) -> tuple[list[float], float]:
    """Fit coefficients that minimize the squared relative error, clipping negative ones to 0.

    Returns the coefficients and the median relative error.
    """
    scaled = np.array([np.array(features) / seconds for features, seconds in samples])
    weights = np.linalg.lstsq(scaled, np.ones(len(samples)))[0].clip(0)
    return weights.tolist(), float(median(abs(scaled @ weights - 1)))
