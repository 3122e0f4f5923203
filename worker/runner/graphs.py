"""Decode steps as CUDA graphs: for each batch size, one for each kind of adapter work.

A graph's launches depend on its bucket alone. Whatever varies is read from fixed tables, and each
step rewrites their whole extent. Without a GPU a plain call stands in for the replay.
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

KINDS = (True, True), (True, False), (False, False)  # with low-rank terms, with affine terms
LARGEST_BUCKET = 512  # beyond it a step is long enough to hide its launches


@dataclass(frozen=True)
class Graph:
    batch: ForwardBatch
    replay: Callable[[], object]


def bucket(rows: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, then steps of 16 up to 128 and of 32 beyond."""
    if rows <= 8:
        return 1 << (rows - 1).bit_length()
    step = 8 if rows <= 32 else 16 if rows <= 128 else 32
    return -(-rows // step) * step


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Tensor, ForwardBatch], Tensor],
        input_batch: InputBatch,
        pool: AdapterPool,
        backend: Backend,
        hidden_width: int,
    ) -> None:
        self._forward, self._backend, self._pool = forward, backend, pool
        self.most_rows = min(len(input_batch.tokens), LARGEST_BUCKET)
        sizes = sorted({bucket(rows) for rows in range(1, self.most_rows + 1)}, reverse=True)
        self._inputs = torch.zeros(
            sizes[0], hidden_width, dtype=backend.computed, device=backend.device
        )
        self._hidden = torch.empty_like(self._inputs)
        # Largest first and in one pool, so that the smaller graphs reuse its memory.
        self._memory = torch.cuda.graph_pool_handle() if backend.on_gpu else None
        # cuBLAS keeps a workspace for each stream, and frees it with any graph captured there.
        self._stream = torch.cuda.Stream() if backend.on_gpu else None
        logger.info("Capturing %d decode graphs", len(KINDS) * len(sizes))
        self._graphs = {}
        with _no_collection():
            for size, kind in product(sizes, KINDS):
                batch = ForwardBatch(
                    input_batch.padding(size), LoraBatch.blank(pool, size, pool.all_needs(*kind))
                )
                self._graphs[size, kind] = Graph(batch, self._capture(batch, size))

    def __call__(self, x: Tensor, rows: TokenRows) -> Tensor:
        """From embeddings to hidden states, in a step in which every sequence has one row."""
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
        run()  # kernels are compiled and communicators opened outside the capture
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which must not spoil the capture.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier engine's graph in the middle of a capture would spoil it."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
