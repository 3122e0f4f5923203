"""CUDA graphs: one for each bucket of rows, with and without prefill, for each kind of LoRA work.

A graph's kernel launches do not depend on which sequences and adapters are in the batch. All that
varies is read from fixed device tensors, which each step overwrites in full, padding included. On a
CPU, a plain call to the model replaces the graph replay.
"""

import gc
import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.checkpoint.config import MAX_RANK
from lora.directory import NO_ADAPTER
from lora.kernels import Tiles, max_tiles
from lora.memory.packing import KernelNeeds
from lora.memory.pool import AdapterPool
from lora.memory.tiling import tile_height, tile_rows
from worker.backend import Backend
from worker.config import EngineConfig
from worker.layers.batch import ForwardBatch
from worker.layers.decoder import Decoder
from worker.runner.input_batch import Column, InputBatch, TokenRows

logger = logging.getLogger("polyrank")

COMMON_RANK = 64  # most adapters are within it, and their graphs have smaller grids and all-reduces


class Kind(NamedTuple):
    """The LoRA work that a graph can do. The fields are `AdapterPool.all_needs`'s arguments."""

    low_rank: bool = True
    affine: bool = False  # for DoRA, biases and replaced norms
    max_rank: int = COMMON_RANK
    experts: bool = True


KINDS = (  # cheapest first
    Kind(low_rank=False, max_rank=0, experts=False),
    Kind(experts=False),
    Kind(affine=True, max_rank=MAX_RANK, experts=False),
    Kind(),
    Kind(affine=True),
    Kind(max_rank=MAX_RANK),
    Kind(affine=True, max_rank=MAX_RANK),
)
# The numbers of rows to which a step is padded. A larger step is long enough to hide launches.
DECODE_BUCKETS = 1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 513, 32)
PREFILL_BUCKETS = 32, *range(64, 512, 64), *range(512, 1025, 128)
ALIGN = 4  # tables begin at multiples of 16 bytes, as in an eager step, or Triton would recompile


def buckets(config: EngineConfig) -> dict[bool, tuple[int, ...]]:
    """The buckets that an engine's steps can reach, by whether they have prefill."""

    def up_to(sizes: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return sizes[: bisect_left(sizes, rows) + 1]

    return {
        False: up_to(DECODE_BUCKETS, config.max_decode_rows),
        True: up_to(PREFILL_BUCKETS, config.token_budget),
    }


def kinds(has_experts: bool) -> list[Kind]:
    """For a model with no experts, the kinds that only leave them out would be duplicates."""
    return [kind for kind in KINDS if has_experts or kind.experts or not kind.low_rank]


class PaddedBatch:
    """A `ForwardBatch` whose tables have a fixed size, and which one upload overwrites."""

    def __init__(
        self,
        input_batch: InputBatch,
        pool: AdapterPool,
        backend: Backend,
        shape: tuple[int, bool],
        needs: KernelNeeds,
    ) -> None:
        """`shape` is the number of rows, and whether there may be prefill. All begin as padding."""
        self._input_batch, self._backend, (self.rows, _) = input_batch, backend, shape
        self._height, sequences = tile_height(self.rows), min(self.rows, len(input_batch.tokens))
        tables = [
            *input_batch.padding(*shape),
            np.full(self.rows, NO_ADAPTER, np.int32),
            np.zeros((max_tiles(self.rows, self._height, sequences), 3), np.int32),
        ]
        parts = [np.pad(table.ravel(), (0, -table.size % ALIGN)) for table in tables]
        self._padding = np.concatenate(parts)
        self._starts = np.cumsum([0, *map(len, parts)])[:-1].tolist()
        self._buffer = backend.upload(self._padding.copy())
        *metadata, slots, tiles = (
            self._buffer[start : start + table.size].view(table.shape)
            for start, table in zip(self._starts, tables, strict=True)
        )
        lora_tiles = Tiles(tiles, self._height, needs.max_rank)
        lora = LoraBatch(pool, slots, lora_tiles, needs, sequences + 1)
        self.batch = ForwardBatch(input_batch.metadata(metadata), lora)

    def write(self, rows: TokenRows) -> None:
        tables: list[Column] = self._input_batch.tables(rows)
        tables += rows.slots, tile_rows(rows.slots, self._height)
        host = self._padding.copy()
        for start, table in zip(self._starts, tables, strict=True):
            host[start : start + table.size] = table.ravel()
        self._buffer.copy_(self._backend.upload(host))


class Graphs:
    """Runs steps as graphs, once `capture` has been called. Every rank makes the same calls.

    A graph covers the decoder layers and the final norm. The embedding and the head run outside it.
    """

    def __init__(
        self,
        model: Decoder,
        input_batch: InputBatch,
        pool: AdapterPool,
        backend: Backend,
        config: EngineConfig,
    ) -> None:
        """Runs each graph's step once, so that compilation and NCCL's set-up precede a capture."""
        self._forward, self._backend, self._pool = model, backend, pool
        self._buckets = buckets(config)
        has_experts = any(site.projection.stacked for site in pool.layout.sites)
        self._kinds = [pool.all_needs(*kind) for kind in kinds(has_experts)]
        shapes = [(size, prefill) for prefill, sizes in self._buckets.items() for size in sizes]
        # Graphs are captured largest first into one memory pool, so smaller ones reuse its memory.
        self._batches = {
            (shape, needs): PaddedBatch(input_batch, pool, backend, shape, needs)
            for shape, needs in product(sorted(shapes, reverse=True), self._kinds[::-1])
        }
        self._inputs, self._hidden = (
            pool.arena.new_zeros(max(shapes)[0], width, dtype=backend.compute_dtype)
            for width in (model.input_width, model.width)
        )
        self._replays: dict[PaddedBatch, Callable[[], object]] = {}
        for padded in self._batches.values() if backend.on_gpu else ():
            self._run(padded)

    def capture(self) -> None:
        logger.info("Capturing %d graphs", len(self._batches))
        with _gc_disabled(), capturing(self._backend) as capture:
            for padded in self._batches.values():
                self._replays[padded] = capture(partial(self._run, padded))

    def find(self, rows: TokenRows) -> PaddedBatch | None:
        """The batch of the cheapest graph that can run a step, if there is one."""
        prefill = not rows.is_decode.all()
        if size := next((size for size in self._buckets[prefill] if size >= len(rows)), None):
            needs = self._pool.needs(set(rows.slots.tolist()) - {NO_ADAPTER})
            return self._batches[(size, prefill), next(k for k in self._kinds if k.covers(needs))]
        return None

    def __call__(self, padded: PaddedBatch, x: Tensor, rows: TokenRows) -> Tensor:
        """Run the decoder on the embeddings `x`, and return the `[rows, hidden]` hidden states.

        `padded` comes from `find`. The result is a view of a buffer that the next call overwrites.
        """
        self._inputs[: len(rows)] = x
        padded.write(rows)
        self._replays[padded]()
        return self._hidden[: len(rows)]

    def without_replay(self, padded: PaddedBatch) -> Tensor:
        """Run the last step of `padded` again eagerly, with the same padding."""
        return self._forward(self._inputs[: padded.rows], padded.batch)

    def _run(self, padded: PaddedBatch) -> None:
        self._hidden[: padded.rows] = self.without_replay(padded)


@contextmanager
def capturing(backend: Backend) -> Iterator[Callable[[Callable[[], None]], Callable[[], object]]]:
    """Yields a function that captures some work, and returns the function that replays it."""
    if not backend.on_gpu:
        yield lambda work: work
        return
    # cuBLAS keeps one workspace for each stream, and frees it together with any graph that was
    # captured on that stream. If two engines in a process shared a stream, deleting one would free
    # memory that the other's graphs use.
    memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(work: Callable[[], None]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls CUDA events, which would invalidate a capture in the default
        # "global" error mode.
        with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    before = torch.cuda.current_stream()
    try:
        yield capture
    finally:
        torch.cuda.set_stream(before)  # torch does not restore it after a capture that failed


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause garbage collection: freeing an earlier engine's graph would invalidate a capture."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
