"""The most that this machine's arithmetic and memory would allow."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from deploy.bench.traffic import Traffic
from worker.models.spec import ModelSpec

STORED_BYTES = 2
SIDE = 1536  # of the matrices whose product is timed
TRIES = 12


class Machine(NamedTuple):
    flops: float  # a second, in float32
    bandwidth: float  # bytes read a second

    @classmethod
    def measure(cls) -> "Machine":
        square, large = torch.randn(SIDE, SIDE), torch.ones(1 << 27)
        return cls(2 * SIDE**3 / _best(lambda: square @ square), large.nbytes / _best(large.sum))

    def tokens_per_second(self, spec: ModelSpec, traffic: Traffic, mean_rank: float) -> float:
        """If every row has its own adapter, and a step costs only its weights' sums or reads."""
        shapes = [
            (p.input.width, m.width) for p in spec.lora_targets.projections for m in p.modules
        ]
        layers, head = spec.layer_weights, spec.vocabulary.width * spec.hidden.width
        adapter, rows = mean_rank * sum(a + b for a, b in shapes), traffic.clients
        prefill = 2 * rows * traffic.prompt_tokens * (layers + adapter) / self.flops
        step = max(
            2 * rows * (layers + head + adapter) / self.flops,
            STORED_BYTES * (layers + head + rows * adapter) / self.bandwidth,
        )
        return rows * traffic.output_tokens / (prefill + traffic.output_tokens * step)


def _best(work: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(TRIES))
