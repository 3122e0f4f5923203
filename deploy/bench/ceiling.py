"""A roofline estimate: the highest throughput that this CPU's FLOP/s and bandwidth allow."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from deploy.bench.traffic import Traffic
from worker.models.spec import ModelSpec

STORED_BYTES = 2  # bytes per weight
SIDE = 1536  # size of the square matrices in the timed matmul
TRIES = 12


class Machine(NamedTuple):
    """The measured peak rates of this machine's CPU."""

    flops: float  # float32 operations per second
    bandwidth: float  # bytes read per second

    @classmethod
    def measure(cls) -> "Machine":
        square, large = torch.randn(SIDE, SIDE), torch.ones(1 << 27)
        return cls(2 * SIDE**3 / _best(lambda: square @ square), large.nbytes / _best(large.sum))

    def tokens_per_second(self, spec: ModelSpec, traffic: Traffic, mean_rank: float) -> float:
        """The upper bound on output tokens per second, prefill included.

        Each request is assumed to have a different adapter of rank `mean_rank`. Prefill costs only
        its matmuls. A decode step costs its matmuls or reading its weights, whichever is slower.
        """
        shapes = [
            (p.input.width, m.width) for p in spec.lora_targets.projections for m in p.modules
        ]
        layers, head = spec.num_layer_params, spec.vocabulary.width * spec.hidden.width
        adapter, rows = mean_rank * sum(a + b for a, b in shapes), traffic.clients
        prefill = 2 * rows * traffic.prompt_tokens * (layers + adapter) / self.flops
        step = max(
            2 * rows * (layers + head + adapter) / self.flops,
            STORED_BYTES * (layers + head + rows * adapter) / self.bandwidth,
        )
        return rows * traffic.output_tokens / (prefill + traffic.output_tokens * step)


def _best(work: Callable[[], object]) -> float:
    """The shortest time that `work` takes in `TRIES` runs, in seconds."""

    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(TRIES))
