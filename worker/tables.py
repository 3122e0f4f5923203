"""What a rank keeps about each running sequence, and the batches that it makes of it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worker.backend import Backend
from worker.kernels import PREFILL_ROWS, AttentionBatch
from worker.messages import PAGE_TOKENS
from worker.step import Chunk, Seating, Step

Column = NDArray[np.int32]


class Rows:
    """A step's chunks, spelled out row by row on the host."""

    def __init__(self, chunks: list[Chunk], slots: Column) -> None:
        seats, starts, self.counts = np.array([chunk[:3] for chunk in chunks], np.int32).T
        self.firsts = np.cumsum(self.counts, dtype=np.int32) - self.counts  # each chunk's first row
        self.seats = np.repeat(seats, self.counts)
        self.positions = np.arange(len(self.seats)) + np.repeat(starts - self.firsts, self.counts)
        self.slots = slots[self.seats]

    def __len__(self) -> int:
        return len(self.seats)

    def prefill_tiles(self) -> list[tuple[int, int]]:
        many = self.counts > 1
        return [
            (first + row, min(PREFILL_ROWS, count - row))
            for first, count in zip(self.firsts[many], self.counts[many], strict=True)
            for row in range(0, count, PREFILL_ROWS)
        ]


class SeatTables:
    """Tokens stay on the device, so a step can start before the last one's are read back."""

    def __init__(self, backend: Backend, cache: Tensor, seats: int, context: int) -> None:
        self._upload, self._cache = backend.upload, cache
        self.tokens = cache.new_zeros((seats, context), dtype=torch.int32)
        self.pages = cache.new_zeros((seats, -(-context // PAGE_TOKENS)), dtype=torch.int32)
        self.slots = np.zeros(seats, np.int32)
        self.seatings: dict[int, Seating] = {}

    def apply(self, step: Step) -> None:
        for seating in step.seatings:
            self.seatings[seating.seat] = seating
            self.slots[seating.seat] = seating.slot
            self.tokens[seating.seat, : len(seating.tokens)] = self._upload(seating.tokens)
        if step.page_edits:
            seats, indices, pages = self._upload(step.page_edits).T
            self.pages[seats, indices] = pages

    def attention(self, rows: Rows) -> AttentionBatch:
        return AttentionBatch(
            cache=self._cache,
            page_table=self.pages,
            seats=self._upload(rows.seats),
            positions=self._upload(rows.positions),
            decode_rows=self._upload(rows.firsts[rows.counts == 1]),
            prefill_tiles=self._upload(rows.prefill_tiles()),
        )

    def padding(self, count: int, prefill_tiles: int = 0) -> AttentionBatch:
        """A batch of rows that read and write no KV."""
        return AttentionBatch(
            cache=self._cache,
            page_table=self.pages,
            seats=self._upload([0] * count),
            positions=self._upload([-1] * count),
            decode_rows=self._upload(np.arange(count)),
            prefill_tiles=self._upload([(0, 0)] * prefill_tiles),
        )
