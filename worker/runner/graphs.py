"""CUDA graphs for decode steps: one for each batch size bucket and each kind of LoRA work.

A graph's kernel launches do not depend on which adapters are in the batch. All that varies is read
from fixed device tensors, which each step overwrites in full, padding included. On a CPU, a plain
call to the model replaces the graph replay.
"""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lora.batch import LoraBatch, adapter_tiles
from lora.directory import NO_ADAPTER
from lora.memory.pool import AdapterPool
from lora.memory.tiling import tile_height
from worker.backend import Backend
from worker.layers.batch import ForwardBatch
from worker.runner.input_batch import InputBatch, TokenRows

logger = logging.getLogger("polyrank")

# The kinds of graph, as (runs the low-rank kernels, runs the affine kernel). The affine kernel
# serves DoRA, biases and replaced norms.
KINDS = (True, True), (True, False), (False, False)
LARGEST_BUCKET = 512  # a larger batch runs long enough to hide its kernel launch overhead


@dataclass(frozen=True)
class Graph:
    """A captured forward pass, with the fixed input tensors that a replay reads."""

    batch: ForwardBatch
    replay: Callable[[], object]


def bucket(rows: int) -> int:
    """The graph batch size to which `rows` is padded.

    The sizes are 1, 2, 4, 8, 16, 24, 32, then multiples of 16 up to 128, then multiples of 32.
    """
    if rows <= 8:
        return 1 << (rows - 1).bit_length()
    step = 8 if rows <= 32 else 16 if rows <= 128 else 32
    return -(-rows // step) * step


class DecodeGraphs:
    """Captures every graph when it is constructed, and replays the right one for each step.

    A graph covers the decoder layers and the final norm. The embedding and the head run outside it.
    """

    def __init__(
        self,
        forward: Callable[[Tensor, ForwardBatch], Tensor],
        input_batch: InputBatch,
        pool: AdapterPool,
        backend: Backend,
        hidden_width: int,
    ) -> None:
        self._forward, self._backend, self._pool = forward, backend, pool
        self.max_rows = min(len(input_batch.tokens), LARGEST_BUCKET)
        sizes = sorted({bucket(rows) for rows in range(1, self.max_rows + 1)}, reverse=True)
        self._inputs = torch.zeros(
            sizes[0], hidden_width, dtype=backend.compute_dtype, device=backend.device
        )
        self._hidden = torch.empty_like(self._inputs)
        # Graphs are captured largest first into one memory pool, so smaller ones reuse its memory.
        self._memory = torch.cuda.graph_pool_handle() if backend.on_gpu else None
        # Capture on a stream of this object's own. cuBLAS keeps one workspace for each stream, and
        # frees it together with any graph that was captured on that stream.
        self._stream = torch.cuda.Stream() if backend.on_gpu else None
        logger.info("Capturing %d decode graphs", len(KINDS) * len(sizes))
        self._graphs = {}
        with _gc_disabled():
            for size, kind in product(sizes, KINDS):
                batch = ForwardBatch(
                    input_batch.padding(size),
                    LoraBatch.for_capture(pool, size, pool.all_needs(*kind)),
                )
                self._graphs[size, kind] = Graph(batch, self._capture(batch, size))

    def __call__(self, x: Tensor, rows: TokenRows) -> Tensor:
        """Run the decoder on the embeddings `x`, and return the `[rows, hidden]` hidden states.

        Every sequence must have exactly one row, and there may be at most `max_rows`. The result
        is a view of a buffer that the next call overwrites.
        """
        size, needs = bucket(len(rows)), self._pool.needs(set(rows.slots.tolist()) - {NO_ADAPTER})
        graph = self._graphs[size, (bool(needs.low_rank or needs.affine), bool(needs.affine))]
        metadata, lora = graph.batch.metadata, graph.batch.lora
        self._inputs[: len(rows)] = x
        for table, values, padding in (
            (metadata.req_indices, rows.req_indices, 0),
            (metadata.positions, rows.positions, -1),
            (lora.slots, rows.slots, NO_ADAPTER),
            (lora.tiles.table, adapter_tiles(self._pool, rows.slots, tile_height(size)), 0),
        ):
            padded = np.full(table.shape, padding, np.int32)
            padded[: len(values)] = values
            table.copy_(self._backend.upload(padded))
        graph.replay()
        return self._hidden[: len(rows)]

    def _capture(self, batch: ForwardBatch, size: int) -> Callable[[], object]:
        def run() -> None:
            self._hidden[:size] = self._forward(self._inputs[:size], batch)

        if not self._backend.on_gpu:
            return run
        run()  # warm up, so that kernel compilation and NCCL setup happen outside the capture
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls CUDA events, which would invalidate a capture in the default
        # "global" error mode.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause garbage collection: freeing an earlier engine's graph would invalidate a capture."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
