"""What a rank keeps about each running sequence, and the batches that it makes of it."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lora.directory import NO_ADAPTER
from worker.backend import Backend
from worker.kernels import PREFILL_ROWS, Sequences
from worker.messages import PAGE_TOKENS
from worker.scheduler.step import Chunk, Seating, Step

Column = NDArray[np.int32]


class Rows:
    """A step's chunks, spelled out row by row on the host."""

    def __init__(self, chunks: list[Chunk], slots: Column, first_adapted: Column) -> None:
        seats, starts, self.counts = np.array([chunk[:3] for chunk in chunks], np.int32).T
        self.firsts = np.cumsum(self.counts, dtype=np.int32) - self.counts  # each chunk's first row
        self.seats = np.repeat(seats, self.counts)
        self.positions = np.arange(len(self.seats)) + np.repeat(starts - self.firsts, self.counts)
        self.slots = np.where(
            self.positions < first_adapted[self.seats], NO_ADAPTER, slots[self.seats]
        )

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

    def __init__(
        self, backend: Backend, cache: Tensor, seats: int, context: int, state_pages: int
    ) -> None:
        self._upload, self._cache = backend.upload, cache
        self._state = cache.flatten(1).view(torch.float32)
        self.tokens = cache.new_zeros((seats, context), dtype=torch.int32)
        self.pages = cache.new_zeros((seats, -(-context // PAGE_TOKENS)), dtype=torch.int32)
        self.state_pages = cache.new_zeros((seats, state_pages), dtype=torch.int32)
        self.seatings: dict[int, Seating] = {}
        self._slots, self._first_adapted = np.zeros((2, seats), np.int32)

    def apply(self, step: Step) -> None:
        for sources, targets in step.copies:  # in order, since one may read what another wrote
            self._cache[self._upload(targets)] = self._cache[self._upload(sources)]
        for seating in step.seatings:
            seat = seating.seat
            self.seatings[seat] = seating
            self._slots[seat], self._first_adapted[seat] = seating.slot, seating.first_adapted
            self.tokens[seat, : len(seating.tokens)] = self._upload(seating.tokens)
            if seating.state_pages:
                self.state_pages[seat] = self._upload(seating.state_pages)
        if step.page_edits:
            seats, indices, pages = self._upload(step.page_edits).T
            self.pages[seats, indices] = pages

    def rows(self, chunks: list[Chunk]) -> Rows:
        return Rows(chunks, self._slots, self._first_adapted)

    def sequences(self, rows: Rows) -> Sequences:
        chunks = np.stack([rows.firsts, rows.counts], axis=1)
        decode_rows = rows.firsts[rows.counts == 1]
        return self._sequences(
            rows.seats, rows.positions, chunks, decode_rows, rows.prefill_tiles()
        )

    def padding(self, count: int, prefill_tiles: int = 0) -> Sequences:
        """A batch of rows that read and write no past."""
        chunks = [(row, 1) for row in range(count)]
        return self._sequences(
            [0] * count, [-1] * count, chunks, np.arange(count), [(0, 0)] * prefill_tiles
        )

    def _sequences(self, *tables: ArrayLike) -> Sequences:
        return Sequences(
            self._cache, self.pages, self._state, self.state_pages, *map(self._upload, tables)
        )
