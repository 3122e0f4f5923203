"""A rank's persistent state for running sequences, and each step's inputs built from it."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.directory import NO_ADAPTER
from lora.kernels import max_tiles
from worker.backend import Backend
from worker.config import DRAFT_ROWS
from worker.kernels import PREFILL_ROWS, AttentionMetadata
from worker.kv_layout import GroupLayout
from worker.messages import BLOCK_TOKENS
from worker.models.vision import VisionSpec
from worker.runner.image_rows import ImageRows
from worker.scheduler.step import Chunk, NewSequence, SchedulerOutput

Column = NDArray[np.int32]  # a host array with one value for each row, chunk or sequence

DECODE_PROGRAMS = 512  # splitting long contexts adds at most this many programs to a launch
MIN_PART = 128  # tokens; a shorter part would cost more to merge than it saves


class TokenRows:
    """A step's chunks, expanded on the host to one row for each token.

    The arguments after `chunks` are indexed by req_index. The attributes `counts`, `firsts` and
    `is_decode` have one entry for each chunk, and the others have one for each row. Rows before an
    activated LoRA's first position get the slot `NO_ADAPTER`.
    """

    def __init__(
        self, chunks: list[Chunk], slots: Column, first_adapted: Column, rope_offsets: Column
    ) -> None:
        req_indices, starts, self.counts = np.array([chunk[:3] for chunk in chunks], np.int32).T
        self.firsts = np.cumsum(self.counts, dtype=np.int32) - self.counts  # each chunk's first row
        self.is_decode = self.counts == 1  # whether each row attends on its own, not in a tile
        self.req_indices = np.repeat(req_indices, self.counts)
        self.positions = np.arange(len(self.req_indices)) + np.repeat(
            starts - self.firsts, self.counts
        )
        self.rope_positions = self.positions + rope_offsets[self.req_indices]
        self.grid_places = np.zeros((len(self), 2), np.int32)  # these three are as in `ImageRows`
        self.lookahead, self.feature = np.zeros(len(self), np.int32), np.full(len(self), -1)
        self.slots = np.where(
            self.positions < first_adapted[self.req_indices], NO_ADAPTER, slots[self.req_indices]
        )

    def add_images(self, chunk: int, images: ImageRows) -> None:
        """Apply the images of the sequence that the chunk of this index is from."""
        rows = slice(self.firsts[chunk], self.firsts[chunk] + self.counts[chunk])
        at = self.positions[rows].clip(max=len(images.feature) - 1)
        self.rope_positions[rows] += images.rope_shift[at]
        self.grid_places[rows], self.lookahead[rows] = images.grid_places[at], images.lookahead[at]
        self.feature[rows] = images.feature[at]

    def __len__(self) -> int:
        return len(self.req_indices)

    def decode_spans(self, splits: int) -> Column:
        """Split the contexts of decodes into parts of about equal length.

        Returns (row, part, the row's number of parts). There are at most `splits` more than rows.
        """
        rows = np.flatnonzero(np.repeat(self.is_decode, self.counts))
        contexts = self.positions[rows] + 1
        parts = -(-contexts // max(MIN_PART, -(-contexts.sum() // splits)))
        places = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
        return np.stack([np.repeat(rows, parts), places, np.repeat(parts, parts)], axis=1)

    def prefill_tiles(self) -> Column:
        """Split each chunk that is not a decode into (first row, row count) tiles for attention.

        Those with the longest context come first, so that a GPU does not wait for them at the end.
        """
        many = ~self.is_decode
        tiles = [
            (first + row, min(PREFILL_ROWS, count - row))
            for first, count in zip(self.firsts[many], self.counts[many], strict=True)
            for row in range(0, count, PREFILL_ROWS)
        ]
        tiles.sort(key=lambda tile: -self.positions[tile[0]])
        return np.array(tiles, np.int32).reshape(-1, 2)


class InputBatch:
    """The tokens and block tables of the running sequences, one row for each req_index.

    Sampled tokens are written to `tokens` on the device, so a step can be launched before the
    previous step's tokens are read back. `arena` is `[pages, elements]`, in the KV cache's dtype.
    """

    def __init__(
        self,
        backend: Backend,
        arena: Tensor,
        groups: Sequence[GroupLayout],
        max_num_seqs: int,
        max_model_len: int,
        state_pages: int,
        vision: VisionSpec | None = None,
    ) -> None:
        self._vision, self._images = vision, dict[int, ImageRows]()  # by req_index
        self._upload, self._arena, self._groups = backend.upload, arena, groups
        self._splits = max(1, DECODE_PROGRAMS // max(group.block_shape[1] for group in groups))
        self._caches = [arena.view(-1, *group.block_shape) for group in groups]
        self.state = arena.view(torch.float32)
        self.tokens = arena.new_zeros((max_num_seqs, max_model_len), dtype=torch.int32)
        self.block_tables = [
            self.tokens.new_zeros(max_num_seqs, -(-max_model_len // (BLOCK_TOKENS * n)) * n)
            for n in (group.layer_blocks for group in groups)
        ]
        self.state_pages = self.tokens.new_zeros(max_num_seqs, state_pages)
        self.new_sequences: dict[int, NewSequence] = {}
        self._columns = np.zeros((3, max_num_seqs), np.int32)  # the arguments of `TokenRows`

    def apply(self, step: SchedulerOutput) -> None:
        """Run a step's page copies, and record its new sequences, page table edits and drafts."""
        for sources, targets in step.copies:  # in order: a copy may read an earlier copy's target
            self._arena[self._upload(targets)] = self._arena[self._upload(sources)]
        for new in step.new_sequences:
            self.new_sequences[new.req_index] = new
            self._columns[:, new.req_index] = new.slot, new.first_adapted, new.rope_offset
            self.tokens[new.req_index, : len(new.tokens)] = self._upload(new.tokens)
            self._images.pop(new.req_index, None)
            if new.images and self._vision:
                self._images[new.req_index] = ImageRows.of(new, self._vision)
            if new.state_pages:
                self.state_pages[new.req_index] = self._upload(new.state_pages)
        for index in {edit[0] for edit in step.page_edits}:
            self._add_pages(
                index, np.array([own[1:] for own in step.page_edits if own[0] == index])
            )
        drafts = [
            (chunk.req_index, position, token)
            for chunk in step.chunks
            for position, token in enumerate(chunk.draft, chunk.start + 1)
        ]
        if drafts:
            req_indices, positions, tokens = self._upload(drafts).T
            self.tokens[req_indices, positions] = tokens

    def _add_pages(self, group_index: int, edits: Column) -> None:
        """Enter the blocks of a group's pages, given as (req_index, index in the table, page)."""
        group, (req_indices, indices, pages) = self._groups[group_index], edits.T[:, :, None]
        within = np.arange(group.layer_blocks)
        places = (
            indices * group.layer_blocks + within,
            pages * group.page_blocks + within * group.layers,
        )
        rows, columns, blocks = self._upload(np.stack(np.broadcast_arrays(req_indices, *places)))
        self.block_tables[group_index][rows, columns] = blocks

    def rows(self, chunks: list[Chunk]) -> TokenRows:
        rows = TokenRows(chunks, *self._columns)
        # A GPU spreads a decode's context over the card, and not a tile's. So a draft's rows attend
        # as decodes, except beside recurrent layers, which need tiles for a chunk of several rows.
        if not self.state_pages.shape[1]:
            rows.is_decode |= [bool(chunk.draft) for chunk in chunks]
        for index, chunk in enumerate(chunks if self._images else ()):
            if images := self._images.get(chunk.req_index):
                rows.add_images(index, images)
        return rows

    def tables(self, rows: TokenRows) -> list[Column]:
        """A step's own fields of `AttentionMetadata`, on the host."""
        chunks = np.stack([rows.firsts, rows.counts], axis=1)
        spans, tiles = rows.decode_spans(self._splits), rows.prefill_tiles()
        by_image = rows.rope_positions, rows.grid_places, rows.lookahead
        return [rows.req_indices, rows.positions, chunks, spans, tiles, *by_image]

    def padding(self, rows: int, prefill: bool) -> list[Column]:
        """`tables` that hold only padding, and are long enough for any step of up to `rows` rows.

        A padding row has position -1, and neither reads nor writes KV or recurrent state.
        """
        chunks = min(rows, len(self.tokens))
        tiles = max_tiles(rows, PREFILL_ROWS, min(chunks, rows // 2)) if prefill else 0
        spans = min(rows, max(chunks, DRAFT_ROWS)) + self._splits
        shapes = (chunks, 2), (spans, 3), (tiles, 2), (rows,), (rows, 2), (rows,)
        by_row = np.zeros(rows, np.int32), np.full(rows, -1, np.int32)
        return [*by_row, *(np.zeros(shape, np.int32) for shape in shapes)]

    def metadata(self, tables: Iterable[Column | Tensor]) -> tuple[AttentionMetadata, ...]:
        """Each KV group's metadata with a step's `tables`, which are uploaded unless tensors."""
        on_device = [own if isinstance(own, Tensor) else self._upload(own) for own in tables]
        return tuple(
            AttentionMetadata(cache, table, self.state, self.state_pages, *on_device)
            for cache, table in zip(self._caches, self.block_tables, strict=True)
        )
