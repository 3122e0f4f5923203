"""A rank's persistent state for running sequences, and each step's inputs built from it."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.directory import NO_ADAPTER
from lora.kernels import max_tiles
from worker.backend import Backend
from worker.kernels import PREFILL_ROWS, AttentionMetadata
from worker.messages import PAGE_TOKENS
from worker.scheduler.step import Chunk, NewSequence, SchedulerOutput

Column = NDArray[np.int32]  # a host array with one value for each row, chunk or sequence

DECODE_PROGRAMS = 512  # splitting long contexts adds at most this many programs to a launch
MIN_PART = 128  # tokens; a shorter part would cost more to merge than it saves


class TokenRows:
    """A step's chunks, expanded on the host to one row for each token.

    The arguments `slots` and `first_adapted` are indexed by req_index. The attributes `counts` and
    `firsts` have one entry for each chunk; `req_indices`, `positions` and `slots` have one for each
    row. Rows before an activated LoRA's first position get the slot `NO_ADAPTER`.
    """

    def __init__(self, chunks: list[Chunk], slots: Column, first_adapted: Column) -> None:
        req_indices, starts, self.counts = np.array([chunk[:3] for chunk in chunks], np.int32).T
        self.firsts = np.cumsum(self.counts, dtype=np.int32) - self.counts  # each chunk's first row
        self.req_indices = np.repeat(req_indices, self.counts)
        self.positions = np.arange(len(self.req_indices)) + np.repeat(
            starts - self.firsts, self.counts
        )
        self.slots = np.where(
            self.positions < first_adapted[self.req_indices], NO_ADAPTER, slots[self.req_indices]
        )

    def __len__(self) -> int:
        return len(self.req_indices)

    def decode_spans(self, splits: int) -> Column:
        """Split the contexts of one-row chunks into parts of about equal length.

        Returns (row, part, the row's number of parts). There are at most `splits` more than rows.
        """
        rows = self.firsts[self.counts == 1]
        contexts = self.positions[rows] + 1
        parts = -(-contexts // max(MIN_PART, -(-contexts.sum() // splits)))
        places = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
        return np.stack([np.repeat(rows, parts), places, np.repeat(parts, parts)], axis=1)

    def prefill_tiles(self) -> Column:
        """Split each chunk of more than one row into (first row, row count) tiles for attention.

        Those with the longest context come first, so that a GPU does not wait for them at the end.
        """
        many = self.counts > 1
        tiles = [
            (first + row, min(PREFILL_ROWS, count - row))
            for first, count in zip(self.firsts[many], self.counts[many], strict=True)
            for row in range(0, count, PREFILL_ROWS)
        ]
        tiles.sort(key=lambda tile: -self.positions[tile[0]])
        return np.array(tiles, np.int32).reshape(-1, 2)


class InputBatch:
    """The tokens and page tables of the running sequences, one row for each req_index.

    Sampled tokens are written to `tokens` on the device, so a step can be launched before the
    previous step's tokens are read back. `cache` is the arena, viewed as KV pages.
    """

    def __init__(
        self,
        backend: Backend,
        cache: Tensor,
        max_num_seqs: int,
        max_model_len: int,
        state_pages: int,
    ) -> None:
        self._upload, self._cache = backend.upload, cache
        self._splits = max(1, DECODE_PROGRAMS // cache.shape[3])
        self._state = cache.flatten(1).view(torch.float32)
        self.tokens = cache.new_zeros((max_num_seqs, max_model_len), dtype=torch.int32)
        self.pages = cache.new_zeros(
            (max_num_seqs, -(-max_model_len // PAGE_TOKENS)), dtype=torch.int32
        )
        self.state_pages = cache.new_zeros((max_num_seqs, state_pages), dtype=torch.int32)
        self.new_sequences: dict[int, NewSequence] = {}
        self._slots, self._first_adapted = np.zeros((2, max_num_seqs), np.int32)

    def apply(self, step: SchedulerOutput) -> None:
        """Run a step's page copies, and record its new sequences and page table edits."""
        for sources, targets in step.copies:  # in order: a copy may read an earlier copy's target
            self._cache[self._upload(targets)] = self._cache[self._upload(sources)]
        for new_sequence in step.new_sequences:
            req_index = new_sequence.req_index
            self.new_sequences[req_index] = new_sequence
            self._slots[req_index] = new_sequence.slot
            self._first_adapted[req_index] = new_sequence.first_adapted
            self.tokens[req_index, : len(new_sequence.tokens)] = self._upload(new_sequence.tokens)
            if new_sequence.state_pages:
                self.state_pages[req_index] = self._upload(new_sequence.state_pages)
        if step.page_edits:
            req_indices, indices, pages = self._upload(step.page_edits).T
            self.pages[req_indices, indices] = pages

    def rows(self, chunks: list[Chunk]) -> TokenRows:
        return TokenRows(chunks, self._slots, self._first_adapted)

    def tables(self, rows: TokenRows) -> list[Column]:
        """A step's own fields of `AttentionMetadata`, on the host."""
        chunks = np.stack([rows.firsts, rows.counts], axis=1)
        spans, tiles = rows.decode_spans(self._splits), rows.prefill_tiles()
        return [rows.req_indices, rows.positions, chunks, spans, tiles]

    def padding(self, rows: int, prefill: bool) -> list[Column]:
        """`tables` that hold only padding, and are long enough for any step of up to `rows` rows.

        A padding row has position -1, and neither reads nor writes KV or recurrent state.
        """
        chunks = min(rows, len(self.tokens))
        tiles = max_tiles(rows, PREFILL_ROWS, min(chunks, rows // 2)) if prefill else 0
        shapes = (chunks, 2), (chunks + self._splits, 3), (tiles, 2)
        by_row = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
        return [*by_row, *(np.zeros(shape, np.int32) for shape in shapes)]

    def metadata(self, tables: Iterable[Column | Tensor]) -> AttentionMetadata:
        """The metadata with a step's `tables`, which are uploaded unless they are tensors."""
        on_device = (own if isinstance(own, Tensor) else self._upload(own) for own in tables)
        return AttentionMetadata(self._cache, self.pages, self._state, self.state_pages, *on_device)
